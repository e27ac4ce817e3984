"""Hugging Face's BERT layers over packed rows: through their own modules, or fused."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.functional import packed_attention
from fastmsa.functional.backend import MAX_NORM_WIDTH, compute_dtype, use_triton
from fastmsa.functional.fused import fused

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_LEAVES = {"Linear", "LayerNorm", "Dropout", "GELUActivation"}
_SPARE_LENGTH = 16


def run_layers(
    layers: Sequence[Any], hidden: Tensor, offsets: Tensor, length: int, backend: str
) -> Tensor:
    """(T, D) -> (T, D). Rows past `offsets[-1]` come out finite, and must get no gradient."""
    head_dim = layers[0].attention.self.attention_head_size if layers else 0
    fusable = use_triton(backend, hidden, head_dim=head_dim) and hidden.shape[1] <= MAX_NORM_WIDTH
    if not (fusable and all(map(_is_as_built, layers))):
        for layer in layers:
            attended = _attend(layer.attention.self, hidden, offsets, length, backend)
            hidden = layer.feed_forward_chunk(layer.attention.output(attended, hidden))
        return hidden

    # Spare rows form short sequences of their own, so that no buffer needs clearing.
    rows, step = hidden.shape[0], min(length, _SPARE_LENGTH)
    spare = offsets[-1] + torch.arange(step, rows + step, step, device=offsets.device)
    offsets = torch.cat([offsets, spare.clamp(max=rows)])
    narrow = hidden.to(compute_dtype(hidden))
    for layer in layers:
        hidden, narrow = _fused_layer(layer, hidden, narrow, offsets, length)
    return hidden


def _rate(dropout: nn.Dropout) -> float:
    return float(dropout.p) if dropout.training else 0.0


def _attend(attention: Any, hidden: Tensor, offsets: Tensor, length: int, backend: str) -> Tensor:
    """Runs a layer's own projections around attention inside each packed text."""
    hidden = hidden.to(compute_dtype(hidden))  # once, not once a projection
    q, k, v = (
        projection(hidden).unflatten(-1, (attention.num_attention_heads, -1))
        for projection in (attention.query, attention.key, attention.value)
    )
    dropout = _rate(attention.dropout)
    return packed_attention(q, k, v, offsets, length, dropout=dropout, backend=backend).flatten(1)


def _is_as_built(layer: Any) -> bool:
    """The fused layer reads weights and calls no module, so it would miss a hook or an adapter."""
    for module in layer.modules():
        kind = type(module)
        known = kind.__module__.startswith(("torch.nn.modules.", "transformers.activations"))
        if module._modules:
            known = kind.__module__.startswith("transformers.models.")
        elif kind.__name__ not in _LEAVES or getattr(module, "bias", 0) is None:
            return False
        if not known or "forward" in vars(module) or any(getattr(module, h) for h in _HOOKS):
            return False
    return isinstance(layer.intermediate.intermediate_act_fn, nn.Module)


def _fused_layer(layer: Any, hidden: Tensor, narrow: Tensor, offsets: Tensor, length: int) -> Any:
    """Takes and gives the rows twice: for the residual, and in the matrix products' dtype."""
    attention, ends = layer.attention.self, (layer.attention.output, layer.output)
    floats = [_rate(attention.dropout)]
    floats += [value for end in ends for value in (end.LayerNorm.eps, _rate(end.dropout))]
    seeds = torch.randint(2**62, (3, 2), device=hidden.device) if any(floats[::2]) else None
    modules = [attention.query, attention.key, attention.value, ends[0].dense]
    modules += [layer.intermediate.dense, ends[1].dense, ends[0].LayerNorm, ends[1].LayerNorm]
    inputs = [hidden, narrow, offsets, seeds, *[t for m in modules for t in (m.weight, m.bias)]]
    return fused("encoder_layer", inputs, [attention.num_attention_heads, length], floats)[:2]
