"""Compiles every kernel for every GPU and dtype, with no GPU, and prints what each one needs.

    python -m tests.kernels.matrix [--gpus 90 ...] [--dtypes bf16 ...] [--workloads htrn ...]

ninja runs the cells in parallel and redoes only those whose sources changed. It fails if a kernel
does not fit shared memory or has an atomic, or if in bf16 a model's kernel spills or multiplies
without tensor cores.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import ninja
import torch
import triton

from tests.kernels.offline import SHARED_KB, Resources, compile_launches, resources
from tests.kernels.workloads import DTYPES, MODELS, WORKLOADS

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / f"matrix-triton-{triton.__version__}"


def compile_cell(path):
    workload, gpu, dtype = path.stem.split("_")
    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    kernels = compile_launches(int(gpu), lambda: WORKLOADS[workload](DTYPES[dtype]))
    path.write_text(json.dumps([resources(kernel) for kernel in kernels]))


def build(cells, folder):
    """Each cell's kernels' resources."""
    folder.mkdir(parents=True, exist_ok=True)
    patterns = "kernels/*.py", "fastmsa/functional/*.py", "fastmsa/nn/*.py", "fastmsa/models/*.py"
    sources = [str(path) for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    sources += [str(Path(__file__).with_name(name)) for name in ("offline.py", "workloads.py")]
    paths = {cell: folder / "{}_{}_{}.json".format(*cell) for cell in cells}
    with (folder / "build.ninja").open("w") as file:
        writer = ninja.Writer(file)
        writer.rule("compile", f"'{sys.executable}' -m tests.kernels.matrix --cell $out", "$out")
        for path in paths.values():
            writer.build(path.name, "compile", implicit=sources)
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    command = [Path(ninja.BIN_DIR) / "ninja", "-C", folder, f"-j{os.cpu_count()}"]
    subprocess.run(command, env=environment, check=True)
    return {
        cell: [Resources(*row) for row in json.loads(path.read_text())]
        for cell, path in paths.items()
    }


def faults(results):
    for (workload, gpu, dtype), rows in results.items():
        for row in rows:
            strict = workload in MODELS and dtype == "bf16"
            found = {
                "does not fit shared memory": row.shared > SHARED_KB[gpu] * 1024,
                "has an atomic": row.atomics,
                f"spills {row.spilled} bytes": strict and row.spilled,
                "has no tensor-core instruction": strict
                and row.multiplies
                and not row.tensor_cores,
            }
            for fault in filter(found.get, found):
                yield f"{row.kernel} in {workload} on sm_{gpu} in {dtype} {fault}"


def table(results):
    groups = defaultdict(list)
    for (workload, gpu, dtype), rows in results.items():
        for row in rows:
            groups[row.kernel, "models" if workload in MODELS else "operations", gpu, dtype].append(
                row
            )
    line = "{:26} {:10} {:6} {:5} {:>8} {:>9} {:>7} {:>9} {:>12}".format
    header = "variants", "registers", "spilled", "shared KB", "tensor cores"
    yield line("kernel", "used by", "GPU", "dtype", *header)
    for (kernel, user, gpu, dtype), rows in sorted(groups.items()):
        _, registers, spilled, shared, _, cores, _ = map(max, zip(*rows, strict=True))
        most = len(rows), registers, spilled, -(-shared // 1024), "yes" if cores else "no"
        yield line(kernel, user, f"sm_{gpu}", dtype, *most)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--gpus", nargs="+", type=int, default=list(SHARED_KB), choices=SHARED_KB)
    parser.add_argument("--dtypes", nargs="+", default=list(DTYPES), choices=DTYPES)
    parser.add_argument("--cell", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cell:
        return compile_cell(options.cell)
    cells = list(product(options.workloads, options.gpus, options.dtypes))
    results = build(cells, FOLDER)
    print(*table(results), sep="\n")
    return "\n".join(faults(results)) or None


if __name__ == "__main__":
    sys.exit(main())
