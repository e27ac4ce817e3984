"""Holders of parameters, which the fused operations read directly.

With `branches=G`, each parameter has a leading axis of G: independent layers that run together.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.errors import InputError
from fastmsa.functional.checks import check_counts


def parameter(*shape: int, branches: int | None = None, **factory: Any) -> nn.Parameter:
    if branches is not None:
        check_counts(branches=branches)
    return nn.Parameter(torch.zeros(shape if branches is None else (branches, *shape), **factory))


def head_size(width: int, heads: int) -> int:
    check_counts(width=width, heads=heads)
    if width % heads:
        raise InputError(f"width must be a multiple of heads, got {width} and {heads}")
    return width // heads


class LinearWeights(nn.Module):
    """The weight and bias of a linear map, initialised as `torch.nn.Linear`'s are."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = True,
        branches: int | None = None,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs, branches=branches, **factory)
        self.bias = parameter(outputs, branches=branches, **factory) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[-1] ** -0.5
        for tensor in self.parameters():
            nn.init.uniform_(tensor, -bound, bound)

    @property
    def pair(self) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias

    def extra_repr(self) -> str:
        *branches, outputs, inputs = self.weight.shape
        text = f"{inputs}, {outputs}, bias={self.bias is not None}"
        return f"{text}, branches={branches[0]}" if branches else text


class NormWeights(nn.Module):
    """The scale and shift of a LayerNorm."""

    def __init__(self, width: int, branches: int | None = None, **factory: Any) -> None:
        super().__init__()
        self.weight = parameter(width, branches=branches, **factory)
        self.bias = parameter(width, branches=branches, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    @property
    def pair(self) -> tuple[Tensor, Tensor]:
        return self.weight, self.bias

    def extra_repr(self) -> str:
        return " x ".join(map(str, self.weight.shape))
