"""`fastmsa.demo`: both models on generated clips, with nothing to download."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from fastmsa.data import Dataset
from fastmsa.training.defaults import MODEL_DEFAULTS
from fastmsa.training.run import train
from fastmsa.training.settings import merge_settings

WIDTHS = {"text": 16, "audio": 5, "vision": 8}
DEMO_SETTINGS = {
    "epochs": 4,
    "batch_size": 32,
    "lr": 2e-3,
    "ema_decay": 0.0,
    "network": {"width": 32, "heads": 2, "head_dim": 16, "dropout": 0.0},
}


def synthetic_clips(
    train: int = 768, valid: int = 128, test: int = 256, *, seed: int = 0
) -> Dataset:
    """Clips whose label is the sum of three independent parts, one hidden in each modality.

    A model that ignores one modality cannot get its MAE below 0.5 or its correlation above 0.82.
    """
    random = np.random.default_rng(seed)
    directions = {name: random.normal(size=width) for name, width in WIDTHS.items()}
    splits = {}
    for split, count in {"train": train, "valid": valid, "test": test}.items():
        parts = random.uniform(-1, 1, (len(WIDTHS), count))
        columns: dict[str, Any] = {
            name: [
                value * direction + 0.3 * random.normal(size=(random.integers(4, 13), WIDTHS[name]))
                for value in part
            ]
            for (name, direction), part in zip(directions.items(), parts, strict=True)
        }
        ids = [f"{split}{row // 4}$_${row % 4}" for row in range(count)]
        splits[split] = columns | {"ids": ids, "labels": parts.sum(0)}
    return Dataset.from_arrays(**splits)


def demo(*, progress: bool = True, **options: Any) -> dict[str, dict[str, Any]]:
    """Train a small AMTE and HTRN on `synthetic_clips`, and return each one's test metrics.

    `options` are settings, as for `fastmsa.train`.
    """
    clips, settings = synthetic_clips(), merge_settings(DEMO_SETTINGS, options)
    with tempfile.TemporaryDirectory() as folder:
        return {
            model: train(model, clips, Path(folder, model), progress=progress, **settings)["test"]
            for model in MODEL_DEFAULTS
        }
