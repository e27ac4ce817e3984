import json
import pickle

import numpy as np
import pytest

from fastmsa.cli import main
from fastmsa.data import Dataset, load, prepare, summarize
from fastmsa.errors import InputError
from tests.data.files import assert_frames, dump, mmsa, sequences


@pytest.fixture
def source(tmp_path):
    return dump(tmp_path / "data.pkl", mmsa(vision=np.full((3, 2, 4), np.inf)))


def test_the_prepared_form_is_mapped_and_equal(source, tmp_path):
    assert main(["prepare", str(source), "--out", str(tmp_path / "out")]) == 0
    load(source).save(tmp_path / "saved")
    prepare(tmp_path / "out", tmp_path / "copy")
    for name in ("out", "saved", "copy"):
        dataset = load(tmp_path / name)
        assert summarize(dataset) == summarize(load(source))
        assert_frames(dataset.splits["test"].audio, sequences([4, 1, 6], 5))
        assert isinstance(dataset.splits["test"].audio.values.base, np.memmap)


def test_nothing_is_overwritten_or_left_half_written(source, tmp_path):
    with pytest.raises(InputError, match="already exists"):
        prepare(source, tmp_path)
    (tmp_path / ".out.0123abcd.partial").mkdir()
    dump(source, mmsa(vision=[[[1]], [[1, 2]], [[1]]]))
    with pytest.raises(InputError, match="wide"):
        prepare(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dataset.json", '{"version": 2}', "version 2.*upgrade"),
        ("dataset.json", '{"vers', "damaged"),
        ("train.audio.f32", "", "train.audio.f32 is truncated"),
    ],
)
def test_a_newer_or_damaged_folder_is_refused(source, tmp_path, name, content, message):
    prepare(source, tmp_path / "out")
    (tmp_path / "out" / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "out")


def test_inspect(source, capsys):
    assert main(["inspect", str(source), "--max-frames", "3", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    train = summary["splits"]["train"]
    assert (train["clips"], train["with_context"]) == (3, 1)
    assert train["labels"]["counts"] == [1, 0, 1, 0, 0, 0, 1]
    audio, vision = train["inputs"]["audio"], train["inputs"]["vision"]
    assert (audio["median"], audio["clips_cut"], audio["share_cut"]) == (4, 2, 4 / 11)
    assert (vision["non_finite"], vision["empty"]) == (24, 3)
    assert summary["shared_ids"]["7$_$0001"] == ["train", "valid", "test"]
    assert main(["inspect", str(source)]) == 0
    assert "ids in two splits: 3" in capsys.readouterr().out


def test_generated_ids_are_not_shared_between_splits():
    dataset = Dataset.from_arrays(train={"texts": ["a"]}, test={"texts": ["b"]})
    assert summarize(dataset)["shared_ids"] == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (pickle.dumps(mmsa())[:-500], "truncated"),
        (b"\n<!DOCTYPE html><title>Virus scan warning</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x89HDF\r\n\x1a\n", "aligned_50.pkl"),
        (b"PK\x03\x04", "zip archive"),
        (b"\xff\xfe\xfd", "not a pickle"),
        (b"Not Found", "not a pickle"),
        (pickle.dumps(print), "builtins.print"),
        (pickle.dumps([1]), "unknown layout"),
        (pickle.dumps({"weights": 1}), "unknown layout"),
        ("text\né".encode("latin1"), "save it as CSV UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(source, capsys, content, message):
    source.write_bytes(content)
    assert main(["inspect", str(source)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert str(source) in line
