"""Sequences of different lengths, held without padding."""

import hashlib
import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from fastmsa.data.padding import clean_clip, nonzero_span
from fastmsa.errors import InputError

VALUE_TYPE = np.dtype("<f4")


def scratch_file() -> IO[bytes]:
    """A file that vanishes with its last user. /tmp is often held in memory; /var/tmp is not."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return tempfile.TemporaryFile(dir="/var/tmp" if on_disk else None)


class Frames:
    """The real frames of n clips: clip i is `values[offsets[i]:offsets[i + 1]]`.

    `values` is float32, (total, width), and may be memory-mapped; `offsets` is int64, (n + 1,).
    `non_finite` counts the values that were NaN or infinite and are now zero.
    """

    def __init__(self, values: np.ndarray, offsets: np.ndarray, non_finite: int = 0) -> None:
        self.values, self.offsets, self.non_finite = values, offsets, non_finite

    @classmethod
    def from_arrays(cls, clips: Iterable[Any]) -> Self:
        """From a list of (T, width) arrays or one padded (n, T, width) array.

        Non-finite values become zero, and zero frames at either end of a clip are padding.
        """
        return cls.write(clips, io.BytesIO())

    @classmethod
    def write(
        cls, clips: Iterable[Any], file: IO[bytes], spans: Iterable[slice] | None = None
    ) -> Self:
        """As `from_arrays`, holding one clip at a time and the result in `file`, which is closed.

        `spans` gives each clip's real frames where zeros do not tell.
        """
        stated = None if spans is None else iter(spans)
        offsets, width, non_finite, digest = [0], 0, 0, hashlib.sha256()
        with file:
            for row, clip in enumerate(clips):
                frames, cleaned = clean_clip(clip, slice(None) if stated is None else next(stated))
                if width and frames.size and frames.shape[1] != width:
                    raise InputError(
                        f"row {row} is {frames.shape[1]} wide, but earlier rows are {width} wide"
                    )
                width = width or frames.shape[1]
                if stated is None:
                    frames = frames[nonzero_span(frames)]
                data = frames.astype(VALUE_TYPE, copy=False).tobytes()
                file.write(data)
                digest.update(data)
                offsets.append(offsets[-1] + len(frames))
                non_finite += cleaned
            file.flush()
            values = map_values(file, offsets[-1], width)
        result = cls(values, np.array(offsets, np.int64), non_finite)
        result.digest = digest.hexdigest()  # spares reading a large file back
        return result

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `values`."""
        return hashlib.sha256(np.ascontiguousarray(self.values, VALUE_TYPE)).hexdigest()

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        row = range(len(self))[row]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Frames(clips={len(self)}, frames={len(self.values)}, width={self.width})"


def map_values(file: IO[bytes] | Path, total: int, width: int) -> np.ndarray:
    """The (total, width) values in a file, mapped read-only."""
    if total * width == 0:
        return np.zeros((total, width), VALUE_TYPE)
    if isinstance(file, io.BytesIO):
        return np.frombuffer(bytearray(file.getvalue()), VALUE_TYPE).reshape(total, width)
    return np.asarray(np.memmap(file, VALUE_TYPE, mode="r", shape=(total, width)))
