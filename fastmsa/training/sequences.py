"""Ragged sequences, on the host or on the device, padded a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastmsa.training.hardware import Hardware

UPLOAD_VALUES = 1 << 22


@dataclass
class Sequences:
    """Sequence i is `values[starts[i]:][:lengths[i]]`; row -1 is an empty one.

    `values` is (total, width) features, maybe memory-mapped, or (total,) token ids. `transform`
    is applied to the values that are read, and `padding` fills the rest of a batch.
    """

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    transform: Callable[[np.ndarray], np.ndarray] = np.array
    padding: int = 0
    resident: Tensor | None = None

    @classmethod
    def of_tokens(cls, texts: Sequence[Sequence[int]], padding: int) -> "Sequences":
        lengths = np.array([len(text) for text in texts], dtype=np.int64)
        values = np.array([token for text in texts for token in text], dtype=np.int64)
        return cls(values, lengths.cumsum() - lengths, lengths, padding=padding)

    def lengths_of(self, rows: np.ndarray) -> np.ndarray:
        return np.where(rows >= 0, self.lengths[rows], 0)

    def move_to(self, hardware: Hardware) -> None:
        """Keep the transformed values on the device, followed by one row of padding."""
        total, *width = self.values.shape
        dtype = torch.from_numpy(self.transform(self.values[:0])).dtype
        resident = torch.full(
            (total + 1, *width), self.padding, dtype=dtype, device=hardware.device
        )
        step = max(1, UPLOAD_VALUES // resident[0].numel())
        for start in range(0, total, step):
            chunk = torch.from_numpy(self.transform(self.values[start : start + step]))
            resident[start : start + len(chunk)] = chunk
        self.resident = resident

    def collect(self, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The host's half of a batch: (B, length) positions or padded values, and the mask."""
        steps = np.arange(length)
        mask = steps < self.lengths_of(rows)[:, None]
        positions = np.where(mask, self.starts[rows, None] + steps, len(self.values))
        if self.resident is not None:
            return positions, mask
        real = self.transform(self.values[positions[mask]])
        padded = np.full(mask.shape + real.shape[1:], self.padding, dtype=real.dtype)
        padded[mask] = real
        return padded, mask

    def deliver(
        self, collected: tuple[np.ndarray, np.ndarray], hardware: Hardware
    ) -> tuple[Tensor, Tensor]:
        """The device's half: (B, length, ...) values and the (B, length) mask."""
        content, mask = map(hardware.send, collected)
        return content if self.resident is None else self.resident[content], mask
