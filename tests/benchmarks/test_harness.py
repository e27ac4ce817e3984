"""The benchmarks' own logic: checks, stored results and the table. Nothing here is timed."""

import shutil
import types

import pytest
import torch

from benchmarks import measure, report, results, shapes
from benchmarks.bench import Bench
from benchmarks.measure import Contender
from fastmsa.training.hardware import Hardware

CPU = torch.device("cpu")
NETWORK = "network/HTRN/mosi/64/backward/fp32"


def case(**times):
    timings = {name.replace("_", " "): {"ms": ms, "peak_mb": ms} for name, ms in times.items()}
    return {"commit": "abc1234", "versions": "torch 2", "timings": timings}


def test_generated_texts_are_as_full_as_the_data_sets():
    tokens = [shapes.streams(data)["text"].lengths(64) for data in ("mosi", "mosei", "sims")]
    assert [round(lengths.sum().item() / 64, 1) for lengths in tokens] == [15.2, 25.0, 17.8]


def test_peak_memory_is_the_most_held_at_once():
    def call():
        for _ in range(3):
            pair = torch.empty(1000), torch.empty(500)
            del pair

    assert measure.peak_bytes(call, CPU) == 6000


@pytest.mark.parametrize("wrong", [1.01, torch.nan])
def test_a_wrong_result_is_never_timed_or_saved(tmp_path, wrong):
    fixture = types.SimpleNamespace(enabled=True)
    bench = Bench(fixture, Hardware(CPU, "fp32"), None, False, True, 0, 1, tmp_path, {})
    contenders = {
        "plain": Contender(lambda: [torch.ones(4)], "fp32"),
        "fastmsa": Contender(lambda: [torch.full((4,), wrong)], "fp32"),
    }
    with pytest.raises(AssertionError, match="fastmsa"):
        bench.compare("network", "HTRN", "mosi", 64, "backward", contenders)
    assert not contenders["fastmsa"].samples and not list(tmp_path.iterdir())


def test_only_16_bits_excuse_a_flipped_row_and_padding_hides_nothing():
    truth = torch.cat([torch.ones(5, 4), torch.zeros(20, 4)])
    flipped = truth.index_fill(0, torch.tensor([1]), 2)
    assert measure.relative_error([flipped], [truth], "bf16") == 0
    assert measure.relative_error([flipped], [truth], "fp32") == pytest.approx(5**-0.5)
    assert measure.relative_error([truth * 1.5], [truth], "bf16") == 0.5


def test_a_case_measured_again_replaces_only_itself(tmp_path):
    for name, ms in (("a", 1), ("b", 2), ("a", 3)):
        path = results.save(tmp_path, "Some CPU, 2 threads", "cpu", name, case(plain=ms))
    assert results.read(path)["cases"] == {"a": case(plain=3), "b": case(plain=2)}
    path.write_text('{"version": 99}')
    with pytest.raises(ValueError, match="format 99"):
        results.read(path)


def test_best_is_the_fastest_baseline_and_never_our_own_code():
    times = case(plain=80, sdpa=40, sdpa_compiled=20, reference_compiled=5, fastmsa=10)
    (row,) = report.rows({NETWORK: times})
    assert (row.over_plain, row.over_best, row.over_reference) == (8, 2, 0.5)
    (row,) = report.rows({NETWORK: times | {"failed": {"sdpa compiled graph": "no memory"}}})
    assert row.verdict("4× plain, 2× best") == "4× plain: met; 2× best: not measured"


def test_the_page_shows_losses_missed_targets_and_what_is_not_measured(tmp_path):
    page = tmp_path / "speed.md"
    shutil.copy(results.ROOT / "docs" / "speed.md", page)
    results.save(tmp_path, "Some CPU", "cpu", NETWORK, case(plain=30, sdpa=5, fastmsa=10))
    report.write(tmp_path, page)
    text = page.read_text(encoding="utf-8")
    assert "fp32 | 10 | 6,400 | 3 | **0.5** † | – | 10 / 30 | 4× plain: **missed** |" in text
    assert text.partition("NVIDIA H100")[2].count("| not measured |") == len(report.H100_TARGETS)
    assert "HTRN, mosi, batch 64" in page.with_suffix(".svg").read_text(encoding="utf-8")


def test_the_committed_page_matches_the_committed_results():
    text = (results.ROOT / "docs" / "speed.md").read_text(encoding="utf-8")
    machines = [results.read(path) for path in sorted(results.FOLDER.glob("*.json"))]
    assert report.TABLE.search(text)[0] == report.table(machines), "run benchmarks.report"
