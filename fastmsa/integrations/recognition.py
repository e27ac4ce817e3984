"""Decides whether a module computes what `layers` does: by structure, by its code, and by trial."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.functional.backend import autocasting
from fastmsa.integrations import layers
from fastmsa.integrations.comparison import difference, observe
from fastmsa.integrations.inspection import (
    OnlySmoothOperations,
    Record,
    Unfamiliar,
    check_code,
    forward_code,
    has_global_hooks,
    is_intercepted,
    record,
)

ENCODER, CROSS, HYPER = "self-attention layers", "cross-attention layers", "hyper-modality layer"
_TRIAL_LENGTHS = {ENCODER: (13,), CROSS: (13, 5), HYPER: (5, 7, 3, 5)}
_TRIAL_TOLERANCE = 1e-9  # in float64; GELU's tanh approximation is off by 1e-4


@dataclass(frozen=True)
class Plan:
    """How a module is called, and what it consisted of when it was recognised.

    Attributes:
        inputs: the names of `forward`'s tensors.
        flag: the name of the argument that asks an encoder for every layer's result.
        records: one for each of the module's `modules()`.
    """

    kind: str
    width: int
    inputs: tuple[str, ...]
    flag: str | None
    records: tuple[Record, ...]

    def accept(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Tensor], bool] | None:
        """A call's tensors and flag; None for a kind of call that was not tried."""
        names = [*self.inputs, self.flag] if self.flag else list(self.inputs)
        if len(args) > len(names) or any(name not in names[len(args) :] for name in kwargs):
            return None
        given: dict[Any, Any] = dict(zip(names, args, strict=False)) | kwargs
        inputs, flag = [given.get(name) for name in self.inputs], given.get(self.flag, False)
        tensors = [x for x in inputs if isinstance(x, Tensor) and x.ndim == 3 and x.numel() > 0]
        if len(tensors) < len(inputs) or not isinstance(flag, bool):
            return None
        first = tensors[0]
        for x in tensors:
            if (x.shape[0], x.shape[2]) != (first.shape[0], self.width):
                return None
            if x.dtype != first.dtype and not autocasting(x):
                return None
        if self.kind == HYPER and tensors[-1].shape != first.shape:
            return None
        return tensors, flag

    def holds(self, module: nn.Module) -> bool:
        """Whether `module` is as it was when recognised, with no hook and no active dropout."""
        parts = list(module.modules())
        if len(parts) != len(self.records) or has_global_hooks():
            return False
        for part, (cls, code, children, settings) in zip(parts, self.records, strict=True):
            # Hooks on the module itself run as ever, around its forward.
            if part is not module and (type(part) is not cls or is_intercepted(part)):
                return False
            if not torch.compiler.is_compiling() and forward_code(cls) is not code:
                return False
            if tuple(part._modules) != children:
                return False
            if isinstance(part, nn.Dropout) and part.p > 0 and (part.training or module.training):
                return False
            for name, value in settings:
                now = getattr(part, name, None)
                if isinstance(now, Tensor) or now != value:
                    return False
        return True

    def run(
        self, module: nn.Module, inputs: list[Tensor], flag: bool, rows: int | None, backend: str
    ) -> Any:
        if self.kind == HYPER:
            return layers.hyper(module, inputs, backend)
        if self.kind == CROSS:
            return layers.cross(module, inputs[0], inputs[1], rows, backend)
        states = layers.encode(module, inputs[0], None if flag else rows, backend)
        return states if flag else states[-1]


def _is_hyper(module: nn.Module) -> bool:
    return hasattr(getattr(module, "fn", None), "to_k_ta")


def is_candidate(module: nn.Module) -> bool:
    """Whether `module` resembles a hyper-modality layer, or a stack of ALMT's other layers."""
    stack = getattr(module, "layers", None)
    if not isinstance(stack, nn.ModuleList):
        return _is_hyper(module)
    blocks = [block for layer in stack for block in layer.children()]
    return any(hasattr(getattr(block, "fn", None), "to_k") for block in blocks)


def _check_structure(module: Any) -> int:
    """Returns the width."""
    try:
        if _is_hyper(module):
            found = [layers.hyper_parts(module)]
        else:
            found = [layers.transformer_parts(layer) for layer in module.layers]
    except (AttributeError, TypeError, ValueError) as error:
        raise Unfamiliar(f"its layers are not laid out as ALMT's: {error}") from None
    names = {part: name for name, part in module.named_modules()}
    used: set[nn.Parameter] = set()
    for parts in found:
        projections, norms = zip(*parts.inputs, strict=True)
        for cls, group, biased in (
            (nn.Linear, projections, False),
            (nn.Linear, (parts.out, *parts.mlp), True),
            (nn.LayerNorm, (*norms, parts.last_norm), True),
        ):
            for part in group:
                if type(part) is not cls:
                    raise Unfamiliar(f"{names.get(part, part)} is not a plain {cls.__name__}")
                if (part.bias is not None) != biased:
                    raise Unfamiliar(f"{names[part]} has {'no' if biased else 'a'} bias")
                used.update(part.parameters())
        if any(norm.eps != parts.last_norm.eps for norm in norms):
            raise Unfamiliar("the norms of one layer differ in eps")
    for name, parameter in module.named_parameters():
        if parameter not in used:
            raise Unfamiliar(f"it has a further parameter, {name}")
        if type(parameter) is not nn.Parameter:
            raise Unfamiliar(f"{name} is a {type(parameter).__name__}, not a plain parameter")
    return found[0].out.out_features


def _read_signature(module: nn.Module) -> tuple[str, tuple[str, ...], str | None, list[str]]:
    """The kind, the tensors' names, the flag's name and all optional arguments' names."""
    arguments = inspect.signature(module.forward).parameters.values()
    named = [a for a in arguments if a.kind == a.POSITIONAL_OR_KEYWORD]
    inputs = tuple(a.name for a in named if a.default is a.empty)
    options = [a for a in named if a.default is not a.empty]
    kind = HYPER if _is_hyper(module) else ENCODER if len(inputs) == 1 else CROSS
    if kind == HYPER and not named:  # forward(*inputs)
        inputs = ("the text", "the audio", "the vision", "the state")
    if len(inputs) != len(_TRIAL_LENGTHS[kind]):
        raise Unfamiliar(f"its forward takes other arguments: {', '.join(inputs)}")
    flagged = kind == ENCODER and options and options[0].default is False
    return kind, inputs, options[0].name if flagged else None, [a.name for a in options]


def _trials(module: nn.Module, plan: Plan) -> Iterator[str]:
    """What differs in each mode, on a float64 copy. Random weights expose any swap of two."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0) -> nn.Parameter:
        return nn.Parameter(torch.randn(shape, generator=generator).double() * scale)

    weights = {
        id(weight): random(*weight.shape, scale=weight[0].numel() ** -0.5)
        for weight in module.parameters()
    }
    twin = copy.deepcopy(module, weights)  # the memo puts the random weights in place
    inputs: list[Tensor] = [random(2, length, plan.width) for length in _TRIAL_LENGTHS[plan.kind]]
    leaves = dict(zip(plan.inputs, inputs, strict=True)) | dict(twin.named_parameters())
    operations = OnlySmoothOperations()

    def compare(flag: bool) -> str | None:
        def original() -> Any:
            with operations:
                return twin(*inputs, *[flag] * bool(plan.flag))

        found = observe(lambda: plan.run(twin, inputs, flag, None, "reference"), leaves)
        return difference(observe(original, leaves), found, _TRIAL_TOLERANCE)

    for mode in ("evaluation", "training"):
        for part in twin.train(mode == "training").modules():
            if isinstance(part, nn.Dropout) and part.training:
                part.p = 0.0  # in training with dropout, the original code runs
        for flag in (False, True) if plan.flag else (False,):
            if mismatch := compare(flag):
                yield f"it computes something else in {mode}: {mismatch}"
    if operations.others:
        yield f"it uses {operations.others[0]}, which ALMT's layers do not"


_passed: set[Plan] = set()  # equal layers, and copies of a model, are tried once


def recognise(module: nn.Module) -> Plan:
    """The plan for a candidate. Raises `Unfamiliar` with the reason if there is none."""
    width = _check_structure(module)
    records = {name: record(name or "it", part) for name, part in module.named_modules()}
    kind, inputs, flag, options = _read_signature(module)
    plan = Plan(kind, width, inputs, flag, tuple(records.values()))
    if plan in _passed:
        return plan
    for name, part in records.items():
        check_code(name or "it", part, [] if name else options)
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.device("cpu"):
            mismatch = next(_trials(module, plan), None)
    except Exception as error:  # other people's code can raise anything
        raise Unfamiliar(f"a trial in float64 failed: {type(error).__name__}: {error}") from error
    if mismatch:
        raise Unfamiliar(mismatch)
    _passed.add(plan)
    return plan
