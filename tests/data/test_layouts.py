import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.large_pickle import generate
from fastmsa.data import Clips, Dataset, Frames, load
from fastmsa.errors import InputError
from tests.data.files import SPLITS, assert_frames, dump, mmsa, mmsa_split, padded, sequences

quick = settings(max_examples=60, deadline=None, derandomize=True)


@pytest.fixture
def read(tmp_path):
    return lambda content: load(dump(tmp_path / "data.pkl", content))


def test_mmsa(read):
    dataset = read(mmsa(when=np.zeros(3, "datetime64[s]"), regression_labels_T=[1]))
    assert tuple(dataset.splits) == SPLITS
    clips = dataset.splits["valid"]
    assert clips.ids == ["-a_1$_$11", "-a_1$_$2", "7$_$0001"]
    assert clips.texts == ["GOOD FILM", "bad", "还行"]
    assert clips.labels.tolist() == [2.5, -1, 0]
    assert clips.text is None
    assert_frames(clips.audio, sequences([4, 1, 6], 5))
    assert_frames(clips.vision, sequences([2, 3, 9], 7))


def test_the_fingerprint_follows_content_and_not_form(read):
    clips = sequences([4, 1, 6], 5)
    forms = [
        clips,
        [clip.tolist() for clip in clips],
        np.array(clips, object),
        padded(clips, 11, front=True).astype(">f4"),
        padded(clips, 8, filler=np.nan).astype(np.longdouble),
    ]
    expected = read(mmsa()).fingerprint
    assert {read(mmsa(audio=form)).fingerprint for form in forms} == {expected}
    assert Dataset.from_arrays(**mmsa()).fingerprint == expected
    assert read(mmsa(audio=[clip + 1 for clip in clips])).fingerprint != expected
    assert read(mmsa(regression_labels=[2.5, -1, 1])).fingerprint != expected


@quick
@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=5))
def test_zero_frames_at_the_ends_are_padding_and_inside_are_real(layout):
    clips = sequences([length for length, _, _ in layout], 3)
    for clip in clips:
        clip[1:-1:2] = 0
    stored = [
        np.pad(clip, (sides, (0, 0))) for clip, (_, *sides) in zip(clips, layout, strict=True)
    ]
    assert_frames(Frames.from_arrays(stored), clips)


def test_non_finite_values_are_cleaned_after_the_cast_and_counted(read, caplog):
    audio = np.array([[[np.nan, -np.inf], [1e300, 2], [np.nan, np.nan], [3, 4]]] * 3)
    frames = read(mmsa(audio=audio)).splits["test"].audio
    assert frames[0].tolist() == [[0, 2], [0, 0], [3, 4]]
    assert frames.non_finite == 15
    assert "audio: 45 non-finite" in caplog.text


def test_one_vector_a_clip(read):
    for audio in ([[1, 2], [0, 0], [0, 3]], [[[1, 2]], [[0, 0]], [[0, 3]]]):
        frames = read(mmsa(audio=np.array(audio), audio_lengths=[1, 1, 1])).splits["test"].audio
        assert (frames.lengths.tolist(), frames.width) == ([1, 0, 1], 2)


def test_wrong_lengths_do_not_cut_zero_padded_or_ragged_clips(read):
    clips = sequences([4, 1, 6], 5)
    for audio in (padded(clips, 6), padded(clips, 6, front=True), clips):
        dataset = read(mmsa(audio=audio, audio_lengths=[2, 99, 5]))
        assert_frames(dataset.splits["train"].audio, clips)


@pytest.mark.parametrize(
    ("filler", "front"), [(np.arange(1, 7)[:, None], False), (-1, False), (-1, True)]
)
def test_lengths_decide_where_padding_is_not_zeros(read, filler, front):
    clips = sequences([4, 1, 6], 5)
    audio = padded(clips, 6, filler=filler, front=front)
    assert_frames(read(mmsa(audio=audio, audio_lengths=[4, 1, 9])).splits["test"].audio, clips)


def test_berts_mask_marks_the_real_text_rows(read):
    clips = sequences([3, 8, 2], 4)
    mask = (padded(clips, 8)[:, :, 0] != 0).astype(float)
    text_bert = np.stack([mask * 101, mask, mask * 0], axis=1)
    content = mmsa(text=padded(clips, 8, filler=np.arange(1, 9)[:, None]), text_bert=text_bert)
    assert_frames(read(content).splits["train"].text, clips)


def test_mmsa_fet(read):
    config = {"audio": {"tool": "opensmile", "rate": np.int64(16000)}}
    dataset = read(mmsa(vision=[], vision_lengths=[]) | {"config": config})
    assert dataset.splits["train"].vision is None
    assert dataset.features == {"mmsa_fet": config}


def test_a_single_video_and_a_flat_batch(read):
    (audio,), (text,) = sequences([9], 5), sequences([3], 4)
    clips = read({"audio": audio, "text": text, "text_bert": np.ones((3, 3))}).splits["all"]
    assert_frames(clips.audio, [audio])
    assert_frames(clips.text, [text])
    assert clips.labels is None
    assert_frames(read({"audio": np.stack([audio, audio])}).splits["all"].audio, [audio, audio])


@pytest.mark.parametrize("emotions", [0, 6])
def test_mult(read, emotions):
    text = sequences([2, 5], 6)
    labels = np.pad([[[1.5]], [[-2]]], ((0, 0), (0, 0), (0, emotions)), constant_values=9)
    split = {"text": padded(text, 5, front=True), "labels": labels}
    ids = np.array([[b"v", b"0.0", b"1.5"], [b"v", b"1.5", b"3"]])
    splits = read({"train": split | {"id": ids}, "valid": split, "test": split}).splits
    assert splits["train"].ids == ["v$_$0.0$_$1.5", "v$_$1.5$_$3"]
    assert splits["test"].ids == ["test-0", "test-1"]
    assert splits["test"].labels.tolist() == [1.5, -2]
    assert splits["test"].texts is None
    assert_frames(splits["test"].text, text)


def test_mag_bert(read):
    vision, audio = sequences([2, 1], 4), sequences([2, 1], 3)
    rows = [
        ((["so", "good"], vision[0], audio[0]), np.array([[2.0]]), "v[10]"),
        ((["no"], vision[1], audio[1]), np.array([[-1.0]]), "v[9]"),
    ]
    clips = read({"train": rows, "dev": rows, "test": rows}).splits["valid"]
    assert (clips.texts, clips.labels.tolist()) == (["so good", "no"], [2, -1])
    assert clips.context_rows().tolist() == [1, -1]
    assert_frames(clips.vision, vision)
    assert_frames(clips.audio, audio)


@quick
@given(st.lists(st.tuples(st.sampled_from(["a", "a_1", "-7"]), st.integers(0, 12)), unique=True))
def test_context_is_the_nearest_earlier_clip_of_the_video(clips):
    rows = Clips([f"{video}$_${number:0{number % 4}d}" for video, number in clips]).context_rows()
    for (video, number), row in zip(clips, rows, strict=True):
        earlier = [clip for clip in clips if clip[0] == video and clip[1] < number]
        assert row == (clips.index(max(earlier)) if earlier else -1)


def test_own_arrays():
    audio = sequences([2, 3], 4)
    clips = Dataset.from_arrays(texts=["a", "b"], audio=audio, labels=[1, -1]).splits["all"]
    assert_frames(clips.audio, audio)
    assert clips.context_rows().tolist() == [-1, -1]
    with pytest.raises(InputError, match="unknown name 'vison'"):
        Dataset.from_arrays(train={"texts": ["a", "b"], "vison": audio})


@pytest.mark.parametrize(
    ("test_split", "message"),
    [
        (mmsa_split(raw_text=["a"]), "'test': columns of unequal length.*texts has 1"),
        (mmsa_split(regression_labels=[0, np.nan, 1]), r"1 of 3 labels are NaN.*\$_\$2"),
        (mmsa_split(regression_labels=["good"] * 3), "labels must be numbers"),
        (mmsa_split(regression_labels=np.ones((3, 4, 2))), "8 values a clip"),
        (mmsa_split(audio=sequences([1, 1, 1], 4)), "5 in valid, 4 in test"),
        (mmsa_split(audio=[[[1, 2]], [[1]], []]), "row 1 is 1 wide"),
        (mmsa_split(audio=np.ones((3, 2, 2, 2))), r"shape \(2, 2, 2\)"),
        (mmsa_split(audio=None), "'test' has no audio"),
        (mmsa_split(audio=[]), "'test' has no audio"),
        (mmsa_split(audio_lengths=[1, -1, 1]), "audio_lengths"),
        ({key: value[:0] for key, value in mmsa_split().items()}, "'test': the split is empty"),
        ([], "'test': the split is empty"),
        ([1, 2], "unknown layout"),
    ],
)
def test_faults_are_named(read, test_split, message):
    with pytest.raises(InputError, match=message):
        read(mmsa() | {"test": test_split})


def test_the_benchmarks_file_is_an_ordinary_pickle(tmp_path):
    generate(tmp_path / "data.pkl", 0.004)
    content = pickle.loads((tmp_path / "data.pkl").read_bytes())["train"]
    clips = load(tmp_path / "data.pkl").splits["train"]
    assert clips.audio.lengths.tolist() == content["audio_lengths"]
    assert clips.text.lengths.tolist() == content["text_bert"][:, 1].sum(axis=1).tolist()
