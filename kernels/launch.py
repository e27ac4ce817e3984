"""The host's side of every launch: how arguments are packed, and where kernels run.

Kernels take named tuples, whose absent parts are None and compile to nothing. Inside a kernel such
a tuple must be passed on as it is: assigning it to a name turns its constants into tensors.
"""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastmsa.errors import InputError
from fastmsa.functional.backend import wide

DTYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float64: tl.float64,
}


# The interpreter pays for each operation on a tile, whatever its size, so it gets wide tiles.
# Tests turn this off to run a GPU's tiles there.
WIDE_TILES = triton.knobs.runtime.interpret


class View(NamedTuple):
    """A tensor with any strides. Tensors passed bare are contiguous."""

    pointer: Any
    strides: Any


class Arithmetic(NamedTuple):
    dtype: Any  # of matrix products' operands
    wide: Any  # of everything else
    precision: Any


def view(tensor: Tensor | None) -> Any:
    """An axis of size 1 gets stride 0, so it broadcasts."""
    if tensor is None:
        return None
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return View(tensor, tuple([0 if size == 1 else stride for size, stride in sizes]))


def dense(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous()


def opaque(size: int) -> int:
    """Hides a size from Triton, which recompiles for 1 and for multiples of 16. See `reveal`.

    `do_not_specialize` does not reach into tuples.
    """
    return 2 * size + 3


constant = lru_cache(maxsize=None, typed=True)(tl.constexpr)


def block(size: int, least: int = 16, most: int = 2**30) -> int:
    """The power of two that covers `size`, within limits. `tl.dot` needs at least 16."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def widened(size: int) -> int:
    """The side of a tile of weights, given its side on a GPU."""
    return 8 * size if WIDE_TILES else size


def blocks(size: int, step: int) -> int:
    return -(-size // step)


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use."""
    if triton.knobs.runtime.interpret:
        return 0
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def arithmetic(dtype: torch.dtype) -> Arithmetic:
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if dtype == torch.bfloat16 and triton.knobs.runtime.interpret:
        _check_interpreted_bfloat16()
    names = DTYPES[dtype], DTYPES[wide(dtype)], "tf32" if tf32 else "ieee"
    return Arithmetic(*map(constant, names))


@triton.jit
def _square_kernel(x: tl.tensor, y: tl.tensor) -> None:
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(y + offsets, tl.dot(tl.load(x + offsets), tl.load(x + offsets)))


@cache
def _check_interpreted_bfloat16() -> None:
    """Unless it has been patched, the interpreter multiplies bfloat16's bits as integers."""
    ones, square = torch.ones(16, 16, dtype=torch.bfloat16), torch.empty(16, 16)
    _square_kernel.run(ones, square, grid=(1,), warmup=False)
    if not (square == 16).all():
        raise InputError("backend 'triton' cannot run: Triton's interpreter miscomputes bfloat16")


def launch(
    kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: int
) -> None:
    """Runs `programs` programs on `device`, which need not be the current one."""
    if programs > 0:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            # Unless told that it may use every register, the assembler spills to save a few.
            kernel[(programs,)](*arguments, enable_fp_fusion=True, maxnreg=255, **options)
