"""A linear map with what goes before and after it, forward or backward, on a tile of rows.

One launch runs several such stages: side by side, or chained, when a program takes its rows
through all of them. The attention kernels call the same tile code for their output projection.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmsa.functional.backend import wide
from fastmsa.kernels.launch import (
    arithmetic,
    block,
    blocks,
    constant,
    dense,
    launch,
    opaque,
    shared_memory,
    view,
    widened,
)
from fastmsa.kernels.tiles import (
    dot,
    gelu_slope,
    indices,
    inline,
    is_real,
    load_row,
    load_tile,
    normal_cdf,
    reveal,
    span,
    standardise,
    standardise_backward,
    store_tile,
)

MANY_ROWS = 8192
MOST_STAGES = 4


class Stage(NamedTuple):
    """`y = x @ weight.mT`, (G, R, N) = (G, R, K) @ (G, K, N), with the optional steps in order."""

    x: Any
    weight: Any  # with fewer than G groups, each serves a run of them
    y: Any
    mask: Any = None  # (R,): other rows of x are read as zeros
    scale: Any = None  # LayerNorm's weight: applied to x with `shift`, or undone with `norm_input`
    shift: Any = None
    normed: Any = None  # receives LayerNorm's output
    bias: Any = None
    norm_input: Any = None  # backward: the product is the gradient of this tensor's LayerNorm
    norm_sums: Any = (
        None  # backward: receives (2, G, tiles, N), for the scale's and shift's gradients
    )
    gelu_input: Any = None  # backward: the product is the gradient of this tensor's GELU
    residual: Any = None
    activated: Any = None  # receives gelu(y)


class Shape(NamedTuple):
    groups: Any
    rows: Any
    groups_per_weight: Any
    first_program: Any
    loop_end: Any  # K; known only at run time if there are several steps, or they unroll and spill
    K: Any
    N: Any
    BLOCK_K: Any
    BLOCK_N: Any
    SPLITS: Any  # programs that share a tile's columns
    EPS: Any


@inline
def project_tile(
    stage: Stage,
    shape: Shape,
    group: tl.tensor,
    tile: tl.tensor,
    split: tl.tensor,
    BLOCK_M: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    count = reveal(shape.rows)
    rows = indices(tile * BLOCK_M, BLOCK_M)
    flat, inside = group * count + rows, rows < count
    real = is_real(stage.mask, 0, rows, count)[:, None]
    branch = group // reveal(shape.groups_per_weight)
    if stage.shift is not None:  # BLOCK_K covers the whole row
        whole = indices(0, shape.BLOCK_K)
        x = load_tile(stage.x, group, rows, whole, real & (whole < shape.K)[None, :])
        standard, _ = standardise(x.to(MATH.wide), whole, shape.K, shape.EPS)
        normed = standard * load_row(stage.scale, branch, whole, shape.K)
        normed = (normed + load_row(stage.shift, branch, whole, shape.K)).to(MATH.dtype)
        if split == 0:
            store_tile(stage.normed, flat, whole, shape.K, normed, inside)

    for start in range(0, shape.N, shape.BLOCK_N * shape.SPLITS):
        columns = indices(start + split * shape.BLOCK_N, shape.BLOCK_N)
        wanted = (columns < shape.N)[None, :]
        y = tl.zeros((BLOCK_M, shape.BLOCK_N), MATH.wide)
        for inner_start in span(0, shape.loop_end, shape.BLOCK_K):
            inner = indices(inner_start, shape.BLOCK_K)
            within = inner < shape.K
            w = load_tile(stage.weight, branch, inner, columns, within[:, None] & wanted)
            if stage.shift is not None:
                y = dot(normed, w, y, MATH)
            else:
                y = dot(load_tile(stage.x, group, rows, inner, real & within[None, :]), w, y, MATH)

        valid = inside[:, None] & wanted
        if stage.bias is not None:
            y += load_row(stage.bias, branch, columns, shape.N)
        if stage.norm_input is not None:  # BLOCK_N covers the whole row
            before = load_tile(stage.norm_input, group, rows, columns, valid).to(MATH.wide)
            unit, inverse = standardise(before, columns, shape.N, shape.EPS)
            tiles = tl.cdiv(count, BLOCK_M).to(tl.int64)
            sums = stage.norm_sums + (group * tiles + tile) * shape.N + columns
            tl.store(sums, tl.sum(y * unit, 0), columns < shape.N)
            tl.store(sums + reveal(shape.groups) * tiles * shape.N, tl.sum(y, 0), columns < shape.N)
            y *= load_row(stage.scale, branch, columns, shape.N)
            y = standardise_backward(y, unit, inverse, shape.N)
        if stage.gelu_input is not None:
            y *= gelu_slope(load_tile(stage.gelu_input, group, rows, columns, valid).to(MATH.wide))
        if stage.residual is not None:
            y += load_tile(stage.residual, group, rows, columns, valid)
        store_tile(stage.y, flat, columns, shape.N, y, inside)
        if stage.activated is not None:
            store_tile(stage.activated, flat, columns, shape.N, y * normal_cdf(y), inside)


@inline
def _project_if_mine(stage: Stage, shape: Shape, BLOCK_M: tl.constexpr, MATH: tl.constexpr) -> None:
    program = tl.program_id(0) - reveal(shape.first_program)
    tiles = tl.cdiv(reveal(shape.rows), BLOCK_M)
    if (program >= 0) & (program < reveal(shape.groups) * tiles * shape.SPLITS):
        place = program // shape.SPLITS
        group = (place // tiles).to(tl.int64)
        project_tile(stage, shape, group, place % tiles, program % shape.SPLITS, BLOCK_M, MATH)


@triton.jit
def projection_kernel(
    stages: "tuple[Stage, ...]",
    shapes: "tuple[Shape, ...]",
    COUNT: tl.constexpr,
    CHAINED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    for i in tl.static_range(COUNT):
        if CHAINED and i > 0:
            tl.debug_barrier()  # this program reads what it has just stored
        _project_if_mine(stages[i], shapes[i], BLOCK_M, MATH)


def pack(
    stage: Stage, dtype: torch.dtype, eps: float = 0.0, first_program: int = 0, split: bool = False
) -> tuple[Stage, Shape]:
    """A stage of tensors as a kernel takes it. With `split`, programs share a tile's columns."""
    groups, rows, n = stage.y.shape
    k = stage.weight.shape[2]
    # A weight tile's area. float32 has no tensor cores, and keeps more in registers.
    area = widened(widened(8192 if dtype.itemsize == 2 else 4096))
    if stage.shift is not None or (k <= 128 and stage.norm_input is None):
        block_k = block(k)
        block_n = block(n, most=min(area // block_k, widened(128)))
    else:
        block_n = (
            block(n)
            if stage.norm_input is not None
            else block(n, most=widened(64 if split else 128))
        )
        # Rows of an odd width load one element at a time, with a register for each address.
        block_k = block(k, most=min(area // block_n, widened(64 if k % 16 else 128)))
    splits = blocks(n, block_n) if split else 1
    sizes = groups, rows, max(groups // stage.weight.shape[0], 1), first_program
    loop_end = k if k > block_k else constant(k)
    constants = map(constant, (k, n, block_k, block_n, splits, eps))
    shape = Shape._make([*map(opaque, sizes), loop_end, *constants])
    # Transposed here: after `tl.trans`, a backward pass's weights load one element at a time.
    stage = stage._replace(weight=stage.weight.mT)
    strided = ("x", "weight", "norm_input", "gelu_input", "residual")
    parts = [
        view(t) if name in strided else dense(t)
        for name, t in zip(Stage._fields, stage, strict=True)
    ]
    return Stage(*parts), shape


def row_block(rows: int, norm_width: int, dtype: torch.dtype) -> int:
    """Few rows take small tiles, to fill the GPU; many take large ones, to reuse weights."""
    return 64 if rows >= MANY_ROWS and norm_width <= 128 and dtype.itemsize == 2 else 16


def norm_sums(x: Tensor, groups: int, block_m: int) -> Tensor:
    """The buffer for a stage's `norm_sums`, where `x` is its `norm_input`."""
    shape = 2, groups, blocks(x.shape[1], block_m), x.shape[2]
    return x.new_empty(shape, dtype=wide(x.dtype))


def _pipeline_depth(stages: Sequence[Stage], shapes: Any, block_m: int) -> int:
    """How many steps' tiles are loaded ahead: as many as fit in shared memory beside scratch."""
    step = max(
        shape.BLOCK_K.value * (shape.BLOCK_N.value * s.weight.itemsize + block_m * s.x.itemsize)
        for s, shape in zip(stages, shapes, strict=True)
    )
    return min(max((shared_memory(stages[0].y.device) - 24 * 1024) // step, 2), MOST_STAGES)


def project(
    stages: Sequence[Stage],
    dtype: torch.dtype,
    block_m: int,
    eps: float = 0.0,
    chained: bool = False,
) -> None:
    """Runs independent stages, or a chain over the same rows, in one launch."""
    packed, programs = [], 0
    for stage in stages:
        first = 0 if chained else programs
        packed.append(pack(stage, dtype, eps, first, split=not chained))
        groups, rows, _ = stage.y.shape
        programs = first + groups * blocks(rows, block_m) * packed[-1][1].SPLITS.value
    if stages:
        options = len(stages), chained, block_m, arithmetic(dtype)
        arguments = *zip(*packed, strict=True), *options
        launch(
            projection_kernel,
            programs,
            stages[0].y.device,
            *arguments,
            num_warps=8,
            num_stages=_pipeline_depth(stages, arguments[1], block_m),
        )


def grouped(tensor: Tensor | None, weight: Tensor) -> Any:
    """(G, ..., K), or (..., K) for a `weight` with no branches -> (G, R, K)."""
    if tensor is None:
        return None
    return tensor.flatten(1, -2) if weight.ndim == 3 else tensor.flatten(0, -2)[None]


def branches(weight: Tensor) -> Tensor:
    """A weight as (G, N, K)."""
    return weight if weight.ndim == 3 else weight[None]
