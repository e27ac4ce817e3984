"""AMTE's percentile-threshold exchange (its equations 4 to 6, 9 and 10)."""

import math

import torch
from torch import Tensor

from fastmsa.functional.attention import (
    Stream,
    attention_kernels,
    attention_reference,
    attention_weights,
    zero_padded_heads,
)
from fastmsa.functional.backend import compute_dtype, use_triton
from fastmsa.functional.checks import Arguments, check_fraction
from fastmsa.functional.fused import fused
from fastmsa.functional.linear import Weights, linear
from fastmsa.functional.padding import token_mean, zero_padding

QUOTA_UNIT = 2**40


def _quota(ratio: float) -> int:
    """`ratio` in units of 2**-40, so that ceil(ratio · (m - 1)) is integer arithmetic.

    Rounding down discards the error of the float: 0.14 · 50 gives 7, not 8.
    """
    return max(math.floor(ratio * QUOTA_UNIT), 1) if ratio > 0 else 0


def _select(scores: Tensor, mask: Tensor | None, quota: int) -> Tensor:
    """The tokens to exchange, (B, N): candidates strictly below the quantile."""
    if scores.shape[1] == 0:
        return scores.bool()
    scores = scores.nan_to_num(math.inf, math.inf, -math.inf)
    scores[:, :1] = math.inf
    if mask is None:
        rank = (max(scores.shape[1] - 2, 0) * quota + (QUOTA_UNIT - 1)) // QUOTA_UNIT
        ranks = torch.full((scores.shape[0], 1), rank, device=scores.device)
    else:
        scores = scores.where(mask.bool(), math.inf)
        gaps = (mask.bool().sum(1, keepdim=True) - 1 - mask[:, :1].bool().sum(1, True)).clamp(min=0)
        ranks = (gaps * quota + (QUOTA_UNIT - 1)) // QUOTA_UNIT
    return scores < scores.sort(1).values.gather(1, ranks)


def _exchange_reference(
    x: Tensor,
    scores: Tensor,
    donor: Tensor,
    quota: int,
    mask: Tensor | None,
    donor_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    exchanged = _select(scores.detach(), mask, quota)
    mean = token_mean(donor, donor_mask)
    y = x + exchanged.unsqueeze(-1).to(mean.dtype) * mean
    return zero_padding(y, mask).to(x.dtype), exchanged


def exchange_add(
    x: Tensor,
    scores: Tensor,
    donor: Tensor,
    ratio: float = 0.2,
    *,
    mask: Tensor | None = None,
    donor_mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Adds the donor's mean token to the tokens that score below the `ratio` quantile.

    The candidates are the real tokens after token 0. Ties at the threshold stay as they are.

    Args:
        x: (B, N, D).
        scores: (B, N). They get no gradient.
        donor: (B, M, D). One with no real token adds zero.
        ratio: from 0 to 1.
        mask, donor_mask: (B, N) and (B, M), true for real tokens.

    Returns:
        (B, N, D), with zeros in padded rows.
    """
    arguments = Arguments("x", x, "B N D")
    arguments.floats("scores", scores, "B N", any_float=True)
    arguments.floats("donor", donor, "B M D")
    arguments.mask("mask", mask, "B N")
    arguments.mask("donor_mask", donor_mask, "B M")
    quota = _quota(check_fraction("ratio", ratio))
    if use_triton(backend, x):
        return fused("exchange", [x, scores.detach(), donor, mask, donor_mask], [quota], [0.0])[0]
    return _exchange_reference(x, scores, donor, quota, mask, donor_mask)[0]


def attend_and_exchange(
    q: Tensor,
    stream: Stream,
    donor: Tensor,
    ratio: float,
    out: Weights | None,
    residual: Tensor | None,
    donor_mask: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """`exchange_attention` on (B, N, H, E), unchecked, and which tokens it exchanged, (B, N)."""
    quota, mask = _quota(check_fraction("ratio", ratio)), stream.mask
    if use_triton(backend, q, head_dim=q.shape[-1]):
        return attention_kernels(
            q, [stream], out, residual, donor=donor, donor_mask=donor_mask, quota=quota
        )
    dtype = compute_dtype(q)
    q = zero_padded_heads(q, mask).to(dtype)
    attended, weights = attention_reference(q, [stream], out, residual)
    if weights is None:
        weights = attention_weights(q.detach()[:, :1], stream.k.detach().to(dtype), mask)
    scores = weights.detach()[:, :, :1].sum((1, 2))
    return _exchange_reference(attended, scores, donor, quota, mask, donor_mask)


def mean_of_exchange_attention(
    x: Tensor, donor: Tensor, ratio: float, qkv: Weights, out: Weights, heads: int
) -> Tensor:
    """The token mean of an exchange attention with no mask, from its input: (G, B, 1, D).

    All that follows the softmax is linear, so the mean is taken there. Values and the output map
    are then computed for one row in place of N. `x` and `donor` are (G, B, ·, D), weights (G, ...).
    """
    branches, batch, _, width = x.shape
    sizes = [2 * width, width]
    to_qk, to_v = qkv[0].split_with_sizes(sizes, 1)
    biases = (None, None) if qkv[1] is None else qkv[1].split_with_sizes(sizes, 1)
    q, k = linear(x, (to_qk, biases[0])).flatten(0, 1).unflatten(-1, (2, heads, -1)).unbind(2)
    weights = attention_weights(q, k, None)
    exchanged = _select(weights.detach()[:, :, 0].sum(1), None, _quota(ratio))
    pooled = weights.mean(2).to(x.dtype) @ x.flatten(0, 1)
    pooled = pooled.unflatten(0, (branches, batch)).transpose(1, 2)
    joined = (pooled @ to_v.unflatten(1, (heads, -1)).mT).transpose(1, 2).flatten(2).unsqueeze(2)
    if biases[1] is not None:
        joined = joined + biases[1][:, None, None]
    share = exchanged.to(donor.dtype).mean(1).view(branches, batch, 1, 1)
    return linear(joined, out) + share * token_mean(donor, None).to(donor.dtype)


def exchange_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    donor: Tensor,
    ratio: float = 0.2,
    *,
    out_weight: Tensor | None = None,
    out_bias: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    donor_mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Self-attention, projection and residual, then `exchange_add` scored by token 0's attention.

    If token 0 is padding, all scores are equal and nothing is exchanged.

    Args:
        q, k, v: (B, H, N, E), with any strides.
        donor: (B, M, D).
        ratio: from 0 to 1.
        out_weight, out_bias: (D, H·E) and (D,), a linear map of the joined heads.
        residual: (B, N, D).
        mask, donor_mask: (B, N) and (B, M), true for real tokens.

    Returns:
        (B, N, D), with zeros in padded rows.
    """
    arguments = Arguments("q", q, "B H N E")
    arguments.floats("k", k, "B H N E")
    arguments.floats("v", v, "B H N E")
    arguments.output(out_weight, out_bias, residual)
    arguments.floats("donor", donor, "B M D")
    arguments.mask("mask", mask, "B N")
    arguments.mask("donor_mask", donor_mask, "B M")
    out = None if out_weight is None else (out_weight, out_bias)
    stream = Stream(k.transpose(1, 2), v.transpose(1, 2), mask)
    return attend_and_exchange(
        q.transpose(1, 2), stream, donor, ratio, out, residual, donor_mask, backend
    )[0]
