"""Runs the GPU tests and every H100 benchmark from a checkout, in under 8 minutes on 16 cores.

    python -m benchmarks.gpu FOLDER [--commit ID] [--rehearse]

Nothing needs installing but the dependencies, and nothing is downloaded. Results, logs and
`stages.txt` go to FOLDER as they come, so a stage that fails or runs out of time loses nothing
measured before it. Needs Linux, as Triton does.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import report, results
from benchmarks.results import ROOT

TOTAL_SECONDS = 465


class Stage(NamedTuple):
    """Named pytest runs that go side by side, and the share of the total by which they must end."""

    runs: dict[str, list[str]]
    deadline: float


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """As a pytest plugin, keeps the kernels' tests and those that would skip without a GPU."""

    def needs_gpu(item: Any) -> bool:
        reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
        return bool(item.get_closest_marker("gpu")) or any("GPU" in reason for reason in reasons)

    items[:] = [item for item in items if item.path.parent.name == "kernels" or needs_gpu(item)]


def stages(folder: Path, rehearse: bool) -> list[Stage]:
    """The deadlines count from the start, so a quick stage leaves its time to the next."""
    workers = ["-n", str(0 if rehearse else max(os.cpu_count() or 2, 2) // 2)]
    options = ["--targets=gpu", f"--results={folder}"]
    options += ["--tiny", "--device=cpu"] if rehearse else ["--device=cuda", "--seconds=2"]
    # Only these files are collected, since others import extras that the machine may lack.
    files = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if path.parent.name == "kernels" or "cuda" in path.read_text(encoding="utf-8")
    ]
    # A process each, so that a fault on the device spoils only its own group.
    timed = {"operations": 0.64, "networks": 0.82, "full_model": 1.0}
    suites = {name: f"benchmarks/test_{name}.py" for name in timed}
    first = {
        "tests": [*files, "-p", "benchmarks.gpu", "-ra", *workers],
        # Compiling is most of the time. It runs in parallel here, untimed, and fills the caches.
        "compile": [*suites.values(), *options, "--benchmark-disable", *workers],
    }
    return [Stage(first, 0.54)] + [
        Stage({name: [suites[name], *options]}, deadline) for name, deadline in timed.items()
    ]


def run_stage(runs: dict[str, list[str]], folder: Path, deadline: float) -> dict[str, str]:
    """Each run's outcome. What is still running at `deadline` is stopped, with its workers."""
    processes, outcomes = {}, {}
    try:
        for name, arguments in runs.items():
            command = [sys.executable, "-m", "pytest", "-v", "--tb=short", *arguments]
            with (folder / f"{name}.log").open("w") as log:
                processes[name] = subprocess.Popen(
                    command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
                )
        for name, process in processes.items():
            try:
                failed = process.wait(max(deadline - time.monotonic(), 0))
                outcomes[name] = "FAILED" if failed else "passed"
            except subprocess.TimeoutExpired:
                outcomes[name] = "OUT OF TIME"
    finally:
        for process in processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return outcomes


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
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")  # each worker starts a pool
    if options.commit:
        os.environ["FASTMSA_COMMIT"] = options.commit

    lines, passed = [], True
    for stage in stages(folder, options.rehearse):
        outcomes = run_stage(stage.runs, folder, started + stage.deadline * options.seconds)
        for name, outcome in outcomes.items():
            lines.append(f"{name}: {outcome}, by {time.monotonic() - started:.0f} s")
            print(lines[-1], flush=True)
            passed &= outcome == "passed"
        (folder / "stages.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    for path in sorted(folder.glob("*.json")):
        print(f"\n{path}")
        for row in report.rows(results.read(path)["cases"]):
            print(row.sentence())
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
