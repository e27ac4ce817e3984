"""Lays each clip's real frames out among learned and zero tokens, adds positions, and normalises.

Inputs: positions, learned tokens, LayerNorm's scale and shift, then the projected frames and the
mask of each branch. Ints: the longest sequence, and `Layout`'s kept, max_frames, interval and
insertion. Floats: epsilon. Results: the kept rows, the kept rows normalised, all rows normalised,
and their mask. A program takes one clip of one branch, and does nothing for its padding but zeros.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmsa.functional.backend import wide
from fastmsa.kernels.launch import (
    View,
    arithmetic,
    block,
    constant,
    dense,
    launch,
    opaque,
    view,
)
from fastmsa.kernels.reduction import Reductions
from fastmsa.kernels.tiles import (
    indices,
    inline,
    is_real,
    load_row,
    load_tile,
    reveal,
    span,
    standardise,
    standardise_backward,
    store_tile,
)

INTERVAL, FRONT, END, NONE = map(tl.constexpr, range(4))


class Layout(NamedTuple):
    KEPT: Any
    MAX_FRAMES: Any
    INTERVAL: Any
    INSERTION: Any
    PREFIX: Any
    D: Any
    BLOCK: Any
    BLOCK_D: Any
    EPS: Any


class Branch(NamedTuple):
    frames: Any
    mask: Any
    length: Any
    d_frames: Any


class Shared(NamedTuple):
    positions: Any
    prefix: Any
    scale: Any
    shift: Any
    order: Any  # scratch, (G·B, longest): where each real frame lies
    batch: Any
    longest: Any


@inline
def _list_frames(
    branch: Branch, shared: Shared, sample: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Fills `order`. Returns the number of frames used, and the sequence's length."""
    order = shared.order + tl.program_id(0).to(tl.int64) * reveal(shared.longest)
    count = tl.zeros((), tl.int32)
    for start in span(0, reveal(branch.length), 512):
        frames = indices(start, 512)
        real = is_real(branch.mask, sample, frames, reveal(branch.length))
        rank = count + tl.cumsum(real.to(tl.int32), 0) - 1
        tl.store(order + rank, frames, real & (rank < LAYOUT.MAX_FRAMES))
        count += tl.sum(real.to(tl.int32))
    tl.debug_barrier()
    count = tl.minimum(count, LAYOUT.MAX_FRAMES)
    length = LAYOUT.PREFIX + count
    if LAYOUT.INSERTION != NONE:
        length += count // LAYOUT.INTERVAL
    return count, tl.maximum(length, LAYOUT.KEPT)


@inline
def _gather(
    branch: Branch,
    shared: Shared,
    group: tl.tensor,
    sample: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    LAYOUT: tl.constexpr,
    MATH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence at `slots`, which of them hold frames, and which frames."""
    rank = slots.to(tl.int32) - LAYOUT.PREFIX
    if LAYOUT.INSERTION == FRONT:
        rank -= count // LAYOUT.INTERVAL
    holds = rank >= 0
    if LAYOUT.INSERTION == INTERVAL:
        holds &= rank % (LAYOUT.INTERVAL + 1) != LAYOUT.INTERVAL
        rank -= rank // (LAYOUT.INTERVAL + 1)
    holds &= rank < count
    order = shared.order + tl.program_id(0).to(tl.int64) * reveal(shared.longest)
    frames = tl.load(order + rank, holds, other=0).to(tl.int64)
    columns = indices(0, LAYOUT.BLOCK_D)
    within = (columns < LAYOUT.D)[None, :]
    x = load_tile(branch.frames, sample, frames, columns, holds[:, None] & within).to(MATH.wide)
    x += load_tile(
        shared.positions, 0, slots, columns, (slots < reveal(shared.longest))[:, None] & within
    )
    if shared.prefix is not None:
        x += load_tile(
            shared.prefix, group, slots, columns, (slots < LAYOUT.PREFIX)[:, None] & within
        )
    return x, holds, frames


@inline
def _arrange(
    branch: Branch,
    shared: Shared,
    results: "tuple[tl.tensor, ...]",
    LAYOUT: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    kept, queries, normed, mask = results
    clip, longest = tl.program_id(0).to(tl.int64), reveal(shared.longest)
    group, sample = clip // reveal(shared.batch), clip % reveal(shared.batch)
    columns = indices(0, LAYOUT.BLOCK_D)
    count, length = _list_frames(branch, shared, sample, LAYOUT)
    for start in span(0, longest, LAYOUT.BLOCK):
        slots = indices(start, LAYOUT.BLOCK)
        y = tl.zeros((LAYOUT.BLOCK, LAYOUT.BLOCK_D), MATH.wide)
        if start < length:
            x, _holds, _frames = _gather(branch, shared, group, sample, slots, count, LAYOUT, MATH)
            standard, _inverse = standardise(x, columns, LAYOUT.D, LAYOUT.EPS)
            y = standard * load_row(shared.scale, group, columns, LAYOUT.D)
            y += load_row(shared.shift, group, columns, LAYOUT.D)
            store_tile(kept, clip * LAYOUT.KEPT + slots, columns, LAYOUT.D, x, slots < LAYOUT.KEPT)
            store_tile(
                queries, clip * LAYOUT.KEPT + slots, columns, LAYOUT.D, y, slots < LAYOUT.KEPT
            )
        store_tile(normed, clip * longest + slots, columns, LAYOUT.D, y, slots < longest)
        tl.store(mask + clip * longest + slots, slots < length, slots < longest)


@inline
def _arrange_backward(
    branch: Branch,
    shared: Shared,
    grads: "tuple[View, ...]",
    norm_sums: tl.tensor,
    d_prefix: tl.tensor,
    LAYOUT: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    clip, frame_count = tl.program_id(0).to(tl.int64), reveal(branch.length)
    group, sample = clip // reveal(shared.batch), clip % reveal(shared.batch)
    columns = indices(0, LAYOUT.BLOCK_D)
    within = (columns < LAYOUT.D)[None, :]
    d_scale = tl.zeros((LAYOUT.BLOCK, LAYOUT.BLOCK_D), MATH.wide)
    d_shift = d_scale
    for start in span(0, frame_count, LAYOUT.BLOCK):  # unused frames stay zero
        every = indices(start, LAYOUT.BLOCK)
        store_tile(
            branch.d_frames,
            sample * frame_count + every,
            columns,
            LAYOUT.D,
            d_scale,
            every < frame_count,
        )
    count, length = _list_frames(branch, shared, sample, LAYOUT)
    for start in span(0, length, LAYOUT.BLOCK):
        slots = indices(start, LAYOUT.BLOCK)
        x, holds, frames = _gather(branch, shared, group, sample, slots, count, LAYOUT, MATH)
        standard, inverse = standardise(x, columns, LAYOUT.D, LAYOUT.EPS)
        is_kept = (slots < LAYOUT.KEPT)[:, None] & within
        grad = load_tile(grads[2], clip, slots, columns, (slots < length)[:, None] & within).to(
            MATH.wide
        )
        grad += load_tile(grads[1], clip, slots, columns, is_kept)
        d_scale, d_shift = d_scale + grad * standard, d_shift + grad
        grad *= load_row(shared.scale, group, columns, LAYOUT.D)
        grad = standardise_backward(grad, standard, inverse, LAYOUT.D)
        grad += load_tile(grads[0], clip, slots, columns, is_kept)
        store_tile(branch.d_frames, sample * frame_count + frames, columns, LAYOUT.D, grad, holds)
        if d_prefix is not None:
            store_tile(
                d_prefix,
                clip * LAYOUT.PREFIX + slots,
                columns,
                LAYOUT.D,
                grad,
                slots < LAYOUT.PREFIX,
            )
    tl.store(norm_sums + clip * LAYOUT.D + columns, tl.sum(d_scale, 0), columns < LAYOUT.D)
    second = norm_sums + (tl.num_programs(0) + clip) * LAYOUT.D
    tl.store(second + columns, tl.sum(d_shift, 0), columns < LAYOUT.D)


@triton.jit
def arrange_forward_kernel(
    branches: "tuple[Branch, ...]",
    shared: Shared,
    results: "tuple[tl.tensor, ...]",
    COUNT: tl.constexpr,
    LAYOUT: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    for i in tl.static_range(COUNT):
        if tl.program_id(0) // reveal(shared.batch) == i:
            _arrange(branches[i], shared, results, LAYOUT, MATH)


@triton.jit
def arrange_backward_kernel(
    branches: "tuple[Branch, ...]",
    shared: Shared,
    grads: "tuple[View, ...]",
    norm_sums: tl.tensor,
    d_prefix: tl.tensor,
    COUNT: tl.constexpr,
    LAYOUT: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    for i in tl.static_range(COUNT):
        if tl.program_id(0) // reveal(shared.batch) == i:
            _arrange_backward(branches[i], shared, grads, norm_sums, d_prefix, LAYOUT, MATH)


def _run(
    kernel: Any, inputs: Sequence[Any], ints: Any, eps: float, d_frames: Sequence[Any], *rest: Any
) -> None:
    positions, prefix, scale, shift, first = inputs[:5]
    (batch, _, width), (longest, *settings) = first.shape, ints
    branches = tuple(
        Branch(view(frames), dense(mask), opaque(frames.shape[1]), d)
        for (frames, mask), d in zip(batched(inputs[4:], 2), d_frames, strict=True)
    )
    clips = len(branches) * batch
    order = first.new_empty((clips, longest), dtype=torch.int32)
    parameters = view(positions[None]), view(prefix), dense(scale), dense(shift)
    shared = Shared(*parameters, order, opaque(batch), opaque(longest))
    rows = max(2048 // block(width), 2)
    sizes = *settings, 0 if prefix is None else prefix.shape[1], width, rows, block(width), eps
    constants = len(branches), Layout(*map(constant, sizes)), arithmetic(first.dtype)
    launch(kernel, clips, first.device, branches, shared, *rest, *constants)


def outputs(inputs: Sequence[Any]) -> int:
    return 3


def allocate(inputs: Sequence[Any], ints: Sequence[int]) -> list[Tensor]:
    first, (longest, kept) = inputs[4], ints[:2]
    clips, width = (inputs[2].shape[0], first.shape[0]), first.shape[2]
    results = [first.new_empty((*clips, rows, width)) for rows in (kept, kept, longest)]
    return [*results, first.new_empty((*clips, longest), dtype=torch.bool)]


def forward(inputs: Sequence[Any], results: Sequence[Any], ints: Any, floats: Any) -> None:
    _run(
        arrange_forward_kernel, inputs, ints, floats[0], [None] * len(inputs[4::2]), tuple(results)
    )


def backward(
    grads: Any, inputs: Sequence[Any], results: Any, needs: Any, ints: Any, floats: Any
) -> list[Any]:
    _, prefix, scale, _, first = inputs[:5]
    groups, batch, _, width = results[0].shape
    d_frames = [frames.new_empty(frames.shape) for frames in inputs[4::2]]
    reductions, parts, d_prefix = Reductions(first.dtype), None, None
    sums = first.new_empty((2, groups, batch, width), dtype=wide(first.dtype))
    if prefix is not None:
        parts = sums.new_empty((groups, batch, prefix.shape[1] * width))
        d_prefix = reductions.column_sums(prefix, parts)
    d_norm = reductions.norm(scale, sums)
    views = tuple(view(grad.flatten(0, 1)) for grad in grads)
    _run(arrange_backward_kernel, inputs, ints, floats[0], d_frames, views, sums, parts)
    reductions.run()
    return [None, d_prefix, *d_norm, *[t for d in d_frames for t in (d, None)]]
