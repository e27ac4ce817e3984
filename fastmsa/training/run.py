"""`fastmsa.train`: from data to a finished run folder."""

import logging
import os
import platform
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fastmsa
from fastmsa.errors import InputError
from fastmsa.training import files
from fastmsa.training.distributed import World
from fastmsa.training.hardware import Hardware
from fastmsa.training.metrics import compute_metrics, flatten, merit, summarise
from fastmsa.training.run_folder import RunFolder, locked, refuse_if_used
from fastmsa.training.settings import Settings, resolve_settings
from fastmsa.training.sources import Data, TrainingData
from fastmsa.training.trainer import Trainer, complete_settings

logger = logging.getLogger("fastmsa")

# On a GPU, saving can take longer than an epoch. This keeps it to a tenth of the run.
TRAINING_PER_SAVING = 10


def train(
    model: str,
    data: Data | Sequence[Data] | TrainingData,
    out: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    seeds: Sequence[int] | None = None,
    resume: bool = False,
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Train `model` ("amte" or "htrn") into the folder `out`, and return its metrics.

    `data` is a path or a `Dataset`, or a list of them for joint training. `options` are fields of
    `Settings`, or `lr` for both learning rates; they win over the TOML file `config`.

    The result is `{"valid": {...}, "test": {...}}`; in joint training each split has one entry per
    data set. With `seeds`, each run goes to `out/seed-N`, and the result is
    `{"mean": ..., "std": ..., "runs": {seed: ...}}`.
    """
    settings = resolve_settings(model, config, **options)
    if seeds is not None and (not seeds or len(set(seeds)) < len(seeds)):
        raise InputError(f"seeds must be one or more different numbers, not {list(seeds)}")
    if seeds and options.get("seed") is not None:
        raise InputError("give either seed or seeds")
    for seed in seeds or ():
        replace(settings, seed=seed)  # refuse a bad one before the others have trained
    world = World.join(Hardware.choose(settings.device, settings.precision).device)
    root = Path(out)

    def check_root() -> None:
        if not resume:
            refuse_if_used(root, "pass --resume to go on with its run, or choose another --out")
        elif seeds and not any(root.glob("seed-*")):
            refuse_if_used(root, "it holds no runs of several seeds, so choose another --out")

    world.on_first(check_root)
    with ExitStack() as stack:
        if not world.is_first:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        opened = TrainingData.open(data)
        settings = complete_settings(model, opened, settings)

        def run(folder: Path, seed: int) -> dict[str, Any]:
            seeded = replace(settings, seed=seed)
            return _run(model, opened, seeded, RunFolder(folder), world, resume, progress)

        if seeds is None:
            return run(root, settings.seed)
        runs = {seed: run(root / f"seed-{seed}", seed) for seed in seeds}
    mean, deviation = summarise(list(runs.values()))
    summary = {"mean": mean, "std": deviation, "runs": runs}
    world.on_first(lambda: files.write_json(root / "summary.json", summary))
    return summary


def _run(
    model: str,
    data: TrainingData,
    settings: Settings,
    folder: RunFolder,
    world: World,
    resume: bool,
    progress: bool,
) -> dict[str, Any]:
    record = {
        "format_version": files.FORMAT_VERSION,
        "model": model,
        "settings": asdict(settings),
        "data": data.record(),
    }

    def finished() -> dict[str, Any] | None:
        folder.check(record, resume)
        if (metrics := folder.metrics()) is not None:
            logger.info("%s has finished already", folder.path)
            folder.discard_state()
        return metrics

    if (metrics := world.on_first(finished)) is not None:
        return metrics
    # The folder is made only now, so that a wrong setting leaves nothing behind.
    trainer = Trainer(model, data, settings)
    record |= _environment(trainer)
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(locked(folder.path))
            folder.check(record, resume)
            files.write_json(folder.record_file, record)

        world.on_first(claim)
        return _Run(trainer, folder, record).finish(progress)


def _environment(trainer: Trainer) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "fastmsa": fastmsa.__version__}
    for package in ("torch", "triton", "transformers", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name = trainer.settings.select_by
    rule = f"{'lowest' if merit(name, 1) < 0 else 'highest'} validation {name}"
    joint = len(trainer.checkpoint.sources) > 1
    return {
        "versions": versions,
        "device": f"{trainer.hardware.device} ({trainer.hardware.name})",
        "precision": trainer.hardware.precision,
        "backend": trainer.backend,
        "processes": trainer.world.size,
        "threads": torch.get_num_threads(),
        "selection": rule + ", averaged over the data sets" * joint,
    }


class _Run:
    """The epochs of one run, and the weights of the best so far."""

    def __init__(self, trainer: Trainer, folder: RunFolder, record: dict[str, Any]) -> None:
        self.trainer, self.folder, self.record = trainer, folder, record
        self.settings, self.world = trainer.settings, trainer.world
        self.history: list[dict[str, Any]] = []
        self.best_weights: dict[str, torch.Tensor] = {}
        self.saved_epoch = 0
        self.next_save = 0.0

    def finish(self, progress: bool) -> dict[str, Any]:
        self._restore()
        while not self._is_over():
            self._epoch(len(self.history) + 1, progress)
            self.world.on_first(self._save_progress)
        self.trainer.model.load_state_dict(self.best_weights, strict=False)
        predictions = self.trainer.predict("test")
        metrics = {"valid": self.history[self._best_epoch() - 1]["valid"]}
        if test := self._score("test", predictions):
            metrics["test"] = test
        self.world.on_first(lambda: self._save_results(metrics, predictions))
        logger.info("Chose epoch %d by %s", self._best_epoch(), self.record["selection"])
        return metrics

    def _selection_value(self, epoch: dict[str, Any]) -> float:
        scores = flatten(epoch["valid"]).items()
        name = self.settings.select_by
        return float(np.mean([value for key, value in scores if key.split("/")[-1] == name]))

    def _best_epoch(self) -> int:
        """The earliest among equals."""
        name = self.settings.select_by
        return max(self.history, key=lambda one: merit(name, self._selection_value(one)))["epoch"]

    def _is_over(self) -> bool:
        done = len(self.history)
        waited = done - self._best_epoch() if done else 0
        return done == self.settings.epochs or 0 < self.settings.patience <= waited

    def _epoch(self, number: int, progress: bool) -> None:
        started, step = time.monotonic(), self.trainer.step
        epoch: dict[str, Any] = {"epoch": number}
        epoch["train_loss"] = self.trainer.train_epoch(number, progress)
        epoch["learning_rate"] = self.settings.fusion_lr * step.rate_factor
        with step.average.applied():
            epoch["valid"] = self._score("valid", self.trainer.predict("valid"))
            self.history.append(epoch)
            if is_best := self._best_epoch() == number:
                self.best_weights = {
                    name: parameter.detach().to("cpu", copy=True)
                    for name, parameter in self.trainer.model.trainable().items()
                }
        epoch |= {"seconds": time.monotonic() - started, "time": time.time()}
        logger.info(
            "epoch %d/%d  loss %.4f  valid %s %.4f  %.1f s%s",
            *(number, self.settings.epochs, epoch["train_loss"], self.settings.select_by),
            *(self._selection_value(epoch), epoch["seconds"], "  best" * is_best),
        )

    def _score(self, split: str, predictions: dict[str, np.ndarray]) -> dict[str, Any]:
        sources, members = self.trainer.checkpoint.sources, self.trainer.splits[split]
        scores = {
            source.name: compute_metrics(labels, predictions[source.name], source.scale)
            for source in sources
            if source.name in members and (labels := members[source.name].labels) is not None
        }
        return scores if len(sources) > 1 else scores.get(sources[0].name, {})

    def _restore(self) -> None:
        file = self.folder.state_file
        state = self.world.on_first(lambda: files.read_tensors(file) if file.exists() else None)
        if state is not None:
            tensors, notes = state
            self.history = notes["history"]
            self.best_weights = {
                name: tensors[f"best/{name}"].clone() for name in self.trainer.model.trainable()
            }
            self.trainer.step.load_state(tensors, notes["step"])
            logger.info("Resuming after epoch %d", len(self.history))
        self.world.on_first(lambda: self.folder.write_history(self.history, len(self.history)))

    def _save_checkpoint(self) -> None:
        if self.saved_epoch != self._best_epoch():
            self.trainer.checkpoint.save(self.folder.checkpoint_folder, self.best_weights)
            self.saved_epoch = self._best_epoch()

    def _save_progress(self) -> None:
        self.folder.write_history(self.history, 1)
        started = time.monotonic()
        if started < self.next_save or self._is_over():
            return
        self._save_checkpoint()
        # One file holds all that a resumed run reads, so no kill can leave it half updated.
        tensors, step = self.trainer.step.state()
        tensors |= {f"best/{name}": value for name, value in self.best_weights.items()}
        files.write_tensors(
            self.folder.state_file, tensors, {"history": self.history, "step": step}
        )
        ended = time.monotonic()
        self.next_save = ended + TRAINING_PER_SAVING * (ended - started)

    def _save_results(self, metrics: dict[str, Any], predictions: dict[str, np.ndarray]) -> None:
        self._save_checkpoint()
        for source, examples in self.trainer.splits["test"].items():
            suffix = f"-{source}" if len(self.trainer.checkpoint.sources) > 1 else ""
            file = self.folder.path / f"predictions{suffix}.csv"
            table = files.predictions_csv(examples.ids, examples.labels, predictions[source])
            files.write_text(file, table)
        record = self.record | {"selected_epoch": self._best_epoch()}
        files.write_json(self.folder.record_file, record)
        files.write_json(self.folder.metrics_file, metrics)
        self.folder.discard_state()
