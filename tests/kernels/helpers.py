from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from fastmsa import functional
from fastmsa.diagnosis import compare_backends

INTERPRETED = not torch.cuda.is_available()
DEVICE = "cpu" if INTERPRETED else "cuda"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
OPERATIONS = ["exchange_add", "exchange_attention", "gated_dual_attention"]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "bf16", "fp16"])
every_operation = pytest.mark.parametrize("name", OPERATIONS)
interpreter_only = pytest.mark.skipif(not INTERPRETED, reason="tests the interpreter")
gpu_only = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")


def normal(*shape):
    return torch.randn(shape).to(DEVICE)


def holes(batch, length):
    """A mask with holes. Sample 0 keeps token 0, and sample 2, if there is one, is empty."""
    mask = torch.rand(batch, length) < 0.7
    mask[:1, :1], mask[2:3] = True, False
    return mask.to(DEVICE)


def poison(x, mask):
    """`x`, (B, N, D) or (B, H, N, E), with NaN in its padding."""
    if mask is None:
        return x
    return x.masked_fill(~(mask[:, None, :, None] if x.ndim == 4 else mask[..., None]), torch.nan)


def case(name, batch=2, heads=8, length=10, size=16, other=7, width=128, masked=False, ratio=0.3):
    """An operation as a function of its float tensors, and those tensors.

    `other` is the donor's or the vision's length. With `width=None` there is no projection.
    """
    mask, other_mask = [holes(batch, n) if masked else None for n in (length, other)]
    inner = heads * size
    tensors, options = {}, {"ratio": ratio, "mask": mask, "donor_mask": other_mask}

    def add_heads(names, length, mask):
        tensors.update({key: poison(normal(batch, heads, length, size), mask) for key in names})

    if name == "exchange_add":
        tensors["x"] = poison(normal(batch, length, width or inner), mask)
        tensors["scores"] = normal(batch, length).mul(4).round()  # with ties
    elif name == "exchange_attention":
        add_heads("qkv", length, mask)
    else:
        options = {"mask_a": mask, "mask_v": other_mask}
        add_heads("q", length, None)
        add_heads(("k_a", "v_a"), length, mask)
        add_heads(("k_v", "v_v"), other, other_mask)
        tensors |= {"gate_a": normal(batch, length), "gate_v": normal(batch, length, 1)}
    if name != "gated_dual_attention":
        tensors["donor"] = poison(normal(batch, other, width or inner), other_mask)
    if name != "exchange_add":
        tensors["residual"] = poison(normal(batch, length, width or inner), options.get("mask"))
        if width:
            tensors |= {"out_weight": normal(width, inner) / inner**0.5, "out_bias": normal(width)}

    def function(*values, backend):
        named = dict(zip(tensors, values, strict=True))
        return getattr(functional, name)(**named, **options, backend=backend)

    return function, list(tensors.values())


def assert_matches(function, inputs, dtype=torch.float32):
    assert compare_backends(function, inputs, dtype) <= 1


@contextmanager
def launches(run=True):
    """The names of the kernels launched inside. Without `run`, they are only counted."""
    from triton.runtime import KernelInterface

    names, original = [], KernelInterface.__getitem__

    def record(kernel, grid):
        names.append(kernel.fn.__name__)
        return original(kernel, grid) if run else lambda *arguments, **options: None

    with mock.patch.object(KernelInterface, "__getitem__", record):
        yield names
