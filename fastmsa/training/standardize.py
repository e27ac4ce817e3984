"""Per-column feature statistics, taken from the training split."""

from dataclasses import dataclass

import numpy as np

LIMIT = 10.0  # deviations; one wild value in a new clip must not decide its score
CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class Standardizer:
    """`mean` and `deviation` are (width,) float64."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> "Standardizer":
        """Statistics of `values` (frames, width), read in chunks so that it can stay on disk."""
        count, width = values.shape
        mean, squares = np.zeros(width), np.zeros(width)
        step = max(1, CHUNK_VALUES // width)
        for seen in range(0, count, step):
            chunk = values[seen : seen + step].astype(np.float64)
            # Merging centred sums (Chan et al.) keeps a small spread around a large mean exact.
            chunk_mean, share = chunk.mean(0), len(chunk) / (seen + len(chunk))
            shift = chunk_mean - mean
            squares += np.square(chunk - chunk_mean).sum(0) + np.square(shift) * seen * share
            mean += shift * share
        return cls(mean, np.sqrt(squares / max(count, 1)))

    @property
    def width(self) -> int:
        return len(self.mean)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """(frames, width) to float32 within ±LIMIT.

        A column that was constant in training is zero whatever it holds now: the model has
        learnt nothing about it.
        """
        gain = np.divide(1, self.deviation, out=np.zeros(self.width), where=self.deviation > 0)
        scaled = values - self.mean
        scaled *= gain
        return scaled.clip(-LIMIT, LIMIT, out=scaled).astype(np.float32)
