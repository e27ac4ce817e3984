"""Runs a function for its outputs and gradients, and compares two such runs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Outcome(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, int | float):
        yield name, torch.tensor(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, f"{name}[{key!r}]")
    elif is_dataclass(value):
        yield from named_tensors(vars(value), name)


def observe(run: Callable[[], Any], leaves: Mapping[str, Tensor]) -> Outcome:
    """The outputs, and the gradients of a fixed random mix of them. No `.grad` is written."""
    with torch.enable_grad():
        outputs = dict(named_tensors(run(), "output"))
    roots = [x for x in outputs.values() if x.requires_grad]
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    gradients = {}
    if roots and wanted:
        generator = torch.Generator().manual_seed(0)
        mix = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in roots]
        found = torch.autograd.grad(roots, list(wanted.values()), mix, allow_unused=True)
        for name, gradient in zip(wanted, found, strict=True):
            if gradient is not None:
                gradients[f"the gradient of {name}"] = gradient.to_dense()
    return Outcome({name: x.detach().clone() for name, x in outputs.items()}, gradients)


def difference(expected: Outcome, found: Outcome, tolerance: float) -> str | None:
    """The first tensor that is off by more than `tolerance` of its norm, in words; or None."""
    # A gradient that is zero in exact arithmetic holds the rounding errors of the others.
    largest = max((float(x.double().norm()) for x in expected.gradients.values()), default=0.0)
    for ours, theirs, floor in zip(found, expected, (0.0, largest / 10), strict=True):
        if unmatched := ours.keys() ^ theirs.keys():
            return f"{min(unmatched)} exists on one side only"
        for name, truth in theirs.items():
            if (ours[name].shape, ours[name].dtype) != (truth.shape, truth.dtype):
                return f"{name} differs in shape or dtype"
            exact, value = truth.double(), ours[name].double()
            error = float((value - exact).where(value != exact, 0).norm())
            size = max(float(exact.nan_to_num(0, 0, 0).norm()), floor, 1e-300)
            if not error <= tolerance * size:
                return f"{name} differs by {error / size:.1e} of its norm"
    return None
