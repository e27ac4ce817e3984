"""Launchers for `h = out(attended) + residual; y = h + down(gelu(up(norm(h))))`.

Inputs: attended, residual, then weight and bias of out, norm, up and down. Ints: the dtype.
Floats: LayerNorm's epsilon. Results: y, h, norm(h), and the MLP's middle before and after GELU.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastmsa.functional.fused import DTYPES
from fastmsa.kernels.projection import Stage, branches, grouped, norm_sums, project, row_block
from fastmsa.kernels.reduction import Reductions


def outputs(inputs: Sequence[Any]) -> int:
    return 1


def allocate(inputs: Sequence[Any], ints: Sequence[int]) -> list[Tensor]:
    *rows, width = inputs[1].shape
    widths = [width] * 3 + [inputs[6].shape[-2]] * 2
    return [inputs[1].new_empty((*rows, w), dtype=DTYPES[ints[0]]) for w in widths]


def _row_block(y: Tensor) -> int:
    return min(row_block(y.shape[0] * y.shape[1], y.shape[2], y.dtype), 32)  # more would spill


def forward(inputs: Sequence[Any], results: Sequence[Any], ints: Any, floats: Any) -> None:
    attended, residual, out, out_bias, scale, shift, up, up_bias, down, down_bias = inputs
    attended, residual, y, h, normed, middle, activated = [
        grouped(t, out) for t in (attended, residual, *results)
    ]
    stages = [
        Stage(attended, branches(out), h, bias=out_bias, residual=residual),
        Stage(h, branches(up), middle, None, scale, shift, normed, up_bias, activated=activated),
        Stage(activated, branches(down), y, bias=down_bias, residual=h),
    ]
    project(stages, y.dtype, _row_block(y), floats[0], chained=True)


def backward(
    grads: Any, inputs: Sequence[Any], results: Any, needs: Any, ints: Any, floats: Any
) -> list[Any]:
    attended, _, out, out_bias, scale, _, up, up_bias, down, down_bias = inputs
    grad, attended, y, h, normed, middle, activated = [
        grouped(t, out) for t in (grads[0], attended, *results)
    ]
    d_middle, d_h, d_attended = [t.new_empty(t.shape) for t in (middle, h, attended)]
    sums = norm_sums(h, h.shape[0], _row_block(y))
    stages = [
        Stage(grad, branches(down).mT, d_middle, gelu_input=middle),
        Stage(
            d_middle, branches(up).mT, d_h, scale=scale, norm_input=h, norm_sums=sums, residual=grad
        ),
        Stage(d_h, branches(out).mT, d_attended),
    ]
    project(stages, y.dtype, _row_block(y), floats[0], chained=True)

    reductions = Reductions(y.dtype)

    def linear(weight: Tensor, bias: Tensor | None, grad: Tensor, x: Tensor) -> list[Any]:
        d_bias = None if bias is None else reductions.column_sums(bias, grad)
        return [reductions.weight(weight, grad, x), d_bias]

    found = [d_attended.view(inputs[0].shape), d_h.view(inputs[1].shape)]
    if not any(needs[2:]):
        return found + [None] * 8
    found += [*linear(out, out_bias, d_h, attended), *reductions.norm(scale, sums)]
    found += linear(up, up_bias, d_middle, normed) + linear(down, down_bias, grad, activated)
    reductions.run()
    return found
