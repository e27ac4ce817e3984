"""Runs the GPU tests and every H100 benchmark from a checkout, in under 8 minutes on 16 cores.

    python -m benchmarks.gpu FOLDER [--commit ID] [--rehearse]

Nothing needs installing but the dependencies, and nothing is downloaded. Results, logs and
`outcomes.txt` go to FOLDER as they come, so a case that fails or runs out of time costs no other.
Needs Linux, as Triton does.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import report, results, turns
from benchmarks.results import ROOT

TOTAL_SECONDS = 465


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """As a pytest plugin, keeps the kernels' tests and those that would skip without a GPU."""

    def needs_gpu(item: Any) -> bool:
        reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
        return bool(item.get_closest_marker("gpu")) or any("GPU" in reason for reason in reasons)

    items[:] = [item for item in items if item.path.parent.name == "kernels" or needs_gpu(item)]


def commands(folder: Path, rehearse: bool) -> dict[str, list[str]]:
    """Compiling is most of the time, so each case has a process."""
    # Only these files are collected, since others import extras that the machine may lack.
    files = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if path.parent.name == "kernels" or "cuda" in path.read_text(encoding="utf-8")
    ]
    workers = 0 if rehearse else max((os.cpu_count() or 1) // 3, 1)
    runs = {"tests": [*files, "-p", "benchmarks.gpu", "-ra", "-n", str(workers)]}
    options = ["--targets=gpu", f"--results={folder}"]
    options += ["--tiny", "--device=cpu"] if rehearse else ["--device=cuda", "--seconds=2"]
    suites = {"step": "full_model", "network": "networks", "operation": "operations"}
    for group, suite in suites.items():
        for index in range(sum(name.startswith(group) for name in report.H100_TARGETS)):
            case = [f"benchmarks/test_{suite}.py", *options, f"--only={index}"]
            runs[f"{group}-{index}"] = case
            if group != "operation":  # fills Triton's cache while the baselines compile
                runs[f"{group}-{index}-kernels"] = [*case, "--compiler=none", "--benchmark-disable"]
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short"]
    return {name: [*pytest, *arguments] for name, arguments in runs.items()}


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where results and logs go")
    parser.add_argument("--commit", help="the commit to record, for a copy with no .git folder")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="the time limit")
    options = parser.parse_args()
    if not options.rehearse:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch sees no GPU; --rehearse runs on the CPU")
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # each case starts a pool
    if options.commit:
        os.environ["FASTMSA_COMMIT"] = options.commit

    lines, passed = [], True
    runs = commands(folder, options.rehearse)
    for name, outcome in turns.run(runs, folder, started + options.seconds):
        lines.append(f"{name}: {outcome}, by {time.monotonic() - started:.0f} s")
        print(lines[-1], flush=True)
        passed &= outcome == "passed"
        (folder / "outcomes.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    for path in sorted(folder.glob("*.json")):
        print(f"\n{path}")
        for row in report.rows(results.read(path)["cases"]):
            print(row.sentence())
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
