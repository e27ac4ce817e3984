"""`fastmsa.evaluate` and `fastmsa.predict`: a checkpoint applied to a data file."""

import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastmsa.errors import InputError
from fastmsa.training import files
from fastmsa.training.metrics import compute_metrics
from fastmsa.training.predictor import load
from fastmsa.training.settings import check_names
from fastmsa.training.sources import Data, check_scale

logger = logging.getLogger("fastmsa")


class Predictions(NamedTuple):
    """`scores` is (n,). So is `labels`, with NaN for a clip that has none."""

    ids: list[str]
    labels: np.ndarray
    scores: np.ndarray

    def save(self, out: str | os.PathLike[str] | None) -> None:
        """As CSV, if `out` names a file."""
        if out is not None:
            Path(out).parent.mkdir(parents=True, exist_ok=True)
            files.write_text(Path(out), files.predictions_csv(*self))


def refuse_existing(out: str | os.PathLike[str] | None) -> None:
    if out is not None and Path(out).exists():
        raise InputError(f"{out} exists; choose another --out")


def evaluate(
    checkpoint: str | os.PathLike[str], data: Data, *, split: str | None = None, **options: Any
) -> dict[str, float]:
    """The metrics of one labelled split: by default "test", or the only one.

    `options` go to `fastmsa.load`.
    """
    predictor = load(checkpoint, **options)
    dataset = predictor.open(data)
    split = split or ("test" if len(dataset.splits) > 1 else next(iter(dataset.splits)))
    check_names("split", [split], dataset.splits)
    clips = dataset.splits[split]
    if clips.labels is None:
        raise InputError(f"split {split!r} has no labels; `fastmsa predict` needs none")
    check_scale(predictor.source.scale, clips.labels, f"split {split!r}")
    logger.info("Scoring %d clips of split %r", len(clips), split)
    return compute_metrics(clips.labels, predictor.predict_clips(clips), predictor.source.scale)


def predict(
    checkpoint: str | os.PathLike[str],
    data: Data,
    out: str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
    **options: Any,
) -> Predictions:
    """Score every clip of `data`, or one `split`, and write them to the new CSV file `out`.

    `options` go to `fastmsa.load`.
    """
    refuse_existing(out)
    predictor = load(checkpoint, **options)
    dataset = predictor.open(data)
    check_names("split", [split] if split else [], dataset.splits)
    parts = [clips for name, clips in dataset.splits.items() if split in (None, name)]
    labels = [np.full(len(one), np.nan) if one.labels is None else one.labels for one in parts]
    result = Predictions(
        [clip_id for clips in parts for clip_id in clips.ids],
        np.concatenate(labels, dtype=np.float32),
        np.concatenate([predictor.predict_clips(clips) for clips in parts]),
    )
    result.save(out)
    return result
