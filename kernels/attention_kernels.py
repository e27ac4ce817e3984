"""Attention over one or two streams, then projection, residual and exchange.

For short sequences a program takes one sample through all of these steps. It passes tiles between
steps through memory that only it touches, which stays in cache, with a barrier in between. Long
sequences give each program a head and a tile, and leave the other steps to launches of their own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastmsa.kernels.exchange import Exchange, exchange_backward_tile, exchange_tile
from fastmsa.kernels.launch import View
from fastmsa.kernels.projection import Shape, Stage, project_tile
from fastmsa.kernels.softmax import (
    Queries,
    Stream,
    attend,
    head_block,
    key_gradients,
    keys_end,
    load_gate,
    load_heads,
    logsumexp_addresses,
    query_gradient,
    store_heads,
)
from fastmsa.kernels.tiles import indices, inline, is_real, reveal, span


class Steps(NamedTuple):
    """Which of `second`, `stage` and `exchange` are given. Not every Triton can ask them itself."""

    SECOND: Any
    PROJECT: Any
    EXCHANGE: Any


@inline
def _locate(queries: Queries, tiles: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, share of the heads and tile, and its queries' first row and end."""
    SHARES: tl.constexpr = (HEADS.H + HEADS.PER_PROGRAM - 1) // HEADS.PER_PROGRAM
    place, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    sample, share = (place // SHARES).to(tl.int64), place % SHARES
    if queries.offsets is None:
        return sample, share, tile, tl.zeros((), tl.int32), reveal(queries.length)
    else:
        first = tl.load(queries.offsets + sample).to(tl.int32)
        end = tl.minimum(tl.load(queries.offsets + sample + 1).to(tl.int32), reveal(queries.length))
        return sample * 0, share, tile, first, end


@inline
def _store_scores(
    queries: Queries,
    stream: Stream,
    scores: tl.tensor,
    sample: tl.tensor,
    tile: tl.tensor,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """Row 0 of the attention weights, summed over heads, for 16 keys."""
    AT_ONCE: tl.constexpr = 128 // HEADS.BLOCK_E
    length = reveal(queries.length)
    row, keys = indices(0, 1), indices(tile * 16, 16)
    asks, real = (
        is_real(queries.mask, sample, row, length),
        is_real(stream.mask, sample, keys, length),
    )
    total = tl.zeros((16, 1), MATH.wide)
    for first in range(0, HEADS.H, AT_ONCE):
        head = indices(first, AT_ONCE)[:, None, None]
        q = load_heads(queries.q, sample, row, head, asks, HEADS).to(MATH.wide)
        k = load_heads(stream.k, sample, keys, head, real, HEADS).to(MATH.wide)
        addresses = logsumexp_addresses(queries, stream, sample, row, head, HEADS.H)
        logsumexp = tl.load(addresses, head < HEADS.H, other=float("inf"))
        total += tl.sum(tl.exp(tl.sum(q * k, -1, keep_dims=True) * HEADS.SCALE - logsumexp), 0)
    tl.store(scores + sample * length + keys[:, None], total, (keys < length)[:, None])


@triton.jit
def scores_kernel(
    queries: Queries, stream: Stream, scores: tl.tensor, HEADS: tl.constexpr, MATH: tl.constexpr
) -> None:
    tiles = tl.cdiv(reveal(queries.length), 16)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    _store_scores(queries, stream, scores, sample, tl.program_id(0) % tiles, HEADS, MATH)


@triton.jit(do_not_specialize=["tiles"])
def attention_forward_kernel(
    queries: Queries,
    stream: Stream,
    second: Stream,
    residual: View,
    joined: View,
    stage: Stage,
    shape: Shape,
    exchange: Exchange,
    tiles: tl.tensor,
    STEPS: tl.constexpr,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    sample, share, tile, first, end = _locate(queries, tiles, HEADS)
    rows = indices(first + tile * HEADS.BLOCK_Q, HEADS.BLOCK_Q)
    if first + tile * HEADS.BLOCK_Q < end:
        real = is_real(queries.mask, sample, rows, end)
        for step in range(0, HEADS.PER_PROGRAM, HEADS.BLOCK_H):
            head = head_block(share * HEADS.PER_PROGRAM + step, HEADS.BLOCK_H)
            q = load_heads(queries.q, sample, rows, head, real, HEADS)
            y = attend(queries, stream, q, sample, rows, head, first, end, HEADS, MATH)
            if STEPS.SECOND:
                y += attend(queries, second, q, sample, rows, head, first, end, HEADS, MATH)
            if residual is not None:
                y += load_heads(residual, sample, rows, head, real, HEADS)
            store_heads(joined, sample, rows, head, rows < end, y, HEADS)
    if STEPS.PROJECT or STEPS.EXCHANGE:
        tl.debug_barrier()
    if STEPS.PROJECT:
        project_tile(stage, shape, sample, tile, tile, HEADS.BLOCK_Q, MATH)
    if STEPS.EXCHANGE:
        _store_scores(queries, stream, exchange.scores, sample, tile, HEADS, MATH)
        tl.debug_barrier()
        exchange_tile(exchange, sample, tile, 16, MATH)


@inline
def _store_gate_gradient(
    stream: Stream,
    along: tl.tensor,
    sample: tl.tensor,
    share: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    if stream.gate is not None:  # `along` already holds one factor of the sigmoid
        SHARES: tl.constexpr = (HEADS.H + HEADS.PER_PROGRAM - 1) // HEADS.PER_PROGRAM
        d_gate = along * (1 - load_gate(stream, sample, rows, end, MATH))
        addresses = stream.d_gate + (sample * SHARES + share) * end + rows[:, None]
        tl.store(addresses, d_gate, (rows < end)[:, None])


@inline
def _store_key_gradients(
    queries: Queries,
    stream: Stream,
    d_joined: View,
    place: "tuple[tl.tensor, ...]",
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    sample, share, tile, first, end = place
    stop = keys_end(queries, stream, end)
    for start in span(first + tile * HEADS.BLOCK_K, stop, tiles * HEADS.BLOCK_K):
        for step in range(0, HEADS.PER_PROGRAM, HEADS.BLOCK_H):
            head = head_block(share * HEADS.PER_PROGRAM + step, HEADS.BLOCK_H)
            keys = indices(start, HEADS.BLOCK_K)
            key_gradients(queries, stream, d_joined, sample, keys, head, first, end, HEADS, MATH)


@triton.jit(do_not_specialize=["tiles"])
def attention_backward_kernel(
    queries: Queries,
    stream: Stream,
    second: Stream,
    d_joined: View,
    d_q: View,
    stage: Stage,
    shape: Shape,
    exchange: Exchange,
    tiles: tl.tensor,
    STEPS: tl.constexpr,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """Program i owns query tile i and key tile i, so every gradient has one writer."""
    place = _locate(queries, tiles, HEADS)
    sample, share, tile, first, end = place
    if STEPS.EXCHANGE:
        for start in range(0, exchange.D, exchange.BLOCK_D):
            exchange_backward_tile(exchange, sample, indices(start, exchange.BLOCK_D), MATH)
        tl.debug_barrier()
    if STEPS.PROJECT:
        project_tile(stage, shape, sample, tile, tile, HEADS.BLOCK_Q, MATH)
        tl.debug_barrier()

    if first + tile * HEADS.BLOCK_Q < end:
        rows = indices(first + tile * HEADS.BLOCK_Q, HEADS.BLOCK_Q)
        along = tl.zeros((HEADS.BLOCK_Q, 1), MATH.wide)
        second_along = along
        for step in range(0, HEADS.PER_PROGRAM, HEADS.BLOCK_H):
            head = head_block(share * HEADS.PER_PROGRAM + step, HEADS.BLOCK_H)
            total, part = query_gradient(
                queries, stream, d_joined, sample, rows, head, first, end, HEADS, MATH
            )
            along += part
            if STEPS.SECOND:
                more, part = query_gradient(
                    queries, second, d_joined, sample, rows, head, first, end, HEADS, MATH
                )
                total, second_along = total + more, second_along + part
            store_heads(d_q, sample, rows, head, rows < end, total, HEADS)
        _store_gate_gradient(stream, along, sample, share, rows, end, HEADS, MATH)
        if STEPS.SECOND:
            _store_gate_gradient(second, second_along, sample, share, rows, end, HEADS, MATH)
    _store_key_gradients(queries, stream, d_joined, place, tiles, HEADS, MATH)
    if STEPS.SECOND:
        _store_key_gradients(queries, second, d_joined, place, tiles, HEADS, MATH)
