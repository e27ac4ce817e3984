"""Launchers for one BERT layer over packed rows. Its large matrix products are torch's.

Inputs: the rows at the residual's precision and at the products', offsets that cover every row,
dropout's seeds, then `Parameters`. Ints: the heads and the longest sequence. Floats: dropout of
the attention weights, then epsilon and dropout of each norm. Results: `Results`, then `Weights`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmsa.functional.backend import wide
from fastmsa.kernels import attention
from fastmsa.kernels.add_norm import AddNorm
from fastmsa.kernels.reduction import Reductions

FIRST_PARAMETER = 4


class Parameters(NamedTuple):
    """Weight and bias of each part in turn."""

    qkv: Sequence[Tensor]
    rest: Sequence[Tensor]  # of out, up and down
    norms: Sequence[Tensor]

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> "Parameters":
        return cls(inputs[4:10], inputs[10:16], inputs[16:20])


class Results(NamedTuple):
    y: Tensor
    narrow: Tensor
    qkv: Tensor
    attended: Tensor
    logsumexp: Tensor
    first_total: Tensor
    normed: Tensor
    middle: Tensor
    activated: Tensor
    second_total: Tensor


class Weights(NamedTuple):
    """The linear maps in the products' dtype, with query, key and value as one."""

    qkv: Tensor
    qkv_bias: Tensor
    out: Tensor
    out_bias: Tensor
    up: Tensor
    up_bias: Tensor
    down: Tensor
    down_bias: Tensor


def outputs(inputs: Sequence[Any]) -> int:
    return 2


def allocate(inputs: Sequence[Any], ints: Sequence[int]) -> list[Tensor | None]:
    (hidden, x), given = inputs[:2], Parameters.of(inputs)
    rows, width = x.shape
    inner, middle, exact = given.qkv[0].shape[0], given.rest[2].shape[0], wide(x.dtype)

    def new(columns: int, dtype: torch.dtype = x.dtype) -> Tensor:
        return x.new_empty((rows, columns), dtype=dtype)

    results = [new(width, hidden.dtype), new(width), new(3 * inner), new(inner)]
    results += [x.new_empty((1, ints[0], rows), dtype=exact), new(width, exact), new(width)]
    results += [new(middle), new(middle), new(width, exact)]
    copies = [None if t.dtype == x.dtype else x.new_empty(t.shape) for t in given.rest]
    return [*results, x.new_empty((3 * inner, width)), x.new_empty(3 * inner), *copies]


def _unpack(
    inputs: Sequence[Any], results: Sequence[Any], floats: Any
) -> tuple[Results, Weights, AddNorm, AddNorm]:
    given, count = Parameters.of(inputs), len(Results._fields)
    saved, (qkv, qkv_bias, *copies) = Results._make(results[:count]), results[count:]
    rest = [t if copy is None else copy for t, copy in zip(given.rest, copies, strict=True)]
    seeds = [None] * 3 if inputs[3] is None else inputs[3]
    norms = [t.contiguous() for t in given.norms]
    first = AddNorm._make([*norms[:2], *floats[1:3], seeds[1], saved.first_total])
    second = AddNorm._make([*norms[2:], *floats[3:5], seeds[2], saved.second_total])
    return saved, Weights(qkv, qkv_bias, *rest), first, second


def _thirds(weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The joined map's parts, in the order of `Parameters.qkv`."""
    return [t for pair in zip(weight.chunk(3), bias.chunk(3), strict=True) for t in pair]


def _heads(qkv: Tensor, heads: int) -> Sequence[Tensor]:
    return qkv.view(1, qkv.shape[0], 3, heads, -1).unbind(2)


def _attention(inputs: Sequence[Any], saved: Results, ints: Any, floats: Any) -> tuple[Any, ...]:
    """The arguments of the attention's launchers."""
    q, k, v = _heads(saved.qkv, ints[0])
    seed = inputs[3][0] if floats[0] else None
    given = [q, *[None] * 5, inputs[2], seed, k, v, None, None]
    return given, [saved.attended[None], None, None, None, saved.logsumexp], ints, floats


def forward(inputs: Sequence[Any], results: Sequence[Any], ints: Any, floats: Any) -> None:
    (hidden, x), given = inputs[:2], Parameters.of(inputs)
    saved, weights, first, second = _unpack(inputs, results, floats)
    targets = *_thirds(weights.qkv, weights.qkv_bias), *weights[2:]
    pairs = zip(targets, [*given.qkv, *given.rest], strict=True)
    copies, sources = zip(*[(copy, t) for copy, t in pairs if copy is not t], strict=True)
    torch._foreach_copy_(copies, sources)

    torch.addmm(weights.qkv_bias, x, weights.qkv.T, out=saved.qkv)
    attention.forward(*_attention(inputs, saved, ints, floats))
    branch, residual = x.new_empty(x.shape), hidden.new_empty(hidden.shape)
    torch.addmm(weights.out_bias, saved.attended, weights.out.T, out=branch)
    first.forward(branch, hidden, residual, saved.normed)
    torch.addmm(weights.up_bias, saved.normed, weights.up.T, out=saved.middle)
    torch.ops.aten.gelu.out(saved.middle, out=saved.activated)
    torch.addmm(weights.down_bias, saved.activated, weights.down.T, out=branch)
    second.forward(branch, residual, saved.y, saved.narrow)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` in `dtype`, whatever autocast says. Only cuBLAS widens as it writes."""
    if a.is_cuda and a.dtype != dtype:
        return torch.mm(a, b, out_dtype=dtype)
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
    return torch.mm(a.to(dtype), b.to(dtype), out=out)


def backward(
    grads: Any, inputs: Sequence[Any], results: Any, needs: Any, ints: Any, floats: Any
) -> list[Any]:
    x, trains = inputs[1], any(needs[FIRST_PARAMETER:])
    saved, weights, first, second = _unpack(inputs, results, floats)
    reductions = Reductions(x.dtype)
    linears: list[Tensor] = []

    def undo(grad: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        """The gradient of a linear map's input. Its parameters' go to the front of `linears`."""
        if trains:
            d_weight = _product(grad.T, x, wide(x.dtype))
            linears[:0] = d_weight, reductions.column_sums(d_weight[:, 0], grad[None])
        return _product(grad, weight, x.dtype)

    d_down, d_residual, second_sums = second.backward(*grads)
    d_up = torch.ops.aten.gelu_backward(undo(d_down, weights.down, saved.activated), saved.middle)
    d_out, d_hidden, first_sums = first.backward(d_residual, undo(d_up, weights.up, saved.normed))
    d_attended, d_qkv = undo(d_out, weights.out, saved.attended), torch.empty_like(saved.qkv)
    arguments = _attention(inputs, saved, ints, floats)
    attention.backward_into(_heads(d_qkv, ints[0]), d_attended[None], *arguments)
    found = [d_hidden, undo(d_qkv, weights.qkv, x), None, None]
    if not trains:
        return found + [None] * len(needs[FIRST_PARAMETER:])
    found += [*_thirds(*linears[:2]), *linears[2:], *reductions.norm(first.scale, first_sums)]
    found += reductions.norm(second.scale, second_sums)
    reductions.run()
    return found
