"""The field's metrics, under MMSA's names and rules."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastmsa.errors import InputError
from fastmsa.training.settings import check_names

METRIC_NAMES = {
    "mosi": (
        *("Has0_acc_2", "Has0_F1_score", "Non0_acc_2", "Non0_F1_score"),
        *("Mult_acc_5", "Mult_acc_7", "MAE", "Corr"),
    ),
    "sims": ("Mult_acc_2", "Mult_acc_3", "Mult_acc_5", "F1_score", "MAE", "Corr"),
}


def compute_metrics(
    labels: ArrayLike, predictions: ArrayLike, scale: str = "mosi"
) -> dict[str, float]:
    """Score a whole split: `labels` and `predictions` are (N,); `scale` is "mosi" or "sims".

    A metric with no value, such as the correlation with a constant, is NaN.
    """
    check_names("scale", [scale], METRIC_NAMES)
    # float32, as in MMSA: it decides which side of a bin's edge 0.1 and 0.7 fall on.
    truth, guess = (np.asarray(side, np.float32).reshape(-1) for side in (labels, predictions))
    if len(truth) != len(guess) or not len(truth):
        raise InputError(f"cannot score {len(guess)} predictions against {len(truth)} labels")
    for name, values in (("labels", truth), ("predictions", guess)):
        if not np.isfinite(values).all():
            raise InputError(f"{np.sum(~np.isfinite(values))} of the {name} are not finite")
    pair = np.stack([truth, guess])
    if scale == "sims":
        pair = pair.clip(-1, 1)
        two, three, five = (
            np.digitize(pair, np.array(edges, np.float32), right=True)
            for edges in ([0], [-0.1, 0.1], [-0.7, -0.1, 0.1, 0.7])
        )
        scores = [_accuracy(two), _accuracy(three), _accuracy(five), _weighted_f1(two)]
    else:
        has_zero, non_zero = pair >= 0, pair[:, truth != 0] > 0
        scores = [rule(two) for two in (has_zero, non_zero) for rule in (_accuracy, _weighted_f1)]
        scores += [_accuracy(pair.clip(-limit, limit).round()) for limit in (2, 3)]
    scores += [float(np.abs(pair[0] - pair[1]).mean()), _correlation(pair)]
    return dict(zip(METRIC_NAMES[scale], scores, strict=True))


def _accuracy(classes: np.ndarray) -> float:
    return float(np.mean(classes[0] == classes[1])) if classes.size else math.nan


def _weighted_f1(classes: np.ndarray) -> float:
    """Each class's F1, weighted by its true count. `classes` is (2, N), the true ones first."""
    total = 0.0
    for value in np.unique(classes[0]):
        true, guessed = classes == value
        total += true.sum() * 2 * (true & guessed).sum() / (true.sum() + guessed.sum())
    return float(total / classes.shape[1]) if classes.size else math.nan


def _correlation(pair: np.ndarray) -> float:
    return float(np.corrcoef(pair)[0, 1]) if np.ptp(pair, axis=1).all() else math.nan


def merit(name: str, value: float) -> float:
    """A metric's value turned so that higher is better, and no value is worst."""
    if math.isnan(value):
        return -math.inf
    return -value if name == "MAE" else value


def flatten(scores: Mapping[str, Any]) -> dict[str, float]:
    """{"test": {"MAE": 1}} as {"test/MAE": 1}; JSON's null is NaN again."""
    flat: dict[str, float] = {}
    for key, value in scores.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}/{name}": inner for name, inner in flatten(value).items()}
        else:
            flat[key] = math.nan if value is None else value
    return flat


def summarise(runs: list[Any]) -> tuple[Any, Any]:
    """The mean and the sample deviation of equally nested scores, each nested as they are."""
    if isinstance(runs[0], Mapping):
        pairs = {key: summarise([run[key] for run in runs]) for key in runs[0]}
        return tuple({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))  # type: ignore[return-value]
    values = np.array(runs, dtype=float)
    return float(values.mean()), float(values.std(ddof=1)) if len(runs) > 1 else math.nan


def format_scores(scores: Mapping[str, Any], deviations: Mapping[str, Any] | None = None) -> str:
    """A line per split: `test: MAE 0.7000  Corr 0.8000`."""
    spread = flatten(deviations or {})
    lines: dict[str, list[str]] = {}
    for key, value in flatten(scores).items():
        split, _, name = key.rpartition("/")
        suffix = "" if math.isnan(spread.get(key, math.nan)) else f" ± {spread[key]:.4f}"
        lines.setdefault(split, []).append(f"{name} {value:.4f}{suffix}")
    return "\n".join(
        (f"{split}: " if split else "") + "  ".join(cells) for split, cells in lines.items()
    )
