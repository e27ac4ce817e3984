"""Subclasses that take a module's place. Only `__class__` changes, so all its state stays as it is.

A replaced `forward` on the instance would stay bound to the first module in any shallow copy.
"""

import functools
import logging
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.integrations.call_sites import RETURNED, SLICED, CallSites, find_call_sites
from fastmsa.integrations.inspection import (
    Unfamiliar,
    forward_code,
    has_global_hooks,
    is_intercepted,
)
from fastmsa.integrations.recognition import Plan, recognise

logger = logging.getLogger("fastmsa")


class PendingRows:
    """A stack's result before its subscript is known. It never gets a name in the caller."""

    def __init__(self, compute: Callable[[int | None], Tensor]) -> None:
        self.compute = compute

    def __getitem__(self, index: tuple[Any, ...]) -> Tensor:
        rows = index[1]
        if isinstance(rows, slice):
            start, stop = 0 if rows.start is None else rows.start, rows.stop
        else:
            start, stop = rows, rows + 1
        # A negative bound counts from the end, and so needs every row.
        leading = isinstance(start, int) and isinstance(stop, int) and 0 <= start < stop
        return self.compute(stop if leading and not isinstance(rows, bool) else None)[index]


def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _call_for_slicing(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `module` for a caller that subscripts the result at once. Hooks see every row."""
    if not isinstance(module, nn.Module) or is_intercepted(module) or has_global_hooks():
        return module(*args, **kwargs)
    if type(module) is nn.Sequential and len(module) > 0 and len(args) == 1 and not kwargs:
        *stages, last = module
        x = args[0]
        for stage in stages:
            x = stage(x)
        return _call_for_slicing(last, x)
    if hasattr(type(module), "_fastmsa_pending"):
        return type(module)._fastmsa_pending(module, *args, **kwargs)  # type: ignore[attr-defined]
    return module(*args, **kwargs)


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get("_fastmsa_original", type(module))


def _subclass(original: type[nn.Module], forward: Any, pending: Any, reduce: Any) -> Any:
    namespace = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce,
        "forward": functools.wraps(original.forward)(forward),
        "_fastmsa_pending": pending,
        "_fastmsa_original": original,
    }
    return type(original.__name__, (original,), namespace)


@functools.cache
def layer_class(plan: Plan, backend: str) -> type[nn.Module]:
    """Runs `plan`, or the original code for any call or state that the plan does not cover."""
    original = plan.records[0].cls

    def pending(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        accepted = plan.accept(args, kwargs)
        if accepted is None or not plan.holds(self):
            return original.forward(self, *args, **kwargs)
        return PendingRows(lambda rows: plan.run(self, *accepted, rows, backend))

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = pending(self, *args, **kwargs)
        return result.compute(None) if isinstance(result, PendingRows) else result

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _restore_layer, (original, self.__getstate__(), backend)

    return _subclass(original, forward, pending, reduce)


def _restore_layer(original: type[nn.Module], state: Any, backend: str) -> nn.Module:
    """A layer is recognised anew, since its code may have changed since it was pickled."""
    module = original.__new__(original)
    module.__setstate__(state)
    try:
        module.__class__ = layer_class(recognise(module), backend)
    except Unfamiliar as reason:
        logger.warning("the copy of a patched %s is not patched: %s", original.__name__, reason)
    return module


def call_sites(cls: type[nn.Module]) -> CallSites | None:
    code = forward_code(cls)
    return None if code is None else find_call_sites(code, code.co_filename)


def caller_class(original: type[nn.Module]) -> type[nn.Module]:
    """Runs the same `forward`, and tells the modules that it calls which rows it reads."""
    return _caller_class(original, forward_code(original))  # type: ignore[arg-type]


@functools.cache
def _caller_class(original: type[nn.Module], code: CodeType | None) -> type[nn.Module]:
    sites = call_sites(original)
    if sites is None:
        return original
    rerouted = sites.function(original.forward)

    def method(returned: Any) -> Any:
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and forward_code(original) is not code:
                return original.forward(self, *args, **kwargs)  # it was reloaded or replaced
            return rerouted(
                self, *args, **kwargs, **{SLICED: _call_for_slicing, RETURNED: returned}
            )

        return forward

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _new_caller, (original,), self.__getstate__()

    return _subclass(original, method(_call), method(_call_for_slicing), reduce)


def _new_caller(original: type[nn.Module]) -> nn.Module:
    return original.__new__(caller_class(original))
