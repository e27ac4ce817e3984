"""Softmax attention on tiles, forward and backward, with memory linear in the length.

`head` has shape (1, 1), or is a (heads, 1, 1) block. With a block, every tile gains a leading
axis and each warp takes a head; the code is the same, since it counts axes from the end.
"""

from typing import Any, NamedTuple

import triton.language as tl

from fastmsa.kernels.launch import View
from fastmsa.kernels.tiles import dot, indices, inline, is_real, reveal, sigmoid, span


class Heads(NamedTuple):
    """The constants of an attention launch."""

    H: Any
    E: Any
    SCALE: Any
    BLOCK_H: Any
    BLOCK_E: Any
    BLOCK_Q: Any
    BLOCK_K: Any
    PER_PROGRAM: Any  # heads that one program takes, BLOCK_H at a time
    DROPOUT: Any


class Queries(NamedTuple):
    q: Any  # (B, N, H, E)
    mask: Any  # (B, N): other queries are read as zeros
    offsets: Any  # of packed sequences, which all lie in sample 0
    seed: Any
    length: Any


class Stream(NamedTuple):
    k: Any  # (B, M, H, E)
    v: Any  # None if the keys are the values
    mask: Any
    gate: Any
    out: Any  # (B, N, H, E), before the gate
    logsumexp: Any  # (B, H, N)
    length: Any
    d_k: Any = None
    d_v: Any = None
    d_gate: Any = None  # (B, programs across heads, N)


@inline
def head_block(first: tl.tensor, BLOCK_H: tl.constexpr) -> tl.tensor:
    if BLOCK_H == 1:
        return indices(first, 1)[:, None]
    else:
        return indices(first, BLOCK_H)[:, None, None]


@inline
def _addresses(
    x: View,
    sample: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    columns = indices(0, HEADS.BLOCK_E)[None, :]
    offsets = tokens[:, None] * x.strides[1] + columns * x.strides[3]
    pointers = x.pointer + sample * x.strides[0] + head * x.strides[2] + offsets
    return pointers, real[:, None] & (columns < HEADS.E) & (head < HEADS.H)


@inline
def load_heads(
    x: View,
    sample: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    pointers, valid = _addresses(x, sample, tokens, head, real, HEADS)
    return tl.load(pointers, valid, other=0.0)


@inline
def store_heads(
    x: View,
    sample: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    pointers, valid = _addresses(x, sample, tokens, head, real, HEADS)
    tl.store(pointers, values, valid)


@inline
def logsumexp_addresses(
    queries: Queries,
    stream: Stream,
    sample: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:
    return stream.logsumexp + (sample * H + head) * reveal(queries.length) + rows[:, None]


@inline
def load_gate(
    stream: Stream, sample: tl.tensor, rows: tl.tensor, end: tl.tensor, MATH: tl.constexpr
) -> tl.tensor:
    logits = tl.load(stream.gate + sample * end + rows, rows < end, other=0.0)
    return sigmoid(logits.to(MATH.wide))[:, None]


@inline
def keys_end(queries: Queries, stream: Stream, end: tl.tensor) -> tl.tensor:
    """The end of a sample's keys, given the end of its queries."""
    if queries.offsets is None:
        end = reveal(stream.length)
    return end


@inline
def _real_end(stream: Stream, sample: tl.tensor, end: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """One past the last real key: a loop that stops there skips the padding."""
    if stream.mask is not None and HEADS.BLOCK_Q > 16:
        last = tl.zeros((512,), tl.int64)
        for start in span(0, end, 512):
            keys = indices(start, 512)
            last = tl.where(is_real(stream.mask, sample, keys, end), keys + 1, last)
        end = tl.max(last).to(tl.int32)
    return end


@inline
def load_keys(
    stream: Stream,
    sample: tl.tensor,
    keys: tl.tensor,
    head: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    real = is_real(stream.mask, sample, keys, end)
    k = load_heads(stream.k, sample, keys, head, real, HEADS)
    if stream.v is None:
        return k, k, real
    else:
        return k, load_heads(stream.v, sample, keys, head, real, HEADS), real


@inline
def _logits(
    q: tl.tensor, k: tl.tensor, real: tl.tensor, HEADS: tl.constexpr, MATH: tl.constexpr
) -> tl.tensor:
    return tl.where(real[None, :], dot(q, tl.trans(k), None, MATH) * HEADS.SCALE, float("-inf"))


@inline
def _dropout_factors(
    queries: Queries, rows: tl.tensor, keys: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """0 or 1 / (1 - p) for each weight of packed sequences, the same forward and backward."""
    length = reveal(queries.length)
    draws = tl.rand(tl.load(queries.seed), (head * length + rows[:, None]) * length + keys[None, :])
    if HEADS.DROPOUT < 1:
        return (draws >= HEADS.DROPOUT).to(tl.float32) * (1 / (1 - HEADS.DROPOUT))
    else:
        return draws * 0


@inline
def attend(
    queries: Queries,
    stream: Stream,
    q: tl.tensor,
    sample: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> tl.tensor:
    """One stream's gated result for a tile of queries. It stores what backward needs."""
    total = tl.zeros(q.shape, MATH.wide)
    weight = tl.sum(total, -1, keep_dims=True)
    peak = weight - 1e30  # finite, so that a tile of padding gives no NaN
    stop = keys_end(queries, stream, end)
    for start in span(first, _real_end(stream, sample, stop, HEADS), HEADS.BLOCK_K):
        keys = indices(start, HEADS.BLOCK_K)
        k, v, real = load_keys(stream, sample, keys, head, stop, HEADS)
        logits = _logits(q, k, real, HEADS, MATH)
        new_peak = tl.maximum(peak, tl.max(logits, -1, keep_dims=True))
        p, decay = tl.exp(logits - new_peak), tl.exp(peak - new_peak)
        weight, peak = weight * decay + tl.sum(p, -1, keep_dims=True), new_peak
        if queries.seed is not None:
            p *= _dropout_factors(queries, rows, keys, head, HEADS)
        total = dot(p, v, total * decay, MATH)

    empty = weight == 0
    weight = tl.where(empty, 1.0, weight)
    logsumexp = tl.where(empty, 0.0, peak + tl.log(weight))
    addresses = logsumexp_addresses(queries, stream, sample, rows, head, HEADS.H)
    tl.store(addresses, logsumexp, (rows < end)[:, None] & (head < HEADS.H))
    total /= weight
    if stream.out is not None:
        store_heads(stream.out, sample, rows, head, rows < end, total, HEADS)
    if stream.gate is not None:
        total *= load_gate(stream, sample, rows, end, MATH)
    return total


@inline
def _load_query_side(
    queries: Queries,
    stream: Stream,
    d_joined: View,
    sample: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Queries, the stream's output gradient, its product with the output, and the logsumexp."""
    q = load_heads(queries.q, sample, rows, head, is_real(queries.mask, sample, rows, end), HEADS)
    d_out = load_heads(d_joined, sample, rows, head, rows < end, HEADS)
    if stream.gate is not None:
        d_out = (d_out * load_gate(stream, sample, rows, end, MATH)).to(MATH.dtype)
    out = load_heads(stream.out, sample, rows, head, rows < end, HEADS)
    along = tl.sum(d_out.to(MATH.wide) * out.to(MATH.wide), -1, keep_dims=True)
    addresses = logsumexp_addresses(queries, stream, sample, rows, head, HEADS.H)
    return q, d_out, along, tl.load(addresses, (rows < end)[:, None] & (head < HEADS.H), other=0.0)


@inline
def _softmax_backward(
    queries: Queries,
    query_side: "tuple[tl.tensor, ...]",
    key_side: "tuple[tl.tensor, ...]",
    rows: tl.tensor,
    keys: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that forward applied, and the gradient of `q @ k.T`."""
    q, d_out, along, logsumexp = query_side
    k, v, real = key_side
    p = tl.exp(_logits(q, k, real, HEADS, MATH) - logsumexp)
    d_p, applied = dot(d_out, tl.trans(v), None, MATH), p
    if queries.seed is not None:
        factors = _dropout_factors(queries, rows, keys, head, HEADS)
        d_p, applied = d_p * factors, p * factors
    return applied, p * (d_p - along) * HEADS.SCALE


@inline
def query_gradient(
    queries: Queries,
    stream: Stream,
    d_joined: View,
    sample: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A stream's part of the queries' gradient, and gradient · output over heads, (BLOCK_Q, 1)."""
    query_side = _load_query_side(queries, stream, d_joined, sample, rows, head, end, HEADS, MATH)
    d_q = tl.zeros(query_side[0].shape, MATH.wide)
    stop = keys_end(queries, stream, end)
    for start in span(first, _real_end(stream, sample, stop, HEADS), HEADS.BLOCK_K):
        keys = indices(start, HEADS.BLOCK_K)
        key_side = load_keys(stream, sample, keys, head, stop, HEADS)
        _, d_logits = _softmax_backward(
            queries, query_side, key_side, rows, keys, head, HEADS, MATH
        )
        d_q = dot(d_logits, key_side[0], d_q, MATH)
    if HEADS.BLOCK_H > 1:
        return d_q, tl.sum(query_side[2], 0)
    else:
        return d_q, query_side[2]


@inline
def key_gradients(
    queries: Queries,
    stream: Stream,
    d_joined: View,
    sample: tl.tensor,
    keys: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    """Stores the gradients of a tile of keys and values."""
    stop = keys_end(queries, stream, end)
    key_side = load_keys(stream, sample, keys, head, stop, HEADS)
    d_k, d_v = tl.zeros(key_side[0].shape, MATH.wide), tl.zeros(key_side[0].shape, MATH.wide)
    any_real = tl.max(key_side[2].to(tl.int32))
    for start in span(first, end * any_real, HEADS.BLOCK_Q):
        rows = indices(start, HEADS.BLOCK_Q)
        query_side = _load_query_side(
            queries, stream, d_joined, sample, rows, head, end, HEADS, MATH
        )
        p, d_logits = _softmax_backward(
            queries, query_side, key_side, rows, keys, head, HEADS, MATH
        )
        d_k = dot(tl.trans(d_logits.to(MATH.dtype)), query_side[0], d_k, MATH)
        if stream.v is None:
            d_k = dot(tl.trans(p.to(MATH.dtype)), query_side[1], d_k, MATH)
        else:
            d_v = dot(tl.trans(p.to(MATH.dtype)), query_side[1], d_v, MATH)
    store_heads(stream.d_k, sample, keys, head, keys < stop, d_k, HEADS)
    if stream.v is not None:
        store_heads(stream.d_v, sample, keys, head, keys < stop, d_v, HEADS)
