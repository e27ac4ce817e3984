import csv
import io
import json
import pickle
import shutil
import wave

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmsa.cli import main
from fastmsa.data import prepare
from fastmsa.errors import InputError
from fastmsa.training.files import predictions_csv
from fastmsa.training.predictor import load
from fastmsa.training.run import train
from fastmsa.training.scoring import predict
from tests.training.helpers import TINY, dataset, read_rows, splits

CPU = {"device": "cpu", "precision": "fp32"}
ON_CPU = ["--device", "cpu", "--precision", "fp32"]
TEST = splits()["test"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, encoder):
    """Its encoder's folder is gone, so the checkpoint has to stand alone."""
    root = tmp_path_factory.mktemp("prediction")
    shutil.copytree(encoder, root / "encoder")
    train("amte", dataset(), root / "run", text_encoder=root / "encoder", **TINY)
    shutil.rmtree(root / "encoder")
    return root / "run"


@pytest.fixture(scope="module")
def model(run):
    return load(run, **CPU)


@pytest.fixture(scope="module")
def expected(run):
    return [float(row["prediction"]) for row in read_rows(run / "predictions.csv")]


def test_raw_clips_score_as_in_training(model, expected):
    texts, audio, vision = TEST["texts"], TEST["audio"], TEST["vision"]
    contexts = [texts[row - 1] if row % 3 else None for row in range(9)]
    assert model.predict(texts, audio, vision, contexts) == pytest.approx(expected, abs=1e-5)
    padded = np.pad(audio[4], ((3, 200), (0, 0)))
    assert model.predict(texts[4], padded, vision[4], texts[3]) == pytest.approx(
        expected[4], abs=1e-5
    )
    assert model.predict(texts[4], padded, vision[4]) != pytest.approx(expected[4], abs=1e-5)


def test_any_length_scores(model):
    long = np.random.default_rng(0).normal(size=(3000, 5))
    long[0] = np.nan, np.inf, 1e300, 1e38, -1e38
    scores = model.predict(["", "good " * 2000], [[], long], [[], np.ones((1, 3))])
    assert np.isfinite(scores).all() and scores.shape == (2,)
    assert model.predict("", [], []) == pytest.approx(scores[0], abs=1e-5)


def test_stored_text_features_score_without_an_encoder(tmp_path):
    train("amte", dataset(raw_text=False), tmp_path, **TINY)
    test, model = splits(raw_text=False)["test"], load(tmp_path, **CPU)
    score = model.predict(test["text"][1], test["audio"][1], test["vision"][1], test["text"][0])
    expected = float(read_rows(tmp_path / "predictions.csv")[1]["prediction"])
    assert score == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="not strings"):
        model.predict("good", test["audio"][1], test["vision"][1])


def test_network_inputs_reproduce_the_scores(model, expected):
    inputs = model.network_inputs(dataset().splits["test"], [4, 0])
    assert model.network(**inputs).tolist() == pytest.approx([expected[4], expected[0]], abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("good", np.ones((4, 74)), []), "width 74, but the model was trained on width 5"),
        (("good", np.ones((4, 5))), "vision features of width 3"),
        ((None, np.ones((4, 5)), []), "raw text"),
        ((["good", "bad"], [[]], [[], []]), "unequal length"),
        ((["good", "bad"], [[], []], [[], []], "no"), "list"),
        ((), "nothing to score"),
    ],
)
def test_wrong_clips_are_explained(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.predict(*arguments)


def test_the_commands_score_files(run, expected, tmp_path, capsys):
    labelled, bare, out = tmp_path / "all.pkl", tmp_path / "bare.pkl", tmp_path / "out.csv"
    labelled.write_bytes(pickle.dumps(splits()))
    bare.write_bytes(pickle.dumps({key: TEST[key] for key in TEST if key != "labels"}))
    assert main(["eval", str(run), str(labelled), *ON_CPU]) == 0
    metrics = json.loads((run / "metrics.json").read_text())["test"]
    assert json.loads(capsys.readouterr().out) == pytest.approx(metrics, abs=1e-5)

    command = ["predict", str(run), str(bare), "--out", str(out), *ON_CPU]
    assert main(command) == 0
    assert [float(row["prediction"]) for row in read_rows(out)] == pytest.approx(expected, abs=1e-5)
    assert {row["label"] for row in read_rows(out)} == {""}
    assert main(command) == main(["eval", str(run), str(bare)]) == 1
    errors = capsys.readouterr().err
    assert "exists" in errors and "no labels" in errors


def test_a_media_clip_scores_as_in_training(tmp_path, encoder, capsys):
    pytest.importorskip("opensmile")
    random, lines = np.random.default_rng(0), ["video_id,clip_id,text,label,mode"]
    for row, mode in enumerate(["train", "train", "valid", "test"]):
        clip = tmp_path / "Raw" / f"v{row}" / "1.wav"
        clip.parent.mkdir(parents=True)
        with wave.open(str(clip), "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(random.normal(0, 900 * (row + 1), 8000).astype("<i2").tobytes())
        clip.with_suffix(".csv").write_text(f"frame, success, AU01_r\n1, 1, {row + 1}\n2, 1, 0.5\n")
        lines.append(f"v{row},1,good film,{row - 2},{mode}")
    (tmp_path / "label.csv").write_text("\n".join(lines))
    data = prepare(tmp_path, tmp_path / "prepared", audio="opensmile")
    train("htrn", data, tmp_path / "run", text_encoder=encoder, **TINY)

    assert main(["predict", str(tmp_path / "run"), str(clip), "--text", "good film", *ON_CPU]) == 0
    score = float(capsys.readouterr().out.rpartition(",")[2])
    (row,) = read_rows(tmp_path / "run" / "predictions.csv")
    assert score == pytest.approx(float(row["prediction"]), abs=1e-5)
    data.features["vision"] = data.features["vision"] | {"columns": ["AU02_r"]}
    with pytest.raises(InputError, match="vision features were made"):
        predict(tmp_path / "run", data)


def test_newer_and_damaged_checkpoints_are_refused(run, tmp_path):
    with pytest.raises(InputError, match="no checkpoint"):
        load(tmp_path)
    shutil.copytree(run / "checkpoint", tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path)
    (tmp_path / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="version 99"):
        load(tmp_path)


@given(st.lists(st.text("=+-@'\",;\t\r\n a1$_好", min_size=1), min_size=1))
def test_ids_are_no_formulas_and_can_be_recovered(ids):
    text = predictions_csv(ids, None, np.zeros(len(ids)))
    cells = [row["id"] for row in csv.DictReader(io.StringIO(text, newline=""))]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert [cell.removeprefix("'") for cell in cells] == ids


def test_weights_held_in_bfloat16_predict_as_autocast_does(run):
    held, converted = [load(run, device="cpu", precision="bf16") for _ in range(2)]
    assert torch.bfloat16 in {weight.dtype for weight in held.model.parameters()}
    converted.model.float().load_state_dict(load(run, **CPU).model.state_dict())
    clips = dataset().splits["test"]
    np.testing.assert_array_equal(held.predict_clips(clips), converted.predict_clips(clips))
