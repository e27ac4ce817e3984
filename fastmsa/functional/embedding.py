"""The attention of an embedding layer, for its kept rows only and over real frames only."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmsa.functional.backend import use_triton, wide
from fastmsa.functional.fused import fused
from fastmsa.functional.linear import EPS, Projection, Weights, layer_norm, linear, linears
from fastmsa.functional.padding import Buckets, join, reads_lengths, zero_padding
from fastmsa.functional.pooling import fold_queries, pool, pool_with_kernels, project_pooled

INSERTIONS = ("interval", "front", "end", "none")
UNLIMITED = 2**30


class Layout(NamedTuple):
    """Where a clip's real frames go in the sequence that the layer reads."""

    kept: int  # rows kept from its front; a shorter sequence is filled up with zero tokens
    prefix: int = 0  # learned tokens before the frames
    max_frames: int = UNLIMITED
    interval: int = 1  # there is one zero token per this many frames,
    insertion: str = "none"  # and this says where

    def slots(self, rank: Tensor, count: Tensor) -> Tensor:
        """The place of the real frame number `rank` of `count`."""
        if self.insertion in ("interval", "front"):
            rank = rank + (rank if self.insertion == "interval" else count) // self.interval
        return self.prefix + rank

    def filled[Count: (int, Tensor)](self, count: Count) -> Count:
        """The length with `count` frames, before filling up."""
        return self.prefix + count + (0 if self.insertion == "none" else count // self.interval)

    def longest(self, frames: Any) -> Any:
        """The length with `frames` frames, a size that may be symbolic."""
        if self.max_frames != UNLIMITED:
            frames = min(frames, self.max_frames)
        filled = self.filled(frames)
        return filled if self.prefix >= self.kept else max(filled, self.kept)


class Input(NamedTuple):
    """Frames, (B, T, F), their mask, (B, T), and their projection to the model's width."""

    frames: Tensor
    mask: Tensor | None
    projection: Weights


def sinusoids(length: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Positions, (length, width): sines in the even columns, cosines in the odd ones."""
    columns = torch.arange(width, dtype=torch.float64, device=device)
    rows = torch.arange(length, dtype=torch.float64, device=device)
    angles = rows[:, None] * 10000.0 ** (-(columns - columns % 2) / width)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(dtype)


# Never evicted: a captured CUDA graph goes on reading the table it saw.
@cache
def _stored_sinusoids(length: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # made on the CPU, since some devices lack float64
        return sinusoids(length, width, dtype, torch.device("cpu")).to(device)


def _positions(length: int, like: Tensor) -> Tensor:
    """At least `length` positions, as wide as `like`."""
    width, dtype = like.shape[-1], wide(like.dtype)
    if torch.compiler.is_compiling():
        return sinusoids(length, width, dtype, like.device)
    return _stored_sinusoids(max(1024, 1 << length.bit_length()), width, dtype, like.device)


def _embed_reference(
    given: Input, layout: Layout, prefix: Tensor | None, norm: Weights, qkv: Tensor, heads: int
) -> tuple[Tensor, Tensor]:
    frames, mask, projection = given
    real = frames.new_ones(frames.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    rank = real.cumsum(1) - 1
    real = real & (rank < layout.max_frames)
    count = real.sum(1)
    longest = layout.longest(frames.shape[1])
    buckets = Buckets(layout.filled(count).clamp(min=layout.kept), longest)
    rows = buckets.start[:, None] + layout.slots(rank, count[:, None])
    if reads_lengths(frames):
        chosen = real.flatten().nonzero().squeeze(1)
        rows = rows.flatten()[chosen]
        projected = linear(frames.flatten(0, 1).index_select(0, chosen), projection)
    else:  # padding adds zeros to row 0
        rows = torch.where(real, rows, 0).flatten()
        projected = zero_padding(linear(zero_padding(frames, real), projection), real).flatten(0, 1)

    table = _positions(longest, qkv)[:longest]
    if prefix is not None:
        table = torch.cat([table[: layout.prefix] + prefix, table[layout.prefix :]])
    sequence = table.index_select(0, buckets.position).index_add(0, rows, projected.to(table.dtype))
    batches = buckets.split(layer_norm(sequence, norm))

    query, key, value = qkv.chunk(3)
    if layout.prefix >= layout.kept:  # learned tokens ask the same of every clip
        kept = table[None, : layout.kept]
        queries = [fold_queries(layer_norm(kept, norm), query, key, heads)[0]] * len(batches)
    else:
        first = buckets.start[:, None] + torch.arange(layout.kept, device=frames.device)
        kept = sequence.index_select(0, first.flatten()).unflatten(0, first.shape)
        ordered = layer_norm(kept.index_select(0, buckets.order), norm)
        queries = list(buckets.batches(fold_queries(ordered, query, key, heads)))
    masks = buckets.split(buckets.real)
    pooled = join([pool(*batch) for batch in zip(queries, batches, masks, strict=True)])
    attended = project_pooled(pooled, value, heads).index_select(0, buckets.rank)
    return attended, kept.to(attended.dtype).expand(frames.shape[0], -1, -1)


def embed(
    inputs: Sequence[Input],
    layout: Layout,
    prefix: Tensor | None,
    norm: tuple[Tensor, Tensor],
    qkv: Tensor,
    out: Tensor,
    heads: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Projects and lays out G inputs, adds positions, and attends from the kept rows.

    Args:
        prefix: the learned tokens, (G, layout.prefix, D).
        norm, qkv, out: the layers' weights, (G, D) twice, (G, 3·H·E, D) and (G, D, H·E).

    Returns:
        What `feed_forward` takes: the attention's result, (G, B, N, K), the kept rows as they
        entered, (G, B, N, D), and the output weight, (G, D, K).
    """
    first = inputs[0].frames
    if not use_triton(backend, first, head_dim=out.shape[2] // heads, norm_width=out.shape[1]):
        prefixes = [None] * len(inputs) if prefix is None else prefix.unbind()
        branches = zip(
            inputs, prefixes, norm[0].unbind(), norm[1].unbind(), qkv.unbind(), strict=True
        )
        results = [
            _embed_reference(given, layout, tokens, (scale, shift), weight, heads)
            for given, tokens, scale, shift, weight in branches
        ]
        return torch.stack([r[0] for r in results]), torch.stack([r[1] for r in results]), out

    projected = linears([Projection(x, w, mask=mask) for x, mask, w in inputs], backend=backend)
    longest = layout.longest(first.shape[1])
    for given in inputs[1:]:
        longest = max(longest, layout.longest(given.frames.shape[1]))
    tensors = [_positions(longest, qkv), prefix, *norm]
    tensors += [t for x, given in zip(projected, inputs, strict=True) for t in (x, given.mask)]
    settings = [layout.kept, layout.max_frames, layout.interval, INSERTIONS.index(layout.insertion)]
    kept, queries, frames, mask = fused("arrange", tensors, [longest, *settings], [EPS])[:4]
    query, key, value = qkv.chunk(3, 1)
    attended, out = pool_with_kernels(
        queries, frames, mask, (query, key, value, out), heads, backend
    )
    return attended, kept, out
