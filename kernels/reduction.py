"""Parameters' gradients: sums over all rows, many to a launch, in a fixed order, no atomics."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmsa.functional.backend import wide
from fastmsa.kernels.launch import (
    arithmetic,
    blocks,
    constant,
    dense,
    launch,
    opaque,
    view,
    widened,
)
from fastmsa.kernels.tiles import dot, indices, inline, is_real, load_tile, reveal, span, store_tile

ROWS_PER_PROGRAM = 1024  # beyond this, programs share the rows and a second launch adds their parts
MAX_PARTS = 64
STAGES = tl.constexpr(4)


class Job(NamedTuple):
    """`out[g, part] = grad[g].T @ x[g]` over a part of the rows; with no `x`, their column sums."""

    grad: Any
    x: Any
    mask: Any
    out: Any
    rows: Any
    parts: Any
    first_program: Any
    programs: Any
    N: Any
    K: Any


@inline
def _reduce_if_mine(job: Job, BLOCK: tl.constexpr, STEP: tl.constexpr, MATH: tl.constexpr) -> None:
    program = tl.program_id(0) - reveal(job.first_program)
    if (program >= 0) & (program < reveal(job.programs)):
        ACROSS: tl.constexpr = (job.K + BLOCK - 1) // BLOCK
        DOWN: tl.constexpr = (job.N + BLOCK - 1) // BLOCK
        ks = indices(program % ACROSS * BLOCK, BLOCK)
        ns = indices(program // ACROSS % DOWN * BLOCK, BLOCK)
        place, parts, count = program // (ACROSS * DOWN), reveal(job.parts), reveal(job.rows)
        group = (place // parts).to(tl.int64)
        share = tl.cdiv(tl.cdiv(count, parts), STEP) * STEP
        first = place % parts * share
        if job.x is None:
            total = tl.zeros((STEP, BLOCK), MATH.wide)
        else:
            total = tl.zeros((BLOCK, BLOCK), MATH.wide)
        for start in span(first, tl.minimum(first + share, count), STEP, num_stages=STAGES):
            rows = indices(start, STEP)
            real = is_real(job.mask, 0, rows, count)[:, None]
            grad = load_tile(job.grad, group, rows, ns, real & (ns < job.N)[None, :])
            if job.x is None:
                total += grad
            else:
                x = load_tile(job.x, group, rows, ks, real & (ks < job.K)[None, :])
                total = dot(tl.trans(grad), x, total, MATH)
        outputs = place.to(tl.int64) * job.N + ns
        if job.x is None:
            tl.store(job.out + outputs, tl.sum(total, 0), ns < job.N)
        else:
            store_tile(job.out, outputs, ks, job.K, total, ns < job.N)


@triton.jit
def reduction_kernel(
    jobs: "tuple[Job, ...]",
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    MATH: tl.constexpr,
) -> None:
    for i in tl.static_range(COUNT):
        _reduce_if_mine(jobs[i], BLOCK, STEP, MATH)


class Reductions:
    """Hands out gradients that `run` then fills. Arguments are (G, R, width)."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.pending: list[tuple[Tensor, Tensor | None, Tensor | None, Tensor]] = []

    def weight(self, like: Tensor, grad: Tensor, x: Tensor, mask: Tensor | None = None) -> Tensor:
        self.pending.append((grad, x, mask, like.new_empty(like.shape)))
        return self.pending[-1][3]

    def column_sums(self, like: Tensor, grad: Tensor) -> Tensor:
        self.pending.append((grad, None, None, like.new_empty(like.shape)))
        return self.pending[-1][3]

    def norm(self, scale: Tensor, sums: Tensor) -> tuple[Tensor, ...]:
        """A LayerNorm's two gradients, from partial sums of shape (2, G, parts, width)."""
        return self.column_sums(scale.expand(2, *scale.shape), sums.flatten(0, 1)).unbind()

    def run(self) -> None:
        size, step = widened(64), 64 if self.dtype.itemsize == 2 else 32
        jobs, programs, rest = [], 0, Reductions(self.dtype)
        for grad, x, mask, out in self.pending:
            groups, rows, n = grad.shape
            k = 1 if x is None else x.shape[2]
            parts = min(max(blocks(rows, ROWS_PER_PROGRAM), 1), MAX_PARTS)
            target = out
            if parts > 1:
                target = out.new_empty((groups, parts, n * k), dtype=wide(out.dtype))
                rest.pending.append((target, None, None, out))
            count = groups * parts * blocks(n, size) * blocks(k, size)
            sizes = opaque(rows), opaque(parts), opaque(programs), opaque(count)
            jobs.append(
                Job(view(grad), view(x), dense(mask), target, *sizes, constant(n), constant(k))
            )
            programs += count
        if jobs:
            arguments = tuple(jobs), len(jobs), size, step, arithmetic(self.dtype)
            launch(reduction_kernel, programs, jobs[0].out.device, *arguments)
            rest.run()
