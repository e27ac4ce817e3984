import pickle

import numpy as np
import pytest

from fastmsa.analysis.ablation import ablate
from fastmsa.analysis.ablation_studies import STUDIES
from fastmsa.analysis.ablation_tables import StudyResults
from fastmsa.cli import main
from fastmsa.errors import InputError
from fastmsa.training.predictor import load
from fastmsa.training.run_folder import RunFolder
from fastmsa.training.settings import merge_settings
from tests.training.helpers import TINY, dataset, read_rows, splits, trainer


@pytest.mark.parametrize(
    ("model", "study"), [(model, study) for model in STUDIES for study in STUDIES[model]]
)
def test_every_variant_is_a_different_model_that_trains(model, study):
    data, variants = dataset(8, raw_text=False), STUDIES[model][study].values()
    losses = [trainer(model, data, **merge_settings(TINY, one)).train_epoch(1) for one in variants]
    assert len(set(losses)) == len(variants)


def test_a_study_writes_its_tables_and_skips_finished_runs(tmp_path, capsys):
    file, out = tmp_path / "clips.pkl", tmp_path / "study"
    file.write_bytes(pickle.dumps(splits(8, raw_text=False)))
    command = ["ablate", "htrn", str(file), "--out", str(out), "--study", "insertion"]
    command += ["--seeds", "1", "2", "--epochs", "1", "--network", "width=16", "--device", "cpu"]
    assert main(command) == 0
    rows = read_rows(out / "results.csv")
    assert [row["variant"] for row in rows] == ["interval", "front", "end", "none"]
    for row in rows:
        runs = [RunFolder(out / row["variant"] / f"seed-{seed}") for seed in (1, 2)]
        assert runs[0].record()["settings"]["network"]["insertion"] == row["variant"]
        errors = [run.metrics()["test"]["MAE"] for run in runs]
        assert float(row["MAE"]) == pytest.approx(np.mean(errors))
        assert float(row["MAE_std"]) == pytest.approx(np.std(errors, ddof=1))
    assert (out / "results.md").read_text(encoding="utf-8") in capsys.readouterr().out

    (out / "end" / "seed-2" / "metrics.json").unlink()
    written = {file: file.stat().st_mtime_ns for file in out.glob("*/*/predictions.csv")}
    assert main(command) == 0
    again = [file for file, time in written.items() if file.stat().st_mtime_ns != time]
    assert again == [out / "end" / "seed-2" / "predictions.csv"]
    assert read_rows(out / "results.csv") == rows
    assert main([*command, "--lr", "0.5"]) == main([*command, "--study", "scales"]) == 1


def test_variants_about_a_missing_modality_are_left_out(tmp_path):
    data = dataset(8, raw_text=False, vision=None)
    options = TINY | {"epochs": 1, "seed": 5, "score_test": False}
    results = ablate("htrn", data, tmp_path, study="modalities", **options)
    assert list(results.means) == ["text-guided", "audio-guided", "without-audio"]
    assert (results.split, results.seeds) == ("valid", [5])
    assert list(load(tmp_path / "without-audio" / "seed-5").source.statistics) == ["text"]
    with pytest.raises(InputError, match="did you mean 'scales'"):
        ablate("htrn", data, tmp_path, study="scale")


def test_tables_mark_the_best_and_keep_names_as_text():
    means = {
        "low_rank": {"=a|b/MAE": 0.7, "F1_score": 0.8},
        "add": {"=a|b/MAE": 0.9, "F1_score": 0.9},
    }
    deviations = {name: dict.fromkeys(row, 0.01) for name, row in means.items()}
    results = StudyResults("test", [0, 1], means, deviations)
    assert results.csv().startswith("variant,'=a|b/MAE,'=a|b/MAE_std,F1_score,F1_score_std\n")
    assert "| variant | =a\\|b/MAE | F1_score |" in results.markdown()
    assert "| add | 0.900 ± 0.010 | **90.0 ± 1.0** |" in results.markdown()
    assert r"low\_rank & \textbf{0.700 $\pm$ 0.010} & 80.0 $\pm$ 1.0 \\" in results.latex()
