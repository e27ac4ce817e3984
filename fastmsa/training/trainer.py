"""Epochs of training and scoring, with no files involved."""

import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from tqdm import tqdm

from fastmsa.errors import InputError
from fastmsa.training.checkpoint import Checkpoint, complete_network_settings
from fastmsa.training.distributed import World
from fastmsa.training.evaluation import predict_examples
from fastmsa.training.examples import Examples, Request, in_batches, prefetch
from fastmsa.training.hardware import Hardware
from fastmsa.training.optimization import freeze
from fastmsa.training.settings import Settings
from fastmsa.training.sources import Data, TrainingData, choose_encoder, describe_source
from fastmsa.training.step import TrainingStep

logger = logging.getLogger("fastmsa")

GPU_STEPS_PER_CHECK = 50  # reading a loss makes the host wait for the GPU

type Update = tuple[Examples, np.ndarray]


def complete_settings(name: str, data: TrainingData, settings: Settings) -> Settings:
    return complete_network_settings(name, choose_encoder(name, data.datasets, settings))


class Trainer:
    """A new model `name` ("amte" or "htrn"), its data and its training step.

    An epoch's batches and dropout depend on the seed and the epoch's number alone, so a run can
    go on from any epoch's end with no generator state.
    """

    def __init__(
        self, name: str, data: Data | Sequence[Data] | TrainingData, settings: Settings
    ) -> None:
        self.hardware = hardware = Hardware.choose(settings.device, settings.precision)
        self.world = World.join(hardware.device)
        data = TrainingData.open(data)
        if settings.text_encoder is None:
            settings = choose_encoder(name, data.datasets, settings)
        self.settings = settings = complete_network_settings(name, settings)
        self.backend, reason = hardware.backend(settings.backend)
        logger.info("Device: %s (%s), %s", hardware.device, hardware.name, hardware.precision)
        logger.info("Backend: %s (%s)", self.backend, reason)

        sources = [describe_source(*named, settings) for named in data.datasets.items()]
        torch.manual_seed(settings.seed)
        self.checkpoint = Checkpoint.build(name, settings, sources)
        self.model = self.checkpoint.model.to(hardware.device)
        if self.model.encoder is not None:
            freeze(self.model.encoder, settings)

        # Per split, its examples by data set's name.
        self.splits: dict[str, dict[str, Examples]] = {"train": {}, "valid": {}, "test": {}}
        for index, (source, dataset) in enumerate(data.datasets.items()):
            for split, members in self.splits.items():
                if split in dataset.splits and (split != "test" or settings.score_test):
                    examples = self.checkpoint.examples(dataset.splits[split], hardware, index)
                    if settings.freeze_encoder:
                        examples = examples.encoded(settings.batch_size)
                    examples.move_what_fits()
                    members[source] = examples

        self.step = TrainingStep(
            self.model,
            settings,
            hardware,
            total_steps=settings.epochs * len(self.updates(1)),
            world=self.world,
            joint=len(sources) > 1,
        )
        for source, examples in self.splits["train"].items():
            self.splits["train"][source] = replace(examples, static=self.step.is_captured)

    def updates(self, epoch: int) -> list[Update]:
        """The rows of each optimizer step, the same in every process. A step has one data set."""
        random = np.random.default_rng([self.settings.seed, epoch])
        size = self.settings.batch_size * self.settings.accumulation
        updates = [
            (examples, rows)
            for examples in self.splits["train"].values()
            for rows in in_batches(random.permutation(len(examples)), size)
        ]
        return [updates[index] for index in random.permutation(len(updates))]

    def requests(self, update: Update) -> list[Request]:
        """This process's batches of one step, weighted for the mean over all the step's clips."""
        examples, rows = update
        # DistributedDataParallel averages over the processes, hence their number here.
        weight = self.world.size / len(rows)
        shares = map(self.world.share, in_batches(rows, self.settings.batch_size))
        # A process with no clip left must still take part, so it computes one at no weight.
        return [
            Request(examples, share, weight) if len(share) else Request(examples, rows[:1], 0.0)
            for share in shares
        ]

    def train_epoch(self, epoch: int, progress: bool = False) -> float:
        """Train epoch number `epoch` (from 1) and return its mean loss."""
        seeds = np.random.SeedSequence([self.settings.seed, epoch, self.world.rank, 1])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        updates = self.updates(epoch)
        requests = [self.requests(update) for update in updates]
        batches = prefetch(request for group in requests for request in group)
        interval = GPU_STEPS_PER_CHECK if self.hardware.is_gpu else 1
        total, clips, unread = 0.0, 0, []
        with tqdm(
            requests,
            f"epoch {epoch}/{self.settings.epochs}",
            leave=False,
            unit="step",
            mininterval=0.1 if sys.stderr.isatty() else 30,
            disable=not (progress and self.world.is_first),
        ) as bar:
            for done, group in enumerate(bar, 1):
                unread.append(self.step(*islice(batches, len(group))))
                if len(unread) == interval or done == len(updates):
                    results = np.mean(self.world.gather(torch.stack(unread).cpu().numpy()), axis=0)
                    for update, (loss, norm) in zip(updates[done - len(unread) :], results):  # noqa: B905
                        self._check_finite(update, loss, norm, epoch)
                        total += float(loss) * len(update[1])
                        clips += len(update[1])
                    unread.clear()
                    bar.set_postfix(loss=f"{total / clips:.4f}", refresh=False)
        return total / clips

    def _check_finite(self, update: Update, loss: float, norm: float, epoch: int) -> None:
        # fp16's loss scaling overflows the gradient on purpose now and then, and skips that step.
        if math.isfinite(loss) and (math.isfinite(norm) or self.hardware.precision == "fp16"):
            return
        examples, rows = update
        raise InputError(
            f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite in epoch {epoch}; "
            "check the labels, or lower the learning rate. The batch's clips: "
            + ", ".join(examples.ids[row] for row in rows)
        )

    def predict(self, split: str) -> dict[str, np.ndarray]:
        """Scores (N,) by data set's name, from the weights that are in the model."""
        return {
            source: predict_examples(examples, self.settings.batch_size, self.world)
            for source, examples in self.splits[split].items()
        }
