"""Autograd and `torch.compile` wrappers over the kernels' launchers.

A launcher module in `fastmsa.kernels` has three functions:

    allocate(inputs, ints) -> results          what `forward` fills; None where nothing is needed
    forward(inputs, results, ints, floats)
    backward(grads, inputs, results, needs, ints, floats) -> a gradient or None per input

The first `outputs(inputs)` results are differentiable; the others are kept for backward.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

type Tensors = Sequence[Tensor | None]

# Operators take no dtype lists, so a dtype travels among the integers as its place here.
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _launchers(name: str) -> ModuleType:
    return import_module(f"fastmsa.kernels.{name}")


def _forward(name: str, inputs: Tensors, ints: Sequence[int], floats: Sequence[float]) -> Any:
    launchers = _launchers(name)
    results = launchers.allocate(inputs, ints)
    launchers.forward(inputs, results, ints, floats)
    return results


def _remember(ctx: Any, name: str, inputs: Tensors, results: Any, ints: Any, floats: Any) -> None:
    ctx.launchers, ctx.options, ctx.count = name, (ints, floats), len(inputs)
    ctx.outputs = _launchers(name).outputs(inputs)
    ctx.save_for_backward(*inputs, *results)
    ctx.mark_non_differentiable(*[r for r in results[ctx.outputs :] if r is not None])
    ctx.set_materialize_grads(False)


def _recall(ctx: Any, grads: Tensors) -> tuple[list[Tensor], Tensors, Tensors]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the Triton kernels have no second derivative (create_graph=True); "
            "use backend='reference'"
        )
    saved = ctx.saved_tensors
    inputs, results = saved[: ctx.count], saved[ctx.count :]
    filled = [
        result.new_zeros(result.shape) if grad is None else grad
        for grad, result in zip(grads[: ctx.outputs], results, strict=False)
    ]
    return filled, inputs, results


class FusedFunction(torch.autograd.Function):
    """The eager wrapper: it costs a fraction of a custom operator's dispatch."""

    @staticmethod
    def forward(ctx: Any, name: str, ints: Any, floats: Any, *inputs: Tensor | None) -> Any:
        results = _forward(name, inputs, ints, floats)
        _remember(ctx, name, inputs, results, ints, floats)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        backward = _launchers(ctx.launchers).backward
        needs = ctx.needs_input_grad[3:]
        found = backward(*_recall(ctx, grads), needs, *ctx.options)
        return None, None, None, *[g if n else None for g, n in zip(found, needs, strict=True)]


def _filled(tensors: Any) -> list[Tensor]:
    """An operator's lists cannot hold None, so a tensor of shape (0,) stands in for it."""
    return [tensors[0].new_empty(0) if tensor is None else tensor for tensor in tensors]


def _optional(tensors: Any) -> list[Tensor | None]:
    return [None if tensor.ndim == 1 and tensor.shape[0] == 0 else tensor for tensor in tensors]


def _register(name: str) -> None:
    """Registers `torch.ops.fastmsa.<name>` and `<name>_backward`, for compile and export."""

    @torch.library.custom_op(
        f"fastmsa::{name}",
        mutates_args=(),
        schema="(Tensor[] inputs, SymInt[] ints, float[] floats) -> Tensor[]",
    )
    def forward(inputs: Tensors, ints: Sequence[int], floats: Sequence[float]) -> list[Tensor]:
        return _filled(_forward(name, _optional(inputs), ints, floats))

    @forward.register_fake
    def _(inputs: Tensors, ints: Sequence[int], floats: Sequence[float]) -> list[Tensor]:
        return _filled(_launchers(name).allocate(_optional(inputs), ints))

    @torch.library.custom_op(
        f"fastmsa::{name}_backward",
        mutates_args=(),
        schema="(Tensor[] grads, Tensor[] inputs, Tensor[] results, int[] needs, "
        "SymInt[] ints, float[] floats) -> Tensor[]",
    )
    def backward(grads: Any, inputs: Any, results: Any, needs: Any, ints: Any, floats: Any) -> Any:
        saved = _optional(inputs), _optional(results)
        found = _launchers(name).backward(grads, *saved, needs, ints, floats)
        taken = {grad.untyped_storage().data_ptr() for grad in grads}
        wanted = []
        for grad, x, need in zip(found, inputs, needs, strict=True):
            if need:  # Results must be laid out as the fake below says, and share no memory.
                shared = grad.untyped_storage().data_ptr() in taken
                taken.add(grad.untyped_storage().data_ptr())
                fits = grad.is_contiguous() and grad.dtype == x.dtype and not shared
                wanted.append(grad if fits else x.new_empty(x.shape).copy_(grad))
        return wanted

    @backward.register_fake
    def _(grads: Any, inputs: Any, results: Any, needs: Any, ints: Any, floats: Any) -> Any:
        return [x.new_empty(x.shape) for x, need in zip(inputs, needs, strict=True) if need]

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        tensors, ints, floats = inputs
        _remember(ctx, name, tensors, output, ints, floats)

    def differentiate(ctx: Any, grads: Tensors) -> Any:
        needs = [int(need) for need in ctx.needs_input_grad[0]]
        found = iter(backward(*_recall(ctx, grads), needs, *ctx.options))
        return [next(found) if need else None for need in needs], None, None

    forward.register_autograd(differentiate, setup_context=setup_context)


OPERATORS = ("arrange", "attention", "encoder_layer", "exchange", "feed_forward", "linears")
for _name in OPERATORS:
    _register(_name)


def fused(name: str, inputs: Tensors, ints: Sequence[int], floats: Sequence[float]) -> Any:
    """Runs the kernels of `fastmsa.kernels.<name>`, differentiably. Neither list may be empty."""
    if torch.compiler.is_compiling():
        return getattr(torch.ops.fastmsa, name)(_filled(inputs), list(ints), list(floats))
    return FusedFunction.apply(name, ints, floats, *inputs)
