"""Tile helpers that all the kernels share. Indices are 64-bit, so offsets may pass 2**31."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from fastmsa.kernels.launch import View


def _interpreted_span(start: Any, stop: Any, step: Any, num_stages: Any = None) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# A loop with run-time bounds. Some releases of the interpreter cannot pass those to `range`.
span = _interpreted_span if triton.knobs.runtime.interpret else tl.range

# Marks a function that kernels call. The interpreter runs it as it is: as a `triton.jit` function,
# every call would patch the whole language again, which takes most of a kernel's time there.
inline: Any = (lambda function: function) if triton.knobs.runtime.interpret else triton.jit


@inline
def reveal(size: tl.tensor) -> tl.tensor:
    """Undoes `opaque`."""
    return (size - 3) >> 1


@inline
def indices(start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE).to(tl.int64) + start


@inline
def is_real(mask: tl.tensor, row: tl.tensor, tokens: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Which `tokens` lie before `end` and are set in that `row` of a mask of `end` columns."""
    real = tokens < end
    if mask is not None:
        real = tl.load(mask + row * end + tokens, real, other=0) != 0
    return real


@inline
def load_tile(
    x: View, group: tl.tensor, rows: tl.tensor, columns: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """`x[group, rows, columns]`, with zeros where not `valid`."""
    offsets = rows[:, None] * x.strides[1] + columns[None, :] * x.strides[2]
    return tl.load(x.pointer + group * x.strides[0] + offsets, valid, other=0.0)


@inline
def store_tile(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    values: tl.tensor,
    valid_rows: tl.tensor,
) -> None:
    """Stores into a contiguous matrix of `WIDTH` columns."""
    valid = valid_rows[:, None] & (columns < WIDTH)[None, :]
    tl.store(x + rows[:, None] * WIDTH + columns[None, :], values, valid)


@inline
def load_row(x: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """One row of a contiguous matrix, shaped to broadcast over a tile's rows."""
    return tl.load(x + row * WIDTH + columns, columns < WIDTH, other=0.0)[None, :]


@inline
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """`a @ b`, plus `total` unless that is None."""
    return tl.dot(
        a.to(MATH.dtype),
        b.to(MATH.dtype),
        total,
        input_precision=MATH.precision,
        out_dtype=MATH.wide,
    )


@inline
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@inline
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@inline
def gelu_slope(x: tl.tensor) -> tl.tensor:
    return normal_cdf(x) + x * tl.exp(-0.5 * x * x) * 0.3989422804014327


@inline
def standardise(
    x: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """LayerNorm without scale and shift, and its 1 / deviation. `x` is zero past `WIDTH`."""
    centred = tl.where((columns < WIDTH)[None, :], x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    inverse = 1 / tl.sqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + EPS)
    return centred * inverse, inverse


@inline
def standardise_backward(
    grad: tl.tensor, standard: tl.tensor, inverse: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    along = tl.sum(grad * standard, 1)[:, None] * standard
    return (grad - (tl.sum(grad, 1)[:, None] + along) / WIDTH) * inverse
