"""Masked attention over one or two key streams, and attention within packed sequences.

Here heads come after tokens, (B, N, H, E), which is how a projection leaves them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastmsa.errors import InputError
from fastmsa.functional.backend import compute_dtype, use_triton, wide, without_autocast
from fastmsa.functional.checks import Arguments, check_counts, check_fraction
from fastmsa.functional.fused import fused
from fastmsa.functional.linear import Weights, linear
from fastmsa.functional.padding import Buckets, attention_bias, join, reads_lengths, zero_padding


class Stream(NamedTuple):
    """Keys and values, (B, M, H, E), with a softmax of their own, and its gate logits, (B, N)."""

    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    gate: Tensor | None = None


def zero_padded_heads(x: Tensor, mask: Tensor | None) -> Tensor:
    return zero_padding(x, None if mask is None else mask.unsqueeze(-1))


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """The softmax itself, (B, H, N, M), in at least float32."""
    dtype = wide(q.dtype)
    with without_autocast(q):
        keys = zero_padded_heads(k, mask).to(dtype)
        logits = q.to(dtype).transpose(1, 2) @ keys.permute(0, 2, 3, 1) * q.shape[-1] ** -0.5
        if mask is None:
            return logits.softmax(-1)
        mask = mask.bool()[:, None, None]
        return (logits + attention_bias(mask, dtype)).softmax(-1) * mask


def _softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0
) -> Tensor:
    bias = None if mask is None else attention_bias(mask, q.dtype)[:, None, None]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, bias, dropout).transpose(1, 2)


def _attend_apart(q: Tensor, streams: Sequence[Stream]) -> Tensor:
    parts = []
    for k, v, mask, gate in streams:
        part = _softmax_attention(q, k, v, mask).flatten(2)
        parts.append(part if gate is None else part * gate.sigmoid().unsqueeze(-1))
    return sum(parts[1:], parts[0])


def _attend_together(q: Tensor, streams: Sequence[Stream]) -> tuple[Tensor, Tensor]:
    """Streams of one length, with no mask, in two matrix products in all. Also the weights."""
    k = join([stream.k.transpose(1, 2) for stream in streams], 2)
    v = join([stream.v.transpose(1, 2) for stream in streams], 2)
    logits = q.transpose(1, 2) @ k.mT * q.shape[-1] ** -0.5
    weights = logits.unflatten(-1, (len(streams), -1)).softmax(-1)
    if any(stream.gate is not None for stream in streams):
        ones = q.new_ones(q.shape[:2])
        gates = [ones if gate is None else gate.sigmoid().to(q.dtype) for *_, gate in streams]
        weights = weights * torch.stack(gates, -1)[:, None, :, :, None]
    weights = weights.flatten(-2)
    return (weights @ v).transpose(1, 2).flatten(2), weights


def _are_many_and_tiny(q: Tensor, streams: Sequence[Stream]) -> bool:
    """On a CPU, SDPA spends longer on each such head than its arithmetic takes."""
    if not reads_lengths(q) or q.shape[0] < 8 or q.shape[-1] > 32 or q.element_size() < 4:
        return False
    return all(mask is None and 0 < k.shape[1] == q.shape[1] <= 16 for k, _, mask, _ in streams)


def attention_reference(
    q: Tensor, streams: Sequence[Stream], out: Weights | None, residual: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The result, and the attention weights if they had to be computed anyway."""
    dtype = compute_dtype(q)
    q = q.to(dtype)
    streams = [
        Stream(
            zero_padded_heads(k, mask).to(dtype), zero_padded_heads(v, mask).to(dtype), mask, gate
        )
        for k, v, mask, gate in streams
    ]
    if _are_many_and_tiny(q, streams):
        y, weights = _attend_together(q, streams)
    else:
        y, weights = _attend_apart(q, streams).to(dtype), None
    if out is not None and out[0].ndim == 3:  # branches lie one after another in the batch
        y = linear(y.unflatten(0, (out[0].shape[0], -1)), out).flatten(0, 1)
    elif out is not None:
        y = linear(y, out)
    return y if residual is None else (y + residual).to(dtype), weights


def attention_kernels(
    q: Tensor,
    streams: Sequence[Stream],
    out: Weights | None = None,
    residual: Tensor | None = None,
    *,
    donor: Tensor | None = None,
    donor_mask: Tensor | None = None,
    quota: int = 0,
    offsets: Tensor | None = None,
    max_length: int = 0,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The result of `fastmsa.kernels.attention`, and the exchanged tokens if there is a donor."""
    dtype = compute_dtype(q)
    # Drawn on the device, so that a replayed CUDA graph gets a new seed each time.
    seed = torch.randint(2**62, (1,), device=q.device) if dropout > 0 else None
    inputs = [q.to(dtype), *(out or [None] * 2), residual, donor, donor_mask, offsets, seed]
    for k, v, mask, gate in streams:
        inputs += [k.to(dtype), None if v is k else v.to(dtype), mask, gate]
    return fused("attention", inputs, [quota, max_length], [dropout])[:2]


def attention(
    q: Tensor,
    streams: Sequence[Stream],
    out: Weights | None = None,
    residual: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """The gated sum of the streams' attentions, projected and added to `residual`: (B, N, D)."""
    if use_triton(backend, q, head_dim=q.shape[-1]):
        return attention_kernels(q, streams, out, residual)[0]
    return attention_reference(q, streams, out, residual)[0]


def _packed_reference(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int, dropout: float
) -> Tensor:
    offsets, total, dtype = offsets.long(), q.shape[0], compute_dtype(q)
    buckets = Buckets(offsets.diff(), max_length)
    rows = offsets[buckets.owner] + buckets.position
    # Padding repeats a real row, so that nothing unknown is read.
    sources = torch.minimum(rows, offsets[buckets.owner + 1] - 1).clamp(min=0)
    qs, ks, vs = [buckets.split(x.to(dtype).index_select(0, sources)) for x in (q, k, v)]
    parts = [
        _softmax_attention(*batch, dropout).flatten(0, 1)
        for batch in zip(qs, ks, vs, buckets.split(buckets.real), strict=True)
    ]
    result = q.new_zeros((total + 1, *q.shape[1:]), dtype=dtype)  # the last row takes the padding
    return result.index_add(0, torch.where(buckets.real, rows, total), join(parts))[:total]


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    *,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Self-attention within sequences that lie end to end, with no padding between them.

    Args:
        q, k, v: (T, H, E), with any strides.
        offsets: (B + 1,) rising integers; sequence i is rows `offsets[i]` to `offsets[i + 1]`.
        max_length: at least the longest sequence's length.
        dropout: the probability of dropping an attention weight.

    Returns:
        (T, H, E). Rows past `offsets[-1]` are zero.
    """
    arguments = Arguments("q", q, "T H E")
    arguments.floats("k", k, "T H E")
    arguments.floats("v", v, "T H E")
    arguments.shaped("offsets", offsets, "B+1")
    if offsets.dtype not in (torch.int32, torch.int64):
        raise InputError(f"offsets must be int32 or int64, got {offsets.dtype}")
    check_counts(0, max_length=max_length)
    check_fraction("dropout", dropout)
    if use_triton(backend, q, head_dim=q.shape[-1]):
        stream = Stream(k[None], v[None])
        joined, _ = attention_kernels(
            q[None], [stream], offsets=offsets, max_length=max_length, dropout=dropout
        )
        return joined.view(q.shape)
    if q.shape[0] == 0:
        return (q + k + v).to(compute_dtype(q))
    return _packed_reference(q, k, v, offsets, max_length, dropout)
