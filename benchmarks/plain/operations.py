"""The three operations, with `fastmsa.functional`'s arguments. `sdpa` picks the attention."""

import math
from fractions import Fraction

import torch
from torch import Tensor
from torch.nn import functional as F


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None = None) -> Tensor:
    logits = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    if mask is not None:
        logits = logits.masked_fill(~mask[:, None, None], -math.inf)
    return logits.softmax(-1)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def attend(q: Tensor, k: Tensor, v: Tensor, sdpa: bool, mask: Tensor | None = None) -> Tensor:
    """(B, H, N, E) to (B, N, H·E). `mask`, (B, M), has a true entry in every row."""
    if not sdpa:
        return join_heads(attention_weights(q, k, mask) @ v)
    visible = None if mask is None else mask[:, None, None]
    return join_heads(F.scaled_dot_product_attention(q, k, v, visible))


@torch.compiler.assume_constant_result
def _quantile_place(ratio: float, count: int) -> tuple[int, int, float]:
    place = Fraction(str(ratio)) * (count - 1)
    return math.floor(place), math.ceil(place), float(place % 1)


def exchange_add(x: Tensor, scores: Tensor, donor: Tensor, ratio: float = 0.2) -> Tensor:
    """AMTE's equations 6 and 10. `torch.quantile` is spelt out, so that it compiles."""
    candidates = scores.detach()[:, 1:].to(torch.promote_types(scores.dtype, torch.float32))
    ordered = candidates.sort(1).values
    below, above, share = _quantile_place(ratio, candidates.shape[1])
    threshold = ordered[:, below].lerp(ordered[:, above], share)
    exchanged = F.pad(candidates < threshold[:, None], (1, 0))
    return x + exchanged[..., None] * donor.mean(1, keepdim=True)


def exchange_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    donor: Tensor,
    ratio: float = 0.2,
    *,
    out_weight: Tensor,
    out_bias: Tensor,
    residual: Tensor | None = None,
    sdpa: bool = False,
) -> Tensor:
    """AMTE's equations 4 to 6."""
    if sdpa:  # which keeps its weights to itself, so row 0 is computed again
        weights, attended = attention_weights(q[:, :, :1], k), attend(q, k, v, sdpa)
    else:
        weights = attention_weights(q, k)
        attended = join_heads(weights @ v)
    x = F.linear(attended, out_weight, out_bias)
    x = x if residual is None else x + residual
    wide = torch.promote_types(weights.dtype, torch.float32)
    return exchange_add(x, weights[:, :, 0].mean(1, dtype=wide), donor, ratio)


def gated_dual_attention(
    q: Tensor,
    k_a: Tensor,
    v_a: Tensor,
    k_v: Tensor,
    v_v: Tensor,
    gate_a: Tensor,
    gate_v: Tensor,
    *,
    out_weight: Tensor,
    out_bias: Tensor,
    residual: Tensor,
    sdpa: bool = False,
) -> Tensor:
    """HTRN's equations 3 to 5. Gates are (B, N, 1)."""
    audio = gate_a.sigmoid() * attend(q, k_a, v_a, sdpa)
    vision = gate_v.sigmoid() * attend(q, k_v, v_v, sdpa)
    return residual + F.linear(audio + vision, out_weight, out_bias)
