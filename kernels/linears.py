"""Launchers for independent `linear(norm(x))` projections.

Inputs: x, weight, bias, scale, shift and mask of each projection in turn. Ints: the dtype.
Floats: LayerNorm's epsilon. Results: every projection's output, then every normalised input.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

from torch import Tensor

from fastmsa.functional.fused import DTYPES
from fastmsa.kernels.launch import blocks
from fastmsa.kernels.projection import Stage, branches, grouped, norm_sums, project, row_block
from fastmsa.kernels.reduction import Reductions

FIELDS = 6


def outputs(inputs: Sequence[Any]) -> int:
    return len(inputs) // FIELDS


def allocate(inputs: Sequence[Any], ints: Sequence[int]) -> list[Tensor | None]:
    dtype = DTYPES[ints[0]]
    ys, normed = [], []
    for x, weight, _, scale, _, _ in batched(inputs, FIELDS):
        rows = (*weight.shape[:-2], *x.shape[weight.ndim - 2 : -1])
        ys.append(x.new_empty((*rows, weight.shape[-2]), dtype=dtype))
        normed.append(None if scale is None else x.new_empty((*rows, x.shape[-1]), dtype=dtype))
    return ys + normed


def _row_block(inputs: Sequence[Any], results: Sequence[Any], backward: bool) -> int:
    """A row counts once for each program that shares its columns."""
    rows = widest = 0
    for (x, _, _, scale, _, _), y in zip(batched(inputs, FIELDS), results, strict=False):
        shares = blocks((x if backward else y).shape[-1], 64)
        rows += y.shape[:-1].numel() * (1 if backward and scale is not None else shares)
        widest = max(widest, 0 if scale is None else scale.shape[-1])
    return row_block(rows, widest, results[0].dtype)


def forward(inputs: Sequence[Any], results: Sequence[Any], ints: Any, floats: Any) -> None:
    stages = []
    for i, (x, weight, bias, scale, shift, mask) in enumerate(batched(inputs, FIELDS)):
        x, y, normed = grouped(x, weight), grouped(results[i], weight), results[outputs(inputs) + i]
        stages.append(Stage(x, branches(weight), y, mask, scale, shift, normed, bias))
    project(stages, results[0].dtype, _row_block(inputs, results, backward=False), floats[0])


def backward(
    grads: Any, inputs: Sequence[Any], results: Any, needs: Any, ints: Any, floats: Any
) -> list[Any]:
    dtype, block_m = results[0].dtype, _row_block(inputs, results, backward=True)
    found: list[Any] = []
    stages, reductions = [], Reductions(dtype)
    for i, (given, weight, bias, scale, _, mask) in enumerate(batched(inputs, FIELDS)):
        need_x, need_weight, need_bias = needs[FIELDS * i : FIELDS * i + 3]
        x, grad = grouped(given, weight), grouped(grads[i], weight)
        normed = grouped(results[outputs(inputs) + i], weight)
        d_x = d_weight = d_bias = d_scale = d_shift = None
        if need_x or scale is not None:
            d_x = x.new_empty((*grads[i].shape[:-1], x.shape[2]))
            stage = Stage(grad, branches(weight).mT, grouped(d_x, weight), mask)
            if scale is not None:
                sums = norm_sums(x, grad.shape[0], block_m)
                stage = stage._replace(scale=scale, norm_input=x, norm_sums=sums)
                d_scale, d_shift = reductions.norm(scale, sums)
            stages.append(stage)
        if need_weight:
            d_weight = reductions.weight(weight, grad, x if scale is None else normed, mask)
        if need_bias:
            d_bias = reductions.column_sums(bias, grad)
        found += [d_x, d_weight, d_bias, d_scale, d_shift, None]
    project(stages, dtype, block_m, floats[0])
    reductions.run()
    for i in range(0, len(inputs), FIELDS):
        if needs[i] and found[i].shape != inputs[i].shape:  # one x served every branch
            found[i] = found[i].sum(0, keepdim=True)
    return found
