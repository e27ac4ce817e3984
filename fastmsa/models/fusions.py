"""The final fusions that AMTE's ablation compares with the exchange.

Each maps the dominant tokens and the others, both (B, N, D), to (B, N, D).
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.nn import CrossLayer


class Fusion(nn.Module):
    def __init__(self, width: int, heads: int, depth: int, layer: dict[str, Any]) -> None:
        super().__init__()
        self.build(width, heads, depth, layer, {"device": layer["device"], "dtype": layer["dtype"]})

    def build(self, width: int, heads: int, depth: int, layer: Any, factory: Any) -> None:
        """Adds the fusion's parameters, if it has any."""


class Addition(Fusion):
    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return x + other


class Concatenation(Fusion):
    def build(self, width: int, heads: int, depth: int, layer: Any, factory: Any) -> None:
        self.merge = nn.Linear(2 * width, width, **factory)

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return self.merge(torch.cat([x, other], -1))


class CrossAttention(Fusion):
    def build(self, width: int, heads: int, depth: int, layer: Any, factory: Any) -> None:
        self.layers = nn.ModuleList(CrossLayer(width, heads, **layer) for _ in range(depth))

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, other)
        return x


class LowRank(Fusion):
    """Low-rank multimodal fusion (Liu et al., 2018). Biases stand for its appended ones."""

    RANK = 4

    def build(self, width: int, heads: int, depth: int, layer: Any, factory: Any) -> None:
        self.first = nn.Linear(width, self.RANK * width, **factory)
        self.second = nn.Linear(width, self.RANK * width, **factory)

    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return (self.first(x) * self.second(other)).unflatten(-1, (self.RANK, -1)).sum(-2)


FUSIONS = {
    "add": Addition,
    "concat": Concatenation,
    "cross_attention": CrossAttention,
    "low_rank": LowRank,
}
