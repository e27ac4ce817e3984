"""Launchers for attention, with its optional second stream, projection, residual and exchange.

Inputs: `Inputs`' tensors, then k, v, mask and gate of each stream. Ints: the exchange ratio in
units of 2**-40, and the longest packed sequence. Floats: dropout. Results: the output, the
exchanged tokens, the joined heads, then each stream's output and logsumexp.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastmsa.functional.backend import wide
from fastmsa.kernels import exchange
from fastmsa.kernels.attention_kernels import (
    Steps,
    attention_backward_kernel,
    attention_forward_kernel,
    scores_kernel,
)
from fastmsa.kernels.launch import (
    arithmetic,
    block,
    blocks,
    constant,
    dense,
    launch,
    opaque,
    view,
    widened,
)
from fastmsa.kernels.projection import Stage, branches, pack, project, row_block
from fastmsa.kernels.reduction import Reductions
from fastmsa.kernels.softmax import Heads, Queries, Stream

SHORT_QUERIES, SHORT_KEYS = 16, 64  # up to here, one program does all of a sample's work


class Inputs(NamedTuple):
    q: Tensor  # (B, N, H, E)
    weight: Any  # with G branches, each serves B / G samples in a row
    bias: Any
    residual: Any
    donor: Any
    donor_mask: Any
    offsets: Any
    seed: Any
    streams: list[Any]

    @classmethod
    def of(cls, inputs: Sequence[Any]) -> "Inputs":
        return cls._make([*inputs[:8], list(batched(inputs[8:], 4))])

    @property
    def mask(self) -> Any:
        """The queries' mask: an exchange is self-attention."""
        return None if self.donor is None else self.streams[0][2]

    def queries(self) -> Queries:
        sizes = dense(self.offsets), self.seed, opaque(self.q.shape[1])
        return Queries(view(self.q), dense(self.mask), *sizes)

    def split_heads(self, joined: Tensor | None) -> Any:
        return None if joined is None else view(joined.unflatten(2, self.q.shape[2:]))

    def new(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Packed sequences may leave rows that no program owns, which must be zero."""
        return (like.new_empty if self.offsets is None else like.new_zeros)(shape, dtype=dtype)


class Plan(NamedTuple):
    """How a launch divides the work. It depends on the lengths only through two thresholds."""

    fused: bool
    samples: int
    shares: int  # programs across heads
    tiles: int
    heads: Heads
    warps: int


def _plan(given: Inputs, max_length: int, dropout: float, backward: bool) -> Plan:
    samples, queries, heads, size = given.q.shape
    keys = max(k.shape[1] for k, *_ in given.streams)
    if given.offsets is not None:
        samples, queries, keys = given.offsets.shape[0] - 1, max_length, max_length
    short = 0 < queries <= SHORT_QUERIES and keys <= SHORT_KEYS
    fused = short and (given.weight is not None or given.donor is not None)
    half, block_e, block_h, warps = given.q.element_size() == 2, block(size), 1, 4
    if short or (given.offsets is not None and max_length <= 128):
        block_q = block_k = 16
        if (half or widened(1) > 1) and block_e <= 64:  # a warp to a head
            block_h = block(heads, least=1, most=widened(8 if block_e == 16 else 4))
            warps = block_h if block_h > 1 else 4
    elif half:
        block_q = block_k = 32 if backward and block_e > 32 else 64
        block_k = min(block_k, 32) if block_e > 64 or dropout else block_k
        warps = 8 if backward and block_e > 64 else 4
    else:
        block_q, block_k = 32, 16 if block_e > 32 else 32
        warps = 8 if block_e > 32 else 4
    per_program = blocks(heads, block_h) * block_h if fused else block_h
    tiles = max(blocks(queries, block_q), blocks(keys, block_k) if backward and not fused else 0)
    sizes = heads, size, size**-0.5, block_h, block_e, block_q, block_k, per_program, dropout
    return Plan(
        fused, samples, blocks(heads, per_program), tiles, Heads(*map(constant, sizes)), warps
    )


def _run(
    kernel: Any,
    given: Inputs,
    plan: Plan,
    streams: list[Stream],
    views: tuple[Any, Any],
    stage: Stage | None,
    operands: exchange.Operands | None,
) -> None:
    dtype = given.q.dtype
    projection = pack(stage, dtype) if plan.fused and stage else (None, None)
    exchanging = operands.pack() if plan.fused and operands else None
    pair = streams[0], streams[1] if len(streams) > 1 else None
    steps = Steps(*[constant(part is not None) for part in (pair[1], projection[0], exchanging)])
    arguments = given.queries(), *pair, *views, *projection, exchanging, plan.tiles, steps
    programs = plan.samples * plan.shares * plan.tiles
    options = {"num_warps": plan.warps, "num_stages": 1 if plan.heads.BLOCK_Q.value == 16 else 2}
    launch(kernel, programs, given.q.device, *arguments, plan.heads, arithmetic(dtype), **options)


def _project_apart(stage: Stage, dtype: torch.dtype) -> None:
    project([stage], dtype, row_block(stage.y.shape[:2].numel(), 0, dtype))


def outputs(inputs: Sequence[Any]) -> int:
    return 1


def allocate(inputs: Sequence[Any], ints: Sequence[int]) -> list[Any]:
    given = Inputs.of(inputs)
    q, weight = given.q, given.weight
    batch, length, heads, size = q.shape
    joined = batch, length, heads * size
    results: list[Any] = [
        given.new(q, joined if weight is None else (batch, length, weight.shape[-2]))
    ]
    results.append(None if given.donor is None else q.new_empty((batch, length), dtype=torch.bool))
    results.append(None if weight is None and given.donor is None else q.new_empty(joined))
    # With nothing mixed in, the joined heads are the only stream's output.
    alone = len(given.streams) == 1 and (weight is not None or given.residual is None)
    for *_, gate in given.streams:
        results.append(None if alone and gate is None else q.new_empty(joined))
        results.append(given.new(q, (batch, heads, length), wide(q.dtype)))
    return results


def _streams(given: Inputs, results: Sequence[Any], fallback: Tensor | None) -> list[Stream]:
    streams = []
    for (k, v, mask, gate), (out, logsumexp) in zip(
        given.streams, batched(results[3:], 2), strict=True
    ):
        out = given.split_heads(fallback if out is None else out)
        streams.append(
            Stream(view(k), view(v), dense(mask), dense(gate), out, logsumexp, opaque(k.shape[1]))
        )
    return streams


def forward(inputs: Sequence[Any], results: Sequence[Any], ints: Any, floats: Any) -> None:
    given = Inputs.of(inputs)
    plan, dtype = _plan(given, ints[1], floats[0], backward=False), given.q.dtype
    y, exchanged = results[:2]
    attended = joined = y if results[2] is None else results[2]
    stage = operands = None
    if given.weight is not None:
        attended = y if given.donor is None else torch.empty_like(y)
        stage = Stage(
            joined, branches(given.weight), attended, bias=given.bias, residual=given.residual
        )
    if given.donor is not None:
        scores = y.new_empty(y.shape[:2], dtype=wide(dtype))
        masks = given.mask, given.donor_mask
        operands = exchange.Operands(attended, y, given.donor, scores, exchanged, *masks, ints[0])

    streams = _streams(given, results, None)
    views = given.split_heads(None if stage else given.residual), given.split_heads(joined)
    _run(attention_forward_kernel, given, plan, streams, views, stage, operands)
    if stage and not plan.fused:
        _project_apart(stage, dtype)
    if operands and not plan.fused:
        arguments = given.queries(), streams[0], operands.scores, plan.heads, arithmetic(dtype)
        launch(scores_kernel, y.shape[0] * blocks(y.shape[1], 16), y.device, *arguments)
        exchange.run_forward(operands)


def backward(
    grads: Any, inputs: Sequence[Any], results: Any, needs: Any, ints: Any, floats: Any
) -> list[Any]:
    given = Inputs.of(inputs)
    q, weight = given.q, given.weight
    plan = _plan(given, ints[1], floats[0], backward=True)
    joined = results[0] if results[2] is None else results[2]
    grad, stage, operands, d_donor = grads[0], None, None, None
    if given.donor is not None:
        masks = given.mask, given.donor_mask
        operands, grad, d_donor = exchange.backward_operands(grad, given.donor, results[1], *masks)
        if not plan.fused:
            operands.launch_by_columns(exchange.exchange_backward_kernel)
    d_joined = grad
    if weight is not None:
        d_joined = torch.empty_like(joined)
        stage = Stage(grad, branches(weight).mT, d_joined)
        if not plan.fused:
            _project_apart(stage, q.dtype)

    d_q, d_streams, streams = given.new(q, q.shape), [], []
    for stream, (k, v, _, gate) in zip(
        _streams(given, results, joined), given.streams, strict=True
    ):
        d_k, d_v, d_gate = given.new(k, k.shape), None if v is None else given.new(v, v.shape), None
        if gate is not None:
            dtype = gate.dtype if plan.shares == 1 else wide(q.dtype)
            d_gate = gate.new_empty((q.shape[0], plan.shares, q.shape[1]), dtype=dtype)
        streams.append(stream._replace(d_k=view(d_k), d_v=view(d_v), d_gate=d_gate))
        d_streams.append((d_k, d_v, d_gate))
    views = given.split_heads(d_joined), view(d_q)
    _run(attention_backward_kernel, given, plan, streams, views, stage, operands)

    found = [d_q, None, None, grad, d_donor, None, None, None]
    if needs[1] or needs[2]:
        reductions, groups = Reductions(q.dtype), branches(weight).shape[0]
        grad, joined = [
            t.unflatten(0, (groups, t.shape[0] // groups)).flatten(1, 2) for t in (grad, joined)
        ]
        found[1] = reductions.weight(weight, grad, joined) if needs[1] else None
        found[2] = reductions.column_sums(given.bias, grad) if needs[2] else None
        reductions.run()
    for d_k, d_v, d_gate in d_streams:
        if d_gate is not None:
            d_gate = d_gate.squeeze(1) if plan.shares == 1 else d_gate.sum(1)
        found += [d_k, d_v, None, d_gate]
    return found


def backward_into(
    targets: Sequence[Tensor], grad: Tensor, inputs: Any, results: Any, ints: Any, floats: Any
) -> None:
    """For attention with no optional step: writes the gradients of q, k and v into `targets`."""
    given, (d_q, d_k, d_v) = Inputs.of(inputs), map(view, targets)
    plan = _plan(given, ints[1], floats[0], backward=True)
    stream = _streams(given, results, results[0])[0]._replace(d_k=d_k, d_v=d_v)
    views = given.split_heads(grad), d_q
    _run(attention_backward_kernel, given, plan, [stream], views, None, None)
