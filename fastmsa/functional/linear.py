"""The row-wise parts of a transformer layer: norm with projection, and projection with MLP.

Weights may have a leading axis of G independent branches; inputs then have one too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastmsa.functional.backend import compute_dtype, use_triton
from fastmsa.functional.fused import DTYPES, fused
from fastmsa.functional.padding import zero_padding

type Weights = tuple[Tensor, Tensor | None]  # weight and bias, of a linear map or a LayerNorm

EPS = 1e-5


class Projection(NamedTuple):
    """`linear(norm(x))`. With G branches, an `x` of leading size 1 serves them all."""

    x: Tensor
    linear: Weights
    norm: Weights | None = None
    mask: Tensor | None = None  # rows outside it are read as zeros; not with `norm`


def layer_norm(x: Tensor, norm: Weights, eps: float = EPS) -> Tensor:
    weight, bias = norm
    if weight.ndim == 1 or weight.shape[0] == 1:
        bias = None if bias is None else bias.view(-1)
        return F.layer_norm(x.to(weight.dtype), x.shape[-1:], weight.view(-1), bias, eps)
    assert bias is not None
    shape = (-1, *[1] * (x.ndim - 2), x.shape[-1])
    return torch.addcmul(
        bias.view(shape), F.layer_norm(x, x.shape[-1:], eps=eps), weight.view(shape)
    )


def linear(x: Tensor, weights: Weights) -> Tensor:
    weight, bias = weights
    if weight.ndim == 2:
        return F.linear(x, weight, bias)
    rows = x.flatten(1, -2).expand(weight.shape[0], -1, -1)
    y = rows @ weight.mT if bias is None else torch.baddbmm(bias[:, None], rows, weight.mT)
    return y.unflatten(1, x.shape[1:-1])


def linears(
    projections: Sequence[Projection], *, eps: float = EPS, backend: str = "auto"
) -> list[Tensor]:
    """The results of independent projections, from one launch."""
    first = projections[0].x
    width = max([p.x.shape[-1] if p.norm else 0 for p in projections])
    if use_triton(backend, first, norm_width=width):
        inputs = [t for p in projections for t in (p.x, *p.linear, *(p.norm or [None] * 2), p.mask)]
        results = fused("linears", inputs, [DTYPES.index(compute_dtype(first))], [eps])
        return list(results[: len(projections)])
    return [
        linear(layer_norm(p.x, p.norm, eps) if p.norm else zero_padding(p.x, p.mask), p.linear)
        for p in projections
    ]


def feed_forward(
    attended: Tensor,
    residual: Tensor,
    out: Weights,
    norm: Weights,
    up: Weights,
    down: Weights,
    *,
    dropout: float = 0.0,
    eps: float = EPS,
    backend: str = "auto",
) -> Tensor:
    """All that follows attention: `h = out(attended) + residual; h + down(gelu(up(norm(h))))`.

    It is one launch, or three when dropout follows each of the three maps.
    """
    if dropout == 0 and use_triton(backend, attended, norm_width=residual.shape[-1]):
        inputs = [attended, residual, *out, *norm, *up, *down]
        return fused("feed_forward", inputs, [DTYPES.index(compute_dtype(attended))], [eps])[0]

    def project(x: Tensor, weights: Weights, norm: Weights | None = None) -> Tensor:
        return linears([Projection(x, weights, norm)], eps=eps, backend=backend)[0]

    h = F.dropout(project(attended, out), dropout) + residual
    hidden = F.dropout(F.gelu(project(h, up, norm)), dropout)
    return (F.dropout(project(hidden, down), dropout) + h).to(compute_dtype(attended))
