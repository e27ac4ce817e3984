"""What a trial on random inputs cannot show: hooks, settings, branches and rarely active code."""

import dis
import inspect
from collections.abc import Collection, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as module_file
from torch.overrides import TorchFunctionMode
from torch.utils.module_tracker import ModuleTracker


class Unfamiliar(Exception):
    """The reason why a module is left as it is."""


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` may do anything other than run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
    )


def has_global_hooks() -> bool:
    """Those of torch's FLOP counter do not count: they only note which module is running."""
    hooks = [
        *module_file._global_forward_hooks.values(),
        *module_file._global_forward_pre_hooks.values(),
        *module_file._global_backward_hooks.values(),
        *module_file._global_backward_pre_hooks.values(),
    ]
    return any(type(getattr(hook, "__self__", None)) is not ModuleTracker for hook in hooks)


def forward_code(cls: type[nn.Module]) -> CodeType | None:
    return getattr(cls.forward, "__code__", None)


class Record(NamedTuple):
    """All that decides a module's behaviour, apart from its children's and its weights."""

    cls: type[nn.Module]
    code: CodeType | None
    children: tuple[str, ...]
    settings: tuple[tuple[str, Any], ...]


_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | FunctionType | BuiltinFunctionType | None)


def record(name: str, module: nn.Module) -> Record:
    if is_intercepted(module):
        raise Unfamiliar(f"{name} has a hook or a replaced forward")
    settings = {key: value for key, value in vars(module).items() if key not in _TORCH_ATTRIBUTES}
    settings |= {key: None for key, value in module._parameters.items() if value is None}
    for key, value in (settings | module._buffers).items():
        if not _is_constant(value):
            raise Unfamiliar(f"{name} holds state of its own, {key}")
    cls = type(module)
    return Record(cls, forward_code(cls), tuple(module._modules), tuple(settings.items()))


def _functions(part: Record) -> Iterator[CodeType]:
    """The code of `forward` and of the helpers that it names."""
    cls, seen = part.cls, set()
    pending = [cls.forward, *dict(part.settings).values()]
    while pending:
        function = pending.pop()
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if function.__globals__.get("__name__", "").partition(".")[0] in ("torch", "einops"):
            continue
        pending += inspect.getclosurevars(function).nonlocals.values()
        codes = [function.__code__]
        for code in codes:
            yield code
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            for name in code.co_names:
                pending += [getattr(base, name, None) for base in cls.__mro__]
                pending.append(function.__globals__.get(name))


_NAMING = frozenset(dis.hasname + dis.haslocal + dis.hasfree)
_BUILDERS = ("all", "any", "list", "set", "tuple")  # Python tests for these to inline a generator


def _names(step: dis.Instruction) -> tuple[str, ...]:
    if step.opcode not in _NAMING:
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _conditions(code: CodeType) -> Iterator[set[str]]:
    """The variables and attributes that each branch depends on. Bytecode needs no source file."""
    instructions = list(dis.get_instructions(code))
    for index, jump in enumerate(instructions):
        if "JUMP_IF" not in jump.opname:
            continue
        names: set[str] = set()
        pushed = 0
        for step in reversed(instructions[:index]):
            names.update(_names(step))
            pushed += 0 if step.opname == "COPY" else dis.stack_effect(step.opcode, step.arg)
            if pushed > 0:
                break
        yield names.difference(_BUILDERS)


def check_code(name: str, part: Record, options: Collection[str]) -> None:
    """Refuses code that stores anything, or whose path may depend on its input.

    A branch may read the mode and `forward`'s `options`, which are tried in every value that is
    taken over, and the settings, which are compared on each call.
    """
    fixed = {"self", "training", *dict(part.settings)}
    for code in _functions(part):
        if hidden := {"max", "min", "random"}.intersection(code.co_names):  # branches in disguise
            raise Unfamiliar(f"{name} uses {min(hidden)}, which ALMT's layers do not")
        stored: set[str] = set()
        for step in dis.get_instructions(code):
            if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"):
                raise Unfamiliar(f"{name} stores a value while it runs")
            if step.opname.startswith("STORE_"):
                stored.update(_names(step))
        # A local variable may have a setting's name.
        allowed = fixed.difference({*code.co_varnames, *code.co_freevars} - {"self"})
        allowed |= set(options) - stored if code is part.code else set()
        for names in _conditions(code):
            if unknown := names - allowed:
                raise Unfamiliar(f"{name} has a branch that depends on {min(unknown)}")


class OnlySmoothOperations(TorchFunctionMode):
    """Notes operations such as a clamp, a mask or a slice, which may act on rare inputs only."""

    ALLOWED = frozenset(
        name
        for names in (
            "linear layer_norm gelu softmax dropout scaled_dot_product_attention",
            "einsum matmul bmm add add_ mul mul_ div div_ get size dim",
            "view view_as reshape reshape_as flatten unflatten permute transpose swapaxes",
            "movedim contiguous clone",
        )
        for name in names.split()
    )

    def __init__(self) -> None:
        super().__init__()
        self.others: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", repr(func))
        if name not in self.ALLOWED and name.strip("_") not in self.ALLOWED:
            self.others.append(name)
        return func(*args, **(kwargs or {}))
