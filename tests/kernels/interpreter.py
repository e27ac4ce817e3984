"""Patches that make Triton's interpreter as strict as a GPU, and stricter.

They give it true bf16 and tf32, and fail a launch that leaves its tensors, races with another
program, or passes data between threads with no barrier. A masked load with no `other` gives NaN.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

NOBODY, MANY = -1, -2


def widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def to_bfloat16(data):
    rounded = torch.tensor(np.array(data, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def cast(original, builder, source, target, *rounding):
    source = widen(source)
    if target.scalar == tl.bfloat16:
        return to_bfloat16(source.data)
    return TensorHandle(source.data.astype(interpreter._get_np_dtype(target)), target.scalar)


def elementwise(original, builder, *arguments):
    *operands, operation = arguments
    result = original(builder, *map(widen, operands), operation)
    narrow = operands[0].dtype.scalar == tl.bfloat16 and result.data.dtype != np.bool_
    return to_bfloat16(result.data) if narrow else result


def dot(original, builder, a, b, total, precision, *rest):
    assert a.data.shape[-1] >= 16, "the compiler refuses a dot with K < 16"
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        cut = [np.ascontiguousarray(x.data).view(np.uint32) & 0xFFFFE000 for x in (a, b)]
        a, b = [TensorHandle(bits.view(np.float32), tl.float32) for bits in cut]
    return original(builder, widen(a), widen(b), total, precision, *rest)


def element_addresses(value):
    if isinstance(value, tuple):
        for item in value:
            yield from element_addresses(item)
    elif isinstance(value, torch.Tensor):
        offsets = np.zeros(1, np.int64)
        for stride, size in sorted(zip(value.stride(), value.shape, strict=True), reverse=True):
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        yield offsets * value.element_size() + value.data_ptr()


class Memory:
    """Who has read and written each element of a launch's tensors."""

    def launch(self, original, executor, *arguments, **options):
        self.addresses = np.sort(np.concatenate(list(element_addresses(arguments))), kind="stable")
        self.reader, self.writer, self.phase = np.full((3, len(self.addresses)), NOBODY, np.int32)
        self.barriers = 0
        return original(executor, *arguments, **options)

    def barrier(self, original, builder, *arguments):
        self.barriers += 1

    def touch(self, builder, pointers, mask):
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        places = np.searchsorted(self.addresses, touched).clip(max=len(self.addresses) - 1)
        assert (self.addresses[places] == touched).all(), "access out of bounds"
        program = builder.grid_idx[0]
        assert np.isin(self.writer[places], (NOBODY, program)).all(), "race with a write"
        unordered = (self.writer[places] == program) & (self.phase[places] == self.barriers)
        assert not unordered.any(), "no barrier since this program's write"
        return places, program

    def load(self, original, builder, pointers, mask, other, *rest):
        places, program = self.touch(builder, pointers, mask)
        alone = np.isin(self.reader[places], (NOBODY, program))
        self.reader[places] = np.where(alone, program, MANY)
        if other is None and (dtype := pointers.get_element_ty()).is_floating():
            poison = TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32)
            other = cast(None, builder, poison, dtype)
        return original(builder, pointers, mask, other, *rest)

    def store(self, original, builder, pointers, value, mask, *rest):
        places, program = self.touch(builder, pointers, mask)
        assert np.isin(self.reader[places], (NOBODY, program)).all(), "race with a read"
        self.writer[places], self.phase[places] = program, self.barriers
        return original(builder, pointers, value, mask, *rest)


@contextmanager
def hardened():
    def around(owner, name, wrapper):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: wrapper(original, *a, **k))

    memory = Memory()
    builder = {
        "cast_impl": cast,
        "create_fp_to_fp": cast,
        "binary_op": elementwise,
        "unary_op": elementwise,
        "create_dot": dot,
        "create_barrier": memory.barrier,
        "create_masked_load": memory.load,
        "create_masked_store": memory.store,
    }
    with ExitStack() as stack:
        for name, wrapper in builder.items():
            stack.enter_context(around(InterpreterBuilder, name, wrapper))
        stack.enter_context(around(GridExecutor, "__call__", memory.launch))
        scalar = mock.patch.object(
            InterpreterBuilder, "get_bf16", lambda _, value: to_bfloat16([value]), create=True
        )
        stack.enter_context(scalar)
        yield
