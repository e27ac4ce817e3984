"""Trains once whole, then once per moment of a kill, resuming each time: a script for a test.

Every run is a forked child, so the libraries are imported only once.
"""

import itertools
import os
import signal
import sys
import traceback
from pathlib import Path

import torch

from fastmsa.models import text_encoder  # noqa: F401
from fastmsa.training import run, step
from tests.training.helpers import NETWORK, TINY, dataset, save_encoder


def kill_at(moment):
    """SIGKILL before optimizer step or rename number `moment`, leaving half a scratch file."""
    counter = itertools.count()

    def guarded(function):
        def call(first, *arguments):
            if next(counter) == moment:
                if isinstance(first, Path):
                    os.truncate(first, first.stat().st_size // 2)
                os.kill(os.getpid(), signal.SIGKILL)
            return function(first, *arguments)

        return call

    Path.replace = guarded(Path.replace)
    step.TrainingStep._update = guarded(step.TrainingStep._update)


def was_killed(out, encoder, moment=None):
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    try:
        kill_at(moment)
        options = {"epochs": 3, "ema_decay": 0.5, "network": NETWORK | {"dropout": 0.1}}
        options |= {"text_encoder": encoder, "resume": True, "progress": False}
        run.train("htrn", dataset(12), out, **TINY | options)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    import torch._dynamo  # the optimizer imports it

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    run.TRAINING_PER_SAVING = 0
    root = Path(sys.argv[1])
    encoder = save_encoder(root / "encoder", dropout=0.1)
    was_killed(root / "whole", encoder)
    for moment in itertools.count():
        if not was_killed(root / f"killed-{moment}", encoder, moment):
            break
        was_killed(root / f"killed-{moment}", encoder)
