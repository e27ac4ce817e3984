"""Arrays whose bytes stay in a file until they are read, a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from fastmsa.errors import InputError

BLOCK_BYTES = 64 << 20
_MOST_EMPTY_ROWS = 1_000_000


@dataclass(frozen=True, slots=True)
class Payload:
    """A run of bytes in an open file."""

    file: IO[bytes]
    offset: int
    size: int

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        position = self.file.tell()  # the unpickler may still be at work in this file
        self.file.seek(self.offset + start)
        data = self.file.read(self.size if size is None else size)
        self.file.seek(position)
        return data


class StoredArray:
    """What stands for a NumPy array in a pickle. Iterating reads rows; `np.asarray` reads all.

    Reading, unlike mapping, leaves no pages behind in the process's resident memory.
    """

    shape: tuple[int, ...] = ()
    _dtype: np.dtype | None = None

    def describe(
        self,
        data: Payload | list[Any],
        dtype: np.dtype | None,
        stored_shape: tuple[int, ...],
        axes: tuple[int, ...],
    ) -> None:
        """The array is `data`, in C order with `stored_shape`, transposed by `axes`.

        `data` is a list for an array of objects. A `dtype` of None is one that cannot be read,
        which is an error only if the array is used.
        """
        if not all(type(size) is int and size >= 0 for size in stored_shape):
            raise ValueError("an array has an impossible shape")
        if sorted(axes) != list(range(len(stored_shape))):
            raise ValueError("an array has impossible axes")
        if dtype is not None:
            count = math.prod(stored_shape)
            if dtype.hasobject:
                fits = isinstance(data, list) and len(data) == count
            else:
                fits = isinstance(data, Payload) and data.size == count * dtype.itemsize
            # Rows of no bytes are the one way for a small file to claim any number of clips.
            hollow = count * dtype.itemsize == 0 and max(stored_shape, default=0) > _MOST_EMPTY_ROWS
            if hollow or not fits:
                raise ValueError("an array's data do not fit its shape")
        self._data, self._dtype, self._stored_shape, self._axes = data, dtype, stored_shape, axes
        self.shape = tuple(stored_shape[axis] for axis in axes)

    @property
    def dtype(self) -> np.dtype:
        if self._dtype is None:
            raise InputError("an array holds neither numbers nor text")
        return self._dtype

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(self._data, list):
            values = np.fromiter(self._data, self.dtype, len(self._data))
        else:
            values = np.frombuffer(self._data.read(), self.dtype)
        return np.asarray(values.reshape(self._stored_shape).transpose(self._axes), dtype)

    def __iter__(self) -> Iterator[Any]:
        itemsize = self.dtype.itemsize
        if isinstance(self._data, list) or 0 in self.shape:
            yield from np.asarray(self)
            return
        # In a transposed array a block of rows is scattered over `runs` places in the file.
        before = self._stored_shape[: self._axes[0]]
        after = self._stored_shape[self._axes[0] + 1 :]
        runs, row_bytes = math.prod(before), math.prod(after) * itemsize
        step = max(1, (BLOCK_BYTES if runs > 1 else BLOCK_BYTES >> 6) // (runs * row_bytes))
        for start in range(0, len(self), step):
            rows = min(step, len(self) - start)
            block = b"".join(
                self._data.read((run * len(self) + start) * row_bytes, rows * row_bytes)
                for run in range(runs)
            )
            values = np.frombuffer(block, self.dtype).reshape(*before, rows, *after)
            yield from values.transpose(self._axes)
