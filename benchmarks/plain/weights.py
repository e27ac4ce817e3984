"""Builds the plain equal of one of our modules, with a copy of its weights.

Ours keep independent layers as branches along each weight's first axis. Here each branch becomes
a layer of its own.
"""

from typing import Any

import torch
from torch import Tensor, nn

import fastmsa
import fastmsa.nn as ours
from benchmarks.plain import layers, networks


def plain_equal(module: nn.Module, sdpa: bool = False) -> nn.Module:
    """Takes the networks as the papers print them, at any size, but not their ablations."""
    weight = next(module.parameters())
    plain = _BUILDERS[type(module)](module).to(weight.device, weight.dtype)
    for part in plain.modules():
        if isinstance(part, layers.Attending):
            part.sdpa = sdpa
    sizes = [sum(weight.numel() for weight in each.parameters()) for each in (plain, module)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the plain module has {sizes[0]} parameters, and ours has {sizes[1]}")
    return plain


def _load[Module: nn.Module](plain: Module, weights: dict[str, Tensor]) -> Module:
    copies = {name: weight.detach().clone() for name, weight in weights.items()}
    plain.load_state_dict(copies, assign=True)
    return plain


def _branch(module: nn.Module, index: int | None) -> dict[str, Tensor]:
    weights = module.state_dict()
    return weights if index is None else {name: value[index] for name, value in weights.items()}


def _layer(module: Any, index: int | None = None) -> nn.Module:
    cross = isinstance(module, ours.CrossLayer)
    plain = layers.Layer(module.width, module.heads, module.head_dim, cross)
    return _load(plain, _branch(module, index))


def _embedding(module: Any, name: str = "frames") -> nn.Module:
    index, layout = list(module.input_dims).index(name), module.layout
    sizes = module.input_dims[name][0], module.width, module.heads, module.head_dim
    if isinstance(module, ours.TokenEmbedding):
        plain: nn.Module = layers.TokenEmbedding(*sizes, layout.kept)
    else:
        plain = layers.ShuffleInsertFusion(
            *sizes, tokens=layout.kept, interval=layout.interval, max_frames=layout.max_frames
        )
    weights = module.projections[f"{name}_0"].state_dict(prefix="projection.")
    for key, value in module.state_dict().items():
        if not key.startswith("projections."):
            weights[key if key == "tokens" else f"layer.{key}"] = value[index]
    return _load(plain, weights)


def _exchange(module: Any, index: int | None = None) -> nn.Module:
    sizes = module.embed_dim, module.num_heads, module.ratio
    if isinstance(module, ours.ExchangeLayer):
        return _load(layers.ExchangeLayer(*sizes, module.residual), _branch(module, index))
    return _load(layers.ExchangeAttention(*sizes), _branch(module, index))


def _hyper_modal(module: Any) -> nn.Module:
    branches = torch.arange(module.depth * module.streams).view(module.depth, -1).tolist()
    exchanges = [[_exchange(module.exchange, index) for index in row] for row in branches]
    plain = layers.HyperModalExchange(exchanges, *module.state.shape)
    for merge, row in zip(plain.merges, branches, strict=True):
        _load(merge, {"weight": torch.cat([module.merge.weight[index] for index in row], 1)})
    plain.state = nn.Parameter(module.state.detach().clone())
    return plain


def _cross_modal(module: Any) -> nn.Module:
    return layers.CrossModalExchange(map(_exchange, module.layers))


def _alignment(module: Any) -> nn.Module:
    return layers.TextGuidedAlignment(
        _load(layers.AlignmentLayer(module.width, module.heads), _branch(module, index))
        for index in range(module.depth)
    )


def _cross_transformer(module: Any) -> nn.Module:
    plain = layers.CrossTransformer([_layer(layer) for layer in module.layers], len(module.token))
    plain.token = nn.Parameter(module.token.detach().clone())
    return plain


def _ends(network: Any) -> dict[str, nn.Module]:
    embedding = network.embedding
    return {
        "embeddings": nn.ModuleDict(
            {name: _embedding(embedding, name) for name in embedding.input_dims}
        ),
        "head": _load(nn.Linear(network.head.in_features, 1), network.head.state_dict()),
    }


def _amte(network: Any) -> nn.Module:
    parts = {
        "text_layers": nn.ModuleList(_layer(layer, 0) for layer in network.scale_layers),
        "context_layers": nn.ModuleList(_layer(layer, 1) for layer in network.scale_layers),
        "hyper": _hyper_modal(network.hyper),
        "fusion": _cross_modal(network.fusion),
    }
    return networks.AMTE(_ends(network) | parts)


def _htrn(network: Any) -> nn.Module:
    parts = {
        "text_layers": nn.ModuleList(map(_layer, network.scale_layers)),
        "alignment": _alignment(network.alignment),
        "cross": _cross_transformer(network.cross),
    }
    return networks.HTRN(_ends(network) | parts)


_BUILDERS = {
    ours.TransformerLayer: _layer,
    ours.CrossLayer: _layer,
    ours.TokenEmbedding: _embedding,
    ours.ShuffleInsertFusion: _embedding,
    ours.ExchangeAttention: _exchange,
    ours.ExchangeLayer: _exchange,
    ours.HyperModalExchange: _hyper_modal,
    ours.CrossModalExchange: _cross_modal,
    ours.TextGuidedAlignment: _alignment,
    ours.CrossTransformer: _cross_transformer,
    fastmsa.AMTE: _amte,
    fastmsa.HTRN: _htrn,
}
