"""Processes that compile side by side, and are timed one at a time while the others are paused."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import ROOT

_CHANNEL = "FASTMSA_TURNS"  # a child's end of the socket pair: its file descriptor


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """In a process that `run` started, waits until every other one is paused."""
    if _CHANNEL not in os.environ:
        yield
        return
    channel = int(os.environ[_CHANNEL])
    os.write(channel, b"?")
    os.read(channel, 1)
    try:
        yield
    finally:
        os.write(channel, b".")


def run(commands: dict[str, list[str]], logs: Path, deadline: float) -> Iterator[tuple[str, str]]:
    """Yields each command's name and outcome as it ends. `deadline` is on the monotonic clock."""
    running: dict[socket.socket, tuple[str, subprocess.Popen]] = {}

    def send(number: signal.Signals, *channels: socket.socket) -> None:
        for channel in channels:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(running[channel][1].pid, number)  # its workers too

    def finish(channel: socket.socket) -> tuple[str, int]:
        send(signal.SIGKILL, channel)
        channel.close()
        name, process = running.pop(channel)
        return name, process.wait()

    try:
        for name, command in commands.items():
            ours, theirs = socket.socketpair()
            with theirs, (logs / f"{name}.log").open("w") as log:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | {_CHANNEL: str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            running[ours] = name, process
        while running and time.monotonic() < deadline:
            time.sleep(0.1)
            for channel in [c for c in running if running[c][1].poll() is not None]:
                name, failed = finish(channel)
                yield name, "FAILED" if failed else "passed"
            for channel in select.select(list(running), [], [], 0)[0]:
                others = running.keys() - {channel}
                with contextlib.suppress(OSError):  # it died or overran, which shows above or below
                    if channel.recv(1) == b"?":
                        send(signal.SIGSTOP, *others)
                        channel.settimeout(max(deadline - time.monotonic(), 0))
                        channel.send(b"!")
                        channel.recv(1)
                send(signal.SIGCONT, *others)
        for channel in list(running):
            yield finish(channel)[0], "OUT OF TIME"
    finally:
        for channel in list(running):
            finish(channel)
