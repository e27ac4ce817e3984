"""The percentile-threshold exchange, with no sort: a token's rank is a count of comparisons.

Inputs: x, scores, donor, mask, donor_mask. Ints: the ratio in units of 2**-40.
Results: the output, and which tokens were exchanged.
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
    view,
)
from fastmsa.kernels.tiles import indices, inline, is_real, load_tile, reveal, span, store_tile

BLOCK = tl.constexpr(16)  # tokens


class Exchange(NamedTuple):
    x: Any  # backward: the output's gradient
    y: Any  # backward: receives x's gradient, unless None
    donor: Any  # backward: receives its gradient
    scores: Any
    exchanged: Any
    mask: Any
    donor_mask: Any
    quota: Any
    tokens: Any
    donors: Any
    D: Any
    BLOCK_D: Any


@inline
def _candidate_scores(
    exchange: Exchange, sample: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Scores, with infinity for tokens that cannot be exchanged, and which are candidates."""
    length = reveal(exchange.tokens)
    candidate = is_real(exchange.mask, sample, tokens, length) & (tokens > 0)
    scores = tl.load(exchange.scores + sample * length + tokens, candidate, other=0.0)
    if scores.dtype != tl.float64:
        scores = scores.to(tl.float32)
    return tl.where(candidate & (scores == scores), scores, float("inf")), candidate


@inline
def _donor_mean(
    exchange: Exchange, sample: tl.tensor, columns: tl.tensor, MATH: tl.constexpr
) -> tl.tensor:
    total, count = tl.zeros((BLOCK, exchange.BLOCK_D), MATH.wide), tl.zeros((BLOCK,), tl.int32)
    for start in span(0, reveal(exchange.donors), BLOCK):
        tokens = indices(start, BLOCK)
        real = is_real(exchange.donor_mask, sample, tokens, reveal(exchange.donors))
        valid = real[:, None] & (columns < exchange.D)[None, :]
        total += load_tile(exchange.donor, sample, tokens, columns, valid)
        count += real.to(tl.int32)
    return tl.sum(total, 0) / tl.maximum(tl.sum(count), 1)


@inline
def exchange_tile(
    exchange: Exchange, sample: tl.tensor, tile: tl.tensor, STEP: tl.constexpr, MATH: tl.constexpr
) -> None:
    length = reveal(exchange.tokens)
    tokens = indices(tile * BLOCK, BLOCK)
    own, _ = _candidate_scores(exchange, sample, tokens)
    not_higher, candidates = tl.zeros((BLOCK,), tl.int32), tl.zeros((STEP,), tl.int64)
    for start in span(0, length, STEP):
        others, candidate = _candidate_scores(exchange, sample, indices(start, STEP))
        not_higher += tl.sum((others[None, :] <= own[:, None]).to(tl.int32), 1)
        candidates += candidate.to(tl.int64)
    gaps = tl.maximum(tl.sum(candidates) - 1, 0)
    chosen = not_higher <= (gaps * exchange.quota + (2**40 - 1)) >> 40
    tl.store(exchange.exchanged + sample * length + tokens, chosen, tokens < length)

    real = is_real(exchange.mask, sample, tokens, length)[:, None]
    for first in range(0, exchange.D, exchange.BLOCK_D):
        columns = indices(first, exchange.BLOCK_D)
        x = load_tile(exchange.x, sample, tokens, columns, real & (columns < exchange.D)[None, :])
        mean = _donor_mean(exchange, sample, columns, MATH)
        y = x + tl.where(chosen[:, None], mean[None, :], 0.0)
        store_tile(exchange.y, sample * length + tokens, columns, exchange.D, y, tokens < length)


@inline
def exchange_backward_tile(
    exchange: Exchange, sample: tl.tensor, columns: tl.tensor, MATH: tl.constexpr
) -> None:
    length, donors = reveal(exchange.tokens), reveal(exchange.donors)
    total = tl.zeros((BLOCK, exchange.BLOCK_D), MATH.wide)
    for start in span(0, length, BLOCK):
        tokens = indices(start, BLOCK)
        valid = (
            is_real(exchange.mask, sample, tokens, length)[:, None]
            & (columns < exchange.D)[None, :]
        )
        grad = load_tile(exchange.x, sample, tokens, columns, valid)
        total += tl.where(is_real(exchange.exchanged, sample, tokens, length)[:, None], grad, 0.0)
        if exchange.y is not None:
            store_tile(
                exchange.y, sample * length + tokens, columns, exchange.D, grad, tokens < length
            )
    count = tl.zeros((BLOCK,), tl.int32)
    for start in span(0, donors, BLOCK):
        count += is_real(exchange.donor_mask, sample, indices(start, BLOCK), donors).to(tl.int32)
    share = tl.sum(total, 0) / tl.maximum(tl.sum(count), 1)
    for start in span(0, donors, BLOCK):
        givers = indices(start, BLOCK)
        real = is_real(exchange.donor_mask, sample, givers, donors)
        shares = tl.where(real[:, None], share[None, :], 0.0)
        rows = sample * donors + givers
        store_tile(exchange.donor.pointer, rows, columns, exchange.D, shares, givers < donors)


@inline
def _sample_and_columns(exchange: Exchange) -> tuple[tl.tensor, tl.tensor]:
    ACROSS: tl.constexpr = (exchange.D + exchange.BLOCK_D - 1) // exchange.BLOCK_D
    columns = indices(tl.program_id(0) % ACROSS * exchange.BLOCK_D, exchange.BLOCK_D)
    return (tl.program_id(0) // ACROSS).to(tl.int64), columns


@triton.jit
def donor_mean_kernel(exchange: Exchange, means: tl.tensor, MATH: tl.constexpr) -> None:
    sample, columns = _sample_and_columns(exchange)
    mean = _donor_mean(exchange, sample, columns, MATH)
    tl.store(means + sample * exchange.D + columns, mean, columns < exchange.D)


@triton.jit
def exchange_forward_kernel(exchange: Exchange, STEP: tl.constexpr, MATH: tl.constexpr) -> None:
    tiles = tl.cdiv(reveal(exchange.tokens), BLOCK)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    exchange_tile(exchange, sample, tl.program_id(0) % tiles, STEP, MATH)


@triton.jit
def exchange_backward_kernel(exchange: Exchange, MATH: tl.constexpr) -> None:
    sample, columns = _sample_and_columns(exchange)
    exchange_backward_tile(exchange, sample, columns, MATH)


class Operands(NamedTuple):
    """`Exchange`'s first fields, as tensors."""

    x: Tensor
    y: Tensor | None
    donor: Tensor
    scores: Tensor | None
    exchanged: Tensor
    mask: Tensor | None
    donor_mask: Tensor | None
    quota: int = 0

    def pack(self, most_columns: int = 128) -> Exchange:
        _, tokens, width = self.x.shape
        bare = self.scores, self.exchanged, dense(self.mask), dense(self.donor_mask)
        sizes = opaque(tokens), opaque(self.donor.shape[1])
        widths = constant(width), constant(block(width, most=most_columns))
        return Exchange(view(self.x), self.y, view(self.donor), *bare, self.quota, *sizes, *widths)

    def launch_by_columns(self, kernel: Any, *arguments: Any) -> None:
        batch, tokens, width = self.x.shape
        exchange = self.pack(128 if max(tokens, self.donor.shape[1]) <= 64 else 32)
        programs = batch * blocks(width, exchange.BLOCK_D.value)
        launch(kernel, programs, self.x.device, exchange, *arguments, arithmetic(self.x.dtype))


def run_forward(operands: Operands) -> None:
    x, donor = operands.x, operands.donor
    batch, tokens, width = x.shape
    if tokens > BLOCK.value and donor.shape[1] > 64:  # every tile would repeat a long sum
        means = donor.new_empty((batch, 1, width), dtype=wide(donor.dtype))
        operands.launch_by_columns(donor_mean_kernel, means)
        operands = operands._replace(donor=means, donor_mask=None)
    arguments = operands.pack(), 16 if tokens <= 16 else 128, arithmetic(x.dtype)
    launch(exchange_forward_kernel, batch * blocks(tokens, BLOCK.value), x.device, *arguments)


def backward_operands(
    grad: Tensor, donor: Tensor, exchanged: Tensor, mask: Tensor | None, donor_mask: Tensor | None
) -> tuple[Operands, Tensor, Tensor]:
    """What the backward kernel takes, and the gradients of x and the donor once it has run."""
    d_x = None if mask is None else grad.new_empty(grad.shape)
    d_donor = donor.new_empty(donor.shape)
    operands = Operands(grad, d_x, d_donor, None, exchanged, mask, donor_mask)
    return operands, grad if d_x is None else d_x, d_donor


def outputs(inputs: Sequence[Any]) -> int:
    return 1


def allocate(inputs: Sequence[Any], ints: Sequence[int]) -> list[Tensor]:
    x = inputs[0]
    return [x.new_empty(x.shape), x.new_empty(x.shape[:2], dtype=torch.bool)]


def forward(inputs: Sequence[Any], results: Sequence[Any], ints: Any, floats: Any) -> None:
    x, scores, donor, mask, donor_mask = inputs
    run_forward(
        Operands(x, results[0], donor, dense(scores), results[1], mask, donor_mask, ints[0])
    )


def backward(
    grads: Any, inputs: Sequence[Any], results: Any, needs: Any, ints: Any, floats: Any
) -> list[Any]:
    _, _, donor, mask, donor_mask = inputs
    operands, d_x, d_donor = backward_operands(grads[0], donor, results[1], mask, donor_mask)
    operands.launch_by_columns(exchange_backward_kernel)
    return [d_x, None, d_donor, None, None]
