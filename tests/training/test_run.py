import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastmsa.cli import main
from fastmsa.data import Dataset
from fastmsa.errors import InputError
from fastmsa.training import run
from fastmsa.training.metrics import compute_metrics
from fastmsa.training.predictor import load
from fastmsa.training.run_folder import RunFolder, locked
from fastmsa.training.scoring import evaluate
from tests.training.helpers import TINY, assert_same_run, dataset, read_rows, splits


def train(out, data=None, model="htrn", **options):
    return run.train(model, data or dataset(raw_text=False), out, **TINY | options)


@pytest.mark.parametrize("model", ["amte", "htrn"])
def test_the_command_writes_a_complete_run(tmp_path, encoder, capsys, model):
    file, out = tmp_path / "clips.pkl", tmp_path / "run"
    file.write_bytes(pickle.dumps(splits()))
    options = f"--epochs 2 --lr 1e-3 --network width=16 --network heads=2 --text-encoder {encoder}"
    assert main(["train", model, str(file), "--out", str(out), *options.split()]) == 0
    assert "test: Has0_acc_2" in capsys.readouterr().out

    folder, rows = RunFolder(out), read_rows(out / "predictions.csv")
    assert [row["id"].removeprefix("'") for row in rows] == splits()["test"]["ids"]
    pairs = np.array([(row["label"], row["prediction"]) for row in rows], float)
    assert compute_metrics(*pairs.T) == folder.metrics()["test"]
    record = folder.record()
    assert record["data"] == [{"name": "clips", "path": str(file), "hash": dataset().fingerprint}]
    assert record["selection"] == "lowest validation MAE"
    assert record["settings"]["encoder_lr"] == 1e-3 and "torch" in record["versions"]
    curve = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("valid/MAE")
    errors = [epoch["valid"]["MAE"] for epoch in folder.history()]
    assert [point.value for point in curve] == pytest.approx(errors)
    assert not folder.state_file.exists()


@pytest.mark.parametrize("ema_decay", [0.0, 0.8])
def test_the_best_validation_epoch_is_kept_and_patience_stops(tmp_path, ema_decay):
    data = dataset(raw_text=False)
    metrics = train(tmp_path, data, epochs=30, lr=1e-2, patience=2, ema_decay=ema_decay)
    errors = [epoch["valid"]["MAE"] for epoch in RunFolder(tmp_path).history()]
    assert len(errors) == np.argmin(errors) + 3 < 30
    assert metrics["valid"]["MAE"] == min(errors)
    for split in ("valid", "test"):
        again = evaluate(tmp_path, data, split=split, device="cpu", precision="fp32")
        assert again == pytest.approx(metrics[split], abs=1e-5)


def test_seeds_repeat_single_runs_and_are_summarised(tmp_path):
    single = train(tmp_path / "one", seed=4)
    summary = train(tmp_path / "many", seeds=[3, 4])
    assert_same_run(tmp_path / "one", tmp_path / "many" / "seed-4")
    errors = [summary["runs"][3]["test"]["MAE"], single["test"]["MAE"]]
    stored = json.loads((tmp_path / "many" / "summary.json").read_text())
    assert stored["mean"]["test"]["MAE"] == pytest.approx(np.mean(errors))
    assert stored["std"]["test"]["MAE"] == pytest.approx(np.std(errors, ddof=1))
    assert errors[0] != errors[1]


def test_the_test_split_can_be_left_unscored(tmp_path):
    assert list(train(tmp_path, score_test=False)) == ["valid"]
    assert not (tmp_path / "predictions.csv").exists()


def test_an_existing_run_is_never_overwritten(tmp_path):
    metrics = train(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match="--resume"):
        train(tmp_path)
    with pytest.raises(InputError, match="epochs was 2 and is now 3"):
        train(tmp_path, resume=True, epochs=3)
    with pytest.raises(InputError, match="hash"):
        train(tmp_path, dataset(20, raw_text=False), resume=True)
    with pytest.raises(InputError, match="not empty"):
        train(tmp_path / "checkpoint", resume=True)
    with pytest.raises(InputError, match="several seeds"):
        train(tmp_path, resume=True, seeds=[0, 1])
    assert train(tmp_path, resume=True) == metrics
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}


def test_a_folder_in_use_is_refused(tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="another process"):
        train(tmp_path, resume=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": {"widht": 8}}, "did you mean 'width'"),
        ({"network": {"width": "wide"}}, "of type int"),
        ({"network": {"insertion": "middle"}}, "insertion"),
        ({"select_by": "mae"}, "unknown mosi-scale metric"),
        ({"device": "cuda:99"}, "no device"),
        ({"seeds": [1, 1]}, "different numbers"),
    ],
)
def test_a_wrong_setting_leaves_no_folder(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("model", ["amte", "htrn"])
@pytest.mark.parametrize("kept", [("text",), ("audio",), ("text", "vision")])
def test_any_modality_may_be_missing(tmp_path, model, kept):
    content = {
        name: {key: split[key] for key in ("ids", "labels", *kept)}
        for name, split in splits(raw_text=False).items()
    }
    train(tmp_path, Dataset.from_arrays(**content), model, epochs=1)
    assert tuple(load(tmp_path).source.statistics) == kept
    assert len({row["prediction"] for row in read_rows(tmp_path / "predictions.csv")}) == 9


@pytest.mark.parametrize("model", ["amte", "htrn"])
def test_joint_training_scores_each_data_set(tmp_path, encoder, model):
    data = [dataset(), dataset(10, audio=7, vision=None, reach=1)]
    metrics = train(tmp_path, data, model, text_encoder=encoder)
    assert "Mult_acc_7" in metrics["test"]["data-1"] and "Mult_acc_3" in metrics["test"]["data-2"]
    for name, one in zip(metrics["test"], data, strict=True):
        again = evaluate(tmp_path, one, source=name, device="cpu", precision="fp32")
        assert again == pytest.approx(metrics["test"][name], abs=1e-5)
        assert len(read_rows(tmp_path / f"predictions-{name}.csv")) == 9
    with pytest.raises(InputError, match="data-1, data-2"):
        load(tmp_path)


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    train(tmp_path / "whole", epochs=3)
    out, limits, epoch = (
        tmp_path / "cut",
        resource.getrlimit(resource.RLIMIT_FSIZE),
        run._Run._epoch,
    )
    earlier = {}

    def fill_disk(self, number, progress):
        if number == 2:
            earlier.update({file: file.read_bytes() for file in out.rglob("*.safetensors")})
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        epoch(self, number, progress)

    with monkeypatch.context() as patch:
        patch.setattr(run, "TRAINING_PER_SAVING", 0)
        patch.setattr(run._Run, "_epoch", fill_disk)
        try:
            with pytest.raises(OSError, match="cannot write"):
                train(out, epochs=3)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(earlier) == 2
    assert earlier == {file: file.read_bytes() for file in out.rglob("*.safetensors")}
    train(out, epochs=3, resume=True)
    assert_same_run(out, tmp_path / "whole")


def test_the_demo_learns_from_all_three_modalities(capsys):
    assert main(["demo", "--device", "cpu", "--precision", "fp32"]) == 0
    printed = capsys.readouterr().out
    assert "synthetic" in printed and "Backend: reference" in printed
    errors = [float(line.split()[2]) for line in printed.splitlines()[-2:]]
    assert max(errors) < 0.35  # 0.5 is the least that two modalities allow


def test_help_loads_no_heavy_library():
    code = (
        "import sys, contextlib\nfrom fastmsa.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['ablate', '--help'])\n"
        "assert not {'torch', 'transformers', 'triton', 'numpy'} & sys.modules.keys()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "--layer-decay" in result.stdout
