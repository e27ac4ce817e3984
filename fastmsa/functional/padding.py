"""Masks, and the grouping of sequences by length that spares the reference most padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastmsa.functional.backend import wide


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x`, (..., N, D), with zeros where `mask`, (..., N), is false. NaN there is cleared too."""
    return x if mask is None else torch.where(mask.bool().unsqueeze(-1), x, 0)


def token_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of the real tokens, (..., 1, D), in at least float32. With none, it is zero."""
    total = zero_padding(x, mask).sum(-2, keepdim=True, dtype=wide(x.dtype))
    if mask is None:
        return total.div(max(x.shape[-2], 1))
    return total / mask.bool().sum(-1).clamp(min=1)[..., None, None]


def attention_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """What to add to logits to hide padded keys. It is finite, so a row of padding is no NaN."""
    bias = torch.zeros(mask.shape, dtype=dtype, device=mask.device)
    return bias.masked_fill(~mask.bool(), torch.finfo(dtype).min)


def reads_lengths(x: Tensor) -> bool:
    """Whether shapes may depend on data: it stalls a GPU and breaks a compiled graph."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def join(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`torch.cat`, with no copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def _group(lengths: list[int]) -> list[tuple[int, int]]:
    """Cuts falling lengths into (count, room) groups, where a cut saves enough rows to pay."""
    groups: list[tuple[int, int]] = []
    for index, length in enumerate(lengths):
        count, room = groups[-1] if groups else (0, 0)
        if groups and (length > 0.7 * room or (room - length) * (len(lengths) - index) < 128):
            groups[-1] = count + 1, room
        else:
            groups.append((1, length))
    return groups


class Buckets:
    """Lays sequences out in one flat buffer, as a few padded batches of similar lengths.

    Where lengths cannot be read there is one batch, padded to `longest`.

    Attributes:
        order: (B,) the sequences as they lie in the buffer.
        start: (B,) each sequence's first row.
        owner, position, real: (rows,) each row's sequence and place, and whether it is real.
    """

    def __init__(self, lengths: Tensor, longest: int) -> None:
        batch, device = lengths.shape[0], lengths.device
        if reads_lengths(lengths) and batch > 0:
            falling, self.order = lengths.sort(descending=True, stable=True)
            self.shapes = _group(falling.tolist())
        else:
            self.order, self.shapes = torch.arange(batch, device=device), [(batch, longest)]
        owners, positions = [], []
        for members, (count, room) in zip(self.batches(self.order), self.shapes, strict=True):
            owners.append(members[:, None].expand(count, room).flatten())
            positions.append(torch.arange(room, device=device).expand(count, room).flatten())
        self.owner, self.position = join(owners), join(positions)
        self.real = self.position < lengths[self.owner]
        self.rank = self.order.argsort()
        if len(self.shapes) == 1:
            self.start = self.rank * self.shapes[0][1]
        else:
            rooms = torch.tensor([room for count, room in self.shapes for _ in range(count)])
            self.start = (rooms.cumsum(0) - rooms)[self.rank]

    def batches(self, ordered: Tensor) -> tuple[Tensor, ...]:
        """(B, ...) in `order` -> (count, ...) per batch."""
        return ordered.split_with_sizes([count for count, _ in self.shapes])

    def split(self, flat: Tensor) -> list[Tensor]:
        """(rows, ...) -> (count, room, ...) per batch."""
        parts = flat.split_with_sizes([count * room for count, room in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]
