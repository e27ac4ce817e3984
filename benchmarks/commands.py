"""Times each command, start-up included, on a small and a large generated input.

    python -m benchmarks.commands FOLDER [--gigabytes 0.137 1.37]

The inputs have the shapes of MOSEI's unaligned pickle, whose size is 13.7, and models train on its
stored text features. Peak resident memory counts torch, the model and mapped pages. Needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.large_pickle import generate


def measure(*arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "fastmsa", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return {"seconds": round(seconds, 2), "peak_resident_gb": round(usage.ru_maxrss * 1024e-9, 2)}


def measure_size(folder: Path, gigabytes: float) -> dict[str, dict[str, float]]:
    source, data, run = folder / "data.pkl", folder / "prepared", folder / "amte"
    generate(source, gigabytes)
    epoch = ["--epochs", 1, "--text-encoder", "none", "--no-progress"]
    study = ["--study", "insertion", "--seed", 0, "--out", folder / "study"]
    return {
        "prepare": measure("prepare", source, "--out", data),
        "inspect": measure("inspect", data),
        "train amte, one epoch": measure("train", "amte", data, "--out", run, *epoch),
        "train htrn, one epoch": measure("train", "htrn", data, "--out", folder / "htrn", *epoch),
        "eval": measure("eval", run, data),
        "predict": measure("predict", run, data),
        "report": measure("report", run),
        "ablate, four epochs": measure("ablate", "htrn", data, *study, *epoch),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the files lie while it runs")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.137, 1.37])
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    results: dict[str, object] = {name: measure(name) for name in ("--help", "doctor", "demo")}
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            results[f"{gigabytes} GB"] = measure_size(Path(folder), gigabytes)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
