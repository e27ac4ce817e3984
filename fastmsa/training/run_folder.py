"""A run's folder: its record, curves, checkpoint and the state to resume from."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fastmsa.errors import InputError
from fastmsa.training import checkpoint, files
from fastmsa.training.metrics import flatten

LOCK = ".lock"
# A run may go on elsewhere, and these settings say only where and how it is computed.
MOVABLE_SETTINGS = ("device", "backend", "cuda_graphs")


def refuse_if_used(folder: Path, advice: str) -> None:
    """A lock and half-written files are all that a run leaves if killed before its record."""
    if folder.exists() and any(
        entry.name != LOCK and not entry.match(files.PARTIAL) for entry in folder.iterdir()
    ):
        raise InputError(f"{folder} is not empty; {advice}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of `folder`. The lock dies with this one."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is training in {folder}") from None
    with lock:
        yield


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def history_file(self) -> Path:
        return self.path / "history.json"

    @property
    def metrics_file(self) -> Path:
        """Written last, so it marks a finished run."""
        return self.path / "metrics.json"

    @property
    def state_file(self) -> Path:
        return self.path / "resume.safetensors"

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / checkpoint.FOLDER

    def record(self) -> dict[str, Any]:
        """The model's name, settings, data (name, path, hash), versions, device and selection."""
        return files.read_versioned(self.record_file)

    def history(self) -> list[dict[str, Any]]:
        """Per epoch: `epoch`, `train_loss`, `learning_rate`, `seconds` and `valid` metrics."""
        return files.read_json(self.history_file)

    def metrics(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return files.read_json(self.metrics_file) if self.metrics_file.exists() else None

    def discard_state(self) -> None:
        """A finished run needs neither its state nor what a kill left half written."""
        self.state_file.unlink(missing_ok=True)
        for scratch in self.path.glob(files.PARTIAL):
            shutil.rmtree(scratch)

    def check(self, record: dict[str, Any], resume: bool) -> None:
        """Refuse unless the folder is free, or holds this very run and `resume` is set."""
        if not self.record_file.exists():
            return refuse_if_used(self.path, "choose another --out")
        if not resume:
            raise InputError(f"{self.path} holds a run; pass --resume or choose another --out")
        before, now = _identity(self.record()), _identity(record)
        changes = [
            f"{key} was {before.get(key)!r} and is now {value!r}"
            for key, value in now.items()
            if before.get(key) != value
        ]
        if changes:
            raise InputError(f"{self.path} holds a different run: {'; '.join(changes)}")

    def write_history(self, history: list[dict[str, Any]], new: int) -> None:
        """Store `history`, and add its last `new` epochs to the TensorBoard curves."""
        files.write_json(self.history_file, history)
        curves = self.path / "tensorboard"
        if new == len(history):
            # A killed run may have drawn epochs that will now be trained again.
            shutil.rmtree(curves, ignore_errors=True)
        _draw(curves, history[len(history) - new :])


def _identity(record: dict[str, Any]) -> dict[str, Any]:
    settings = {
        key: value for key, value in record["settings"].items() if key not in MOVABLE_SETTINGS
    }
    network = settings.pop("network")
    hashes = [source["hash"] for source in record["data"]]
    return {"model": record["model"], "the data's hash": hashes, **settings, **network}


def _draw(folder: Path, epochs: list[dict[str, Any]]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    # SummaryWriter writes from a thread of its own, where a full disk would go unreported.
    folder.mkdir(exist_ok=True)
    with (folder / "events.out.tfevents.fastmsa").open("ab") as file:
        for epoch in epochs:
            event = Event(step=epoch["epoch"], wall_time=epoch["time"])
            for tag, value in flatten(epoch).items():
                if tag not in ("epoch", "time"):
                    event.summary.value.add(tag=tag, simple_value=value)
            RecordWriter(file).write(event.SerializeToString())
