import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastmsa.training.run_folder import RunFolder
from tests.training.helpers import assert_same_run, read_rows
from tests.training.two_processes import measure

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback")


def test_resuming_after_a_kill_at_any_moment_ends_as_the_whole_run(tmp_path):
    command = [sys.executable, "-m", "tests.training.killed_runs", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=900)
    runs = list(tmp_path.glob("killed-*"))
    assert len(runs) > 15
    losses = [epoch["train_loss"] for epoch in RunFolder(tmp_path / "whole").history()]
    for run in runs:
        assert_same_run(run, tmp_path / "whole")
        assert [epoch["train_loss"] for epoch in RunFolder(run).history()] == losses
        curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train_loss")
        assert [point.step for point in curve] == [1, 2, 3]
        assert not list(run.rglob("*.partial"))


def test_two_processes_equal_one(tmp_path, encoder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["-m", "tests.training.two_processes", tmp_path, encoder]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=900)

    expected, rows = measure(encoder)
    ranks = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1)]
    for results, _, metrics in ranks:
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
        assert metrics == RunFolder(tmp_path / "run").metrics()
    assert [rank[1] for rank in ranks] == [5, 4] and rows == 9
    assert len(read_rows(tmp_path / "run" / "predictions.csv")) == 9
