"""ALMT's layers, computed by fastmsa's operations from the original modules' parameters.

Parameters are looked up on each call, so casts, moves and loaded checkpoints need no attention.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastmsa.functional import gated_dual_attention
from fastmsa.functional.attention import Stream, attention
from fastmsa.functional.backend import compute_dtype, without_autocast
from fastmsa.functional.linear import Projection, Weights, feed_forward, layer_norm, linears
from fastmsa.functional.pooling import pooled_attention


class Parts(NamedTuple):
    """One layer's modules. `inputs` pairs each attention input's linear map with its norm."""

    heads: int
    inputs: list[tuple[nn.Linear, nn.LayerNorm]]
    out: nn.Linear
    last_norm: nn.LayerNorm  # before the MLP, or of the hyper-modal state
    mlp: list[nn.Linear]


def _linear_maps(module: nn.Module) -> list[nn.Linear]:
    return [part for part in module.modules() if isinstance(part, nn.Linear)]


def transformer_parts(layer: Any) -> Parts:
    outer, mlp = layer
    inner = outer.fn
    inputs = [(inner.to_q, outer.norm_q), (inner.to_k, outer.norm_k), (inner.to_v, outer.norm_v)]
    (out,), (up, down) = _linear_maps(inner.to_out), _linear_maps(mlp)
    return Parts(inner.heads, inputs, out, mlp.norm, [up, down])


def hyper_parts(outer: Any) -> Parts:
    inner = outer.fn
    inputs = [
        (inner.to_q, outer.norm1),
        (inner.to_k_ta, outer.norm2),
        (inner.to_v_ta, outer.norm2),
        (inner.to_k_tv, outer.norm3),
        (inner.to_v_tv, outer.norm3),
    ]
    (out,) = _linear_maps(inner.to_out)
    return Parts(inner.heads, inputs, out, outer.norm4, [])


def _pair(module: nn.Linear | nn.LayerNorm) -> Weights:
    return module.weight, module.bias


def _project(parts: Parts, inputs: Sequence[Tensor], backend: str) -> list[Tensor]:
    """Each (B, N, D) input, normalised and projected to (B, N, H, E)."""
    projections = [
        Projection(x, _pair(linear), _pair(norm))
        for x, (linear, norm) in zip(inputs, parts.inputs, strict=True)
    ]
    projected = linears(projections, eps=parts.last_norm.eps, backend=backend)
    return [x.unflatten(-1, (parts.heads, -1)) for x in projected]


def _pool(parts: Parts, x: Tensor, source: Tensor, backend: str) -> tuple[Tensor, Weights]:
    """Attention from few rows to many, which are normalised once and never projected.

    The key and value norms differ only in scale and shift, and those move into the weights.
    """
    (query, query_norm), (key, key_norm), (value, value_norm) = parts.inputs
    eps = query_norm.eps
    frames = F.layer_norm(source, source.shape[-1:], eps=eps).to(compute_dtype(source))
    with without_autocast(x):
        # The softmax cancels the keys' shift. It still gets a gradient, of zero, since optimizers
        # skip a parameter with none and DistributedDataParallel waits for it.
        key_weight = key.weight * key_norm.weight.add(key_norm.bias, alpha=0)
        value_weight = value.weight * value_norm.weight
        # Attention weights sum to 1, so the values' shift passes through as it is.
        bias = F.linear(value.weight @ value_norm.bias, *_pair(parts.out))
    weights = query.weight, key_weight, value_weight, parts.out.weight
    queries = layer_norm(x, _pair(query_norm), eps)
    attended, out = pooled_attention(queries, frames, weights, parts.heads, backend=backend)
    return attended, (out, bias)


def _pooling_pays(parts: Parts, queries: int, keys: int) -> bool:
    """Compares the multiply-adds of the two ways to attend."""
    inner, width = parts.inputs[0][0].weight.shape
    return queries * width * (inner + parts.heads * keys) < keys * inner * (width + queries)


def _transformer_layer(parts: Parts, x: Tensor, source: Tensor, backend: str) -> Tensor:
    if _pooling_pays(parts, x.shape[1], source.shape[1]):
        attended, out = _pool(parts, x, source, backend)
    else:
        q, k, v = _project(parts, (x, source, source), backend)
        attended, out = attention(q, [Stream(k, v)], backend=backend), _pair(parts.out)
    weights = [_pair(parts.last_norm), *map(_pair, parts.mlp)]
    y = feed_forward(attended, x, out, *weights, eps=parts.last_norm.eps, backend=backend)
    return y.to(torch.promote_types(x.dtype, y.dtype))  # as adding the residual does


def encode(stack: Any, x: Tensor, rows: int | None, backend: str) -> list[Tensor]:
    """`x`, (B, N, D), and each self-attention layer's result, of which the last has `rows` rows."""
    states = [x]
    for depth, layer in enumerate(stack.layers, 1):
        source = states[-1]
        queries = source[:, :rows] if rows and depth == len(stack.layers) else source
        states.append(_transformer_layer(transformer_parts(layer), queries, source, backend))
    return states


def cross(stack: Any, source: Tensor, x: Tensor, rows: int | None, backend: str) -> Tensor:
    """The first `rows` rows of `x`, (B, N, D), after attending to `source`, (B, M, D)."""
    x = x[:, :rows]  # queries never read each other
    for layer in stack.layers:
        x = _transformer_layer(transformer_parts(layer), x, source, backend)
    return x


def hyper(layer: Any, inputs: Sequence[Tensor], backend: str) -> Tensor:
    """The next hyper-modal state from text, audio, vision and the state, each (B, *, D)."""
    text, audio, vision, state = inputs
    parts = hyper_parts(layer)
    heads = _project(parts, (text, audio, audio, vision, vision), backend)
    q, k_a, v_a, k_v, v_v = [x.transpose(1, 2) for x in heads]
    state = parts.last_norm(state)  # the residual is the normalised state
    return gated_dual_attention(
        q,
        k_a,
        v_a,
        k_v,
        v_v,
        out_weight=parts.out.weight,
        out_bias=parts.out.bias,
        residual=state,
        backend=backend,
    ).to(state.dtype)
