"""`fastmsa.patch`: speeds up an ALMT-family model in place."""

import copy
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fastmsa.errors import InputError
from fastmsa.functional.backend import check_backend, compute_dtype
from fastmsa.integrations.call_sites import follow
from fastmsa.integrations.comparison import Outcome, difference, observe
from fastmsa.integrations.inspection import Unfamiliar, is_intercepted
from fastmsa.integrations.recognition import HYPER, is_candidate, recognise
from fastmsa.integrations.replacement import call_sites, caller_class, layer_class, original_class

logger = logging.getLogger("fastmsa")

type Classes = dict[nn.Module, type[nn.Module]]


@dataclass
class PatchSummary:
    """What `patch` did. Keys are the names from `named_modules`.

    Attributes:
        replaced: what each patched module is.
        rows: for the modules that compute only the rows that are read, the subscripts that do so.
        left: why each other module with parameters runs as it did.
        verified: whether example inputs gave equal results; None if there were none.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    rows: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    verified: bool | None = None

    def __str__(self) -> str:
        verdict = {None: "", True: "; equal on the example", False: "; unequal on the example"}
        lines = [f"Replaced {len(self.replaced)}, left {len(self.left)}{verdict[self.verified]}"]
        width = max(map(len, ["(model)", *self.replaced, *self.left]))
        for action, entries in (("replaced", self.replaced), ("left", self.left)):
            for name, text in entries.items():
                rows = f", rows {' and '.join(self.rows[name])}" if name in self.rows else ""
                lines.append(f"  {action:8}  {name or '(model)':{width}}  {text}{rows}")
        return "\n".join(lines)


def _regions(module: nn.Module) -> Iterator[nn.Module]:
    """The candidates, and the largest parts of the model that hold none."""
    if is_candidate(module) or not any(map(is_candidate, module.modules())):
        yield module
    else:
        for child in module.children():
            yield from _regions(child)


def _chain(module: Any, stacks: set[nn.Module]) -> list[nn.Module] | None:
    """The modules that hand one of the `stacks`' results on as it is, down to that stack."""
    if not isinstance(module, nn.Module) or is_intercepted(module):
        return None
    if module in stacks:
        return [module]
    if type(module) is nn.Sequential:
        return _chain(module[-1], stacks) if len(module) else None
    if stacks.isdisjoint(module.modules()):
        return None
    sites = call_sites(type(module))
    rest = sites and sites.returned and _chain(follow(module, sites.returned), stacks)
    return [module, *rest] if rest else None


def _choose(model: nn.Module, backend: str) -> tuple[Classes, PatchSummary]:
    """The class that each module should take. The model is not changed."""
    names = {module: name for name, module in model.named_modules()}
    classes: Classes = {}
    stacks, summary = set(), PatchSummary()
    for module in _regions(model):
        name = names[module]
        if not is_candidate(module):
            if list(module.parameters()):
                summary.left[name] = f"{type(module).__name__} is not one of ALMT's layers"
            continue
        try:
            plan = recognise(module)
        except Unfamiliar as reason:
            summary.left[name] = str(reason)
            continue
        classes[module], summary.replaced[name] = layer_class(plan, backend), plan.kind
        if any(isinstance(part, nn.Dropout) and part.p > 0 for part in module.modules()):
            summary.replaced[name] += " (in evaluation only, because of dropout)"
        if plan.kind != HYPER:
            stacks.add(module)

    for module in names:
        if module in stacks or stacks.isdisjoint(module.modules()):
            continue
        sites = call_sites(type(module))
        for path, subscript in sites.sliced if sites else []:
            if chain := _chain(follow(module, path), stacks):
                *callers, stack = module, *chain
                classes |= {caller: caller_class(type(caller)) for caller in callers}
                read = summary.rows.setdefault(names[stack], [])
                read += [subscript] * (subscript not in read)
    for stack in stacks:
        if names[stack] not in summary.rows:
            summary.replaced[names[stack]] += ", all rows (no caller is seen to slice it)"
    return classes, summary


def _assign(classes: Classes) -> None:
    for module, cls in classes.items():
        module.__class__ = cls


def _run_example(model: nn.Module, example: Any) -> Outcome:
    """Runs in evaluation mode, and leaves modes, buffers, inputs and random state as they were."""
    modes = {module: module.training for module in model.modules()}
    with (
        torch.inference_mode(False),
        torch.random.fork_rng({p.device.index for p in model.parameters() if p.is_cuda}),
        torch.backends.cudnn.flags(enabled=False),  # its RNNs have no backward in evaluation
    ):
        buffers = {module: copy.copy(module._buffers) for module in modes}
        inputs = tree_map_only(Tensor, lambda x: x.detach().clone(), example)
        positional = inputs if isinstance(inputs, tuple | list) else (inputs,)
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (positional, {})
        try:
            for module in modes:
                module.training = False
                module._buffers.update(tree_map_only(Tensor, torch.clone, buffers[module]))
            return observe(lambda: model(*args, **kwargs), dict(model.named_parameters()))
        finally:
            for module, training in modes.items():
                module.training = training
                module._buffers.update(buffers[module])


def _tolerance(model: nn.Module) -> float:
    """Half the digits of the coarsest precision in use."""
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    dtypes = {torch.float64, *map(compute_dtype, weights)}
    if torch.backends.cuda.matmul.fp32_precision == "tf32" and any(w.is_cuda for w in weights):
        dtypes.add(torch.float16)  # which has as many digits
    return max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5


def _verify(model: nn.Module, classes: Classes, example: Any) -> str | None:
    expected = _run_example(model, example)
    if not expected.outputs:
        raise InputError("the model returns no tensor, so example_inputs cannot check it")
    if any(x.isnan().any() for tensors in expected for x in tensors.values()):
        raise InputError("the unpatched model gives NaN on example_inputs, so they cannot check it")
    _assign(classes)
    return difference(expected, _run_example(model, example), _tolerance(model))


def patch(model: nn.Module, example_inputs: Any = None, *, backend: str = "auto") -> PatchSummary:
    """Runs the layers of an ALMT-family model on fastmsa's operations, in place.

    Outputs and gradients stay the same up to rounding, and parameters stay the same objects under
    the same names. A layer that computes anything else is left as it is.

    Args:
        example_inputs: a tuple of the model's arguments, a dict of its keywords, or one tensor.
            If given, outputs and gradients are compared, and a mismatch leaves the model as it was.
        backend: "auto", "triton" or "reference".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_backend(backend)
    before = {module: type(module) for module in model.modules()}
    try:
        unpatch(model)
        classes, summary = _choose(model, backend)
        mismatch = None if example_inputs is None else _verify(model, classes, example_inputs)
    except BaseException:
        _assign(before)
        raise
    if mismatch:
        _assign(before)
        reason = f"the patched model differs on the example: {mismatch}"
        logger.warning("nothing was patched: %s", reason)
        return PatchSummary(
            left=dict.fromkeys(summary.replaced, reason) | summary.left, verified=False
        )
    _assign(classes)
    summary.verified = None if example_inputs is None else True
    return summary


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    _assign({module: original_class(module) for module in model.modules()})
