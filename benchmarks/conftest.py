import gc
from pathlib import Path

import pytest
import torch

from benchmarks import report, results, shapes
from benchmarks.bench import Bench
from fastmsa.training.hardware import Hardware

FINISHED = pytest.StashKey[dict]()


def pytest_addoption(parser):
    add = parser.getgroup("fastmsa").addoption
    add("--targets", choices=["cpu", "gpu"], help="only the cases in that machine's table")
    add("--only", type=int, help="the one case at this place among those of --targets")
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--precision", help="default: auto, but fp32 for the parts of a model on a CPU")
    add("--compiler", choices=["inductor", "aot_eager", "none"], help="torch.compile's backend")
    add("--tiny", action="store_true", help="a rehearsal: tiny sizes, and no code generation")
    add("--seconds", type=float, default=2.0, help="least time spent timing a case")
    add("--rounds", type=int, default=5, help="least rounds; a slow case takes two")
    add("--results", type=Path, help="folder to merge into (default: benchmarks/results)")


def pytest_configure(config):
    config.addinivalue_line("markers", "target(machine): a case that --targets selects")
    config.addinivalue_line("markers", "full_model: measured at the trainer's own precision")
    config.stash[FINISHED] = {}


def pytest_collection_modifyitems(config, items):
    if machine := config.getoption("targets"):
        wanted = [
            item for item in items if (machine,) in (m.args for m in item.iter_markers("target"))
        ]
        if (only := config.getoption("only")) is not None:
            wanted = [wanted[only]]
        config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
        items[:] = wanted


def pytest_terminal_summary(terminalreporter, config):
    if finished := config.stash[FINISHED]:
        terminalreporter.section("fastmsa against its baselines")
        for row in report.rows(finished):
            terminalreporter.line(row.sentence())


@pytest.fixture
def bench(request, benchmark):
    options = request.config.option
    full_model = request.node.get_closest_marker("full_model") is not None
    device = "cpu" if options.targets == "cpu" else options.device
    hardware = Hardware.choose(device, options.precision or "auto")
    like_gpu = hardware.is_gpu or options.targets == "gpu"
    if not (options.precision or like_gpu or full_model):
        hardware = Hardware(hardware.device, "fp32")
    # Compiling takes a CPU minutes, and only the whole step has a target against it there.
    compiler = options.compiler or ("aot_eager" if options.tiny else "inductor")
    compiles = compiler != "none" and (full_model or options.targets != "cpu")
    torch.manual_seed(0)
    yield Bench(
        benchmark,
        hardware,
        compiler=compiler if compiles else None,
        graphs=like_gpu,
        tiny=options.tiny,
        seconds=0 if options.tiny else options.seconds,
        rounds=1 if options.tiny else options.rounds,
        folder=options.results or (None if options.tiny else results.FOLDER),
        finished=request.config.stash[FINISHED],
    )
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def encoder_folder(request, tmp_path_factory):
    torch.manual_seed(0)
    return shapes.write_encoder(tmp_path_factory.mktemp("encoder"), request.config.option.tiny)
