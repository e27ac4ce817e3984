"""`LayerNorm(dropout(x) + residual)`, forward and backward, between an encoder's matrix products.

The result is stored twice: at the residual's precision, and at that of the next product.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastmsa.functional.backend import wide
from fastmsa.kernels.launch import View, arithmetic, block, blocks, constant, launch, view
from fastmsa.kernels.tiles import (
    indices,
    inline,
    load_row,
    load_tile,
    standardise,
    standardise_backward,
    store_tile,
)

ROWS = 4  # to a program


class Sizes(NamedTuple):
    WIDTH: Any
    BLOCK: Any
    ROWS: Any
    EPS: Any
    DROPOUT: Any


@inline
def _dropout(x: tl.tensor, seed: tl.tensor, rows: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Drops the same elements forward and backward. One draw serves four of them."""
    if SIZES.DROPOUT > 0:
        draws = rows[:, None] * SIZES.BLOCK + indices(0, SIZES.BLOCK // 4)[None, :]
        a, b, c, d = tl.rand4x(tl.load(seed), draws)
        kept = tl.interleave(tl.interleave(a, b), tl.interleave(c, d)) >= SIZES.DROPOUT
        x = tl.where(kept, x, 0.0)
        if SIZES.DROPOUT < 1:
            x *= 1 / (1 - SIZES.DROPOUT)
    return x


@inline
def _tile(count: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rows, columns = indices(tl.program_id(0) * SIZES.ROWS, SIZES.ROWS), indices(0, SIZES.BLOCK)
    return rows, columns, (rows < count)[:, None] & (columns < SIZES.WIDTH)[None, :]


@triton.jit(do_not_specialize=["count"])
def add_norm_kernel(
    x: View,
    residual: View,
    scale: tl.tensor,
    shift: tl.tensor,
    seed: tl.tensor,
    total: tl.tensor,
    y: tl.tensor,
    narrow: tl.tensor,
    count: tl.tensor,
    SIZES: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    rows, columns, valid = _tile(count, SIZES)
    values = _dropout(load_tile(x, 0, rows, columns, valid).to(MATH.wide), seed, rows, SIZES)
    values += load_tile(residual, 0, rows, columns, valid)
    store_tile(total, rows, columns, SIZES.WIDTH, values, rows < count)
    values, _ = standardise(values, columns, SIZES.WIDTH, SIZES.EPS)
    values *= load_row(scale, 0, columns, SIZES.WIDTH)
    values += load_row(shift, 0, columns, SIZES.WIDTH)
    store_tile(y, rows, columns, SIZES.WIDTH, values, rows < count)
    store_tile(narrow, rows, columns, SIZES.WIDTH, values, rows < count)


@triton.jit(do_not_specialize=["count"])
def add_norm_backward_kernel(
    d_y: View,
    d_narrow: View,
    total: View,
    scale: tl.tensor,
    seed: tl.tensor,
    d_x: tl.tensor,
    d_residual: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    SIZES: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    rows, columns, valid = _tile(count, SIZES)
    grad = load_tile(d_y, 0, rows, columns, valid).to(MATH.wide)
    grad += load_tile(d_narrow, 0, rows, columns, valid)
    before = load_tile(total, 0, rows, columns, valid)
    unit, inverse = standardise(before, columns, SIZES.WIDTH, SIZES.EPS)
    mine = sums + tl.program_id(0).to(tl.int64) * SIZES.WIDTH + columns
    tl.store(mine, tl.sum(grad * unit, 0), columns < SIZES.WIDTH)
    mine += tl.num_programs(0).to(tl.int64) * SIZES.WIDTH
    tl.store(mine, tl.sum(grad, 0), columns < SIZES.WIDTH)
    grad *= load_row(scale, 0, columns, SIZES.WIDTH)
    grad = standardise_backward(grad, unit, inverse, SIZES.WIDTH)
    store_tile(d_residual, rows, columns, SIZES.WIDTH, grad, rows < count)
    store_tile(d_x, rows, columns, SIZES.WIDTH, _dropout(grad, seed, rows, SIZES), rows < count)


class AddNorm(NamedTuple):
    """One such step over (T, D) rows. `forward` fills `total`, the sum, which `backward` reads."""

    scale: Tensor
    shift: Tensor
    eps: float
    dropout: float
    seed: Tensor | None
    total: Tensor

    def _launch(self, kernel: Any, narrow: Tensor, *arguments: Any) -> None:
        count, width = narrow.shape
        sizes = Sizes(*map(constant, (width, block(width), ROWS, self.eps, self.dropout)))
        arguments += count, sizes, arithmetic(narrow.dtype)
        launch(kernel, blocks(count, ROWS), narrow.device, *arguments)

    def forward(self, x: Tensor, residual: Tensor, y: Tensor, narrow: Tensor) -> None:
        given = view(x[None]), view(residual[None]), self.scale, self.shift, self.seed
        self._launch(add_norm_kernel, narrow, *given, self.total, y, narrow)

    def backward(self, d_y: Tensor, d_narrow: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of x and the residual, and partial sums for `Reductions.norm`."""
        count, width = shape = d_y.shape
        d_x, d_residual = d_narrow.new_empty(shape), d_y.new_empty(shape)
        sums = d_y.new_empty((2, 1, blocks(count, ROWS), width), dtype=wide(d_y.dtype))
        given = [view(tensor[None]) for tensor in (d_y, d_narrow, self.total)]
        found = d_x, d_residual, sums
        self._launch(add_norm_backward_kernel, d_x, *given, self.scale, self.seed, *found)
        return d_x, d_residual, sums
