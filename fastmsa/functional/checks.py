"""Argument checks whose errors name the argument and what was expected."""

from numbers import Real

import torch
from torch import Tensor

from fastmsa.errors import InputError
from fastmsa.functional.backend import autocasting

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Arguments:
    """Checks tensors against the first one's device and dtype, and against named sizes.

    In a shape such as `"B N D"`, a name takes its size from the first tensor that has it.
    """

    def __init__(self, name: str, first: Tensor, shape: str, **sizes: int) -> None:
        self.first_name, self.first, self.sizes = name, first, sizes
        self.floats(name, first, shape)

    def shaped(self, name: str, tensor: Tensor, shape: str) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        names = shape.split()
        if tensor.ndim != len(names) or any(
            self.sizes.get(key, size) != size for key, size in zip(names, tensor.shape, strict=True)
        ):
            expected = [f"{key}={self.sizes[key]}" if key in self.sizes else key for key in names]
            raise InputError(
                f"{name} must have shape ({', '.join(expected)}), got {tuple(tensor.shape)}"
            )
        self.sizes.update(dict(zip(names, tensor.shape, strict=True)))
        if tensor.device != self.first.device:
            raise InputError(
                f"{name} must be on {self.first_name}'s device, {self.first.device}, "
                f"got {tensor.device}"
            )

    def floats(self, name: str, tensor: Tensor, shape: str, *, any_float: bool = False) -> None:
        self.shaped(name, tensor, shape)
        if tensor.dtype not in FLOATS:
            raise InputError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
        mixed = any_float or (autocasting(tensor) and autocasting(self.first))
        if tensor.dtype != self.first.dtype and not mixed:
            raise InputError(
                f"{name} must have {self.first_name}'s dtype, {self.first.dtype}, "
                f"got {tensor.dtype}"
            )

    def mask(self, name: str, mask: Tensor | None, shape: str) -> None:
        if mask is not None:
            self.shaped(name, mask, shape)

    def output(self, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None) -> None:
        """Checks what follows attention over `H` heads of `E`, and names the result's width `D`."""
        self.sizes["H*E"] = self.sizes["H"] * self.sizes["E"]
        if self.sizes["H*E"] == 0:
            raise InputError(f"{self.first_name} must have at least one head of size 1 or more")
        if weight is not None:
            self.floats("out_weight", weight, "D H*E")
        elif bias is not None:
            raise InputError("out_bias needs out_weight")
        else:
            self.sizes["D"] = self.sizes["H*E"]
        if bias is not None:
            self.floats("out_bias", bias, "D")
        if residual is not None:
            self.floats("residual", residual, "B N D")


def check_fraction(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, Real)) or not 0 <= value <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, got {value!r}")
    return value


def check_counts(minimum: int = 1, /, **counts: int) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < minimum:
            raise InputError(f"{name} must be an integer of {minimum} or more, got {count!r}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise InputError(f"{name} must be one of {choices}, got {value!r}")
    return value
