"""The three operations: at the models' sizes, and over a sweep of lengths."""

from functools import partial

import pytest
import torch

from benchmarks.bench import PASSES, cases
from benchmarks.plain import operations
from fastmsa import functional

HEADS, HEAD_DIM, WIDTH = 8, 16, 128
TOKENS = {"exchange_add": 8, "exchange_attention": 8, "gated_dual_attention": 10}
TARGETS = [(name, 64, "backward") for name in TOKENS]


def make_inputs(name, batch, tokens):
    def rows(*shape, scale=1.0):
        return (torch.randn(*shape) * scale).requires_grad_()

    def heads(*names):  # strided as a projection leaves them
        return {name: rows(batch, tokens, HEADS, HEAD_DIM).transpose(1, 2) for name in names}

    donor = {"donor": rows(batch, tokens, WIDTH)}
    if name == "exchange_add":
        return {"x": rows(batch, tokens, WIDTH), "scores": torch.rand(batch, tokens), **donor}
    output = {
        "out_weight": rows(WIDTH, WIDTH, scale=WIDTH**-0.5),
        "out_bias": rows(WIDTH),
        "residual": rows(batch, tokens, WIDTH),
    }
    if name == "exchange_attention":
        return heads("q", "k", "v") | donor | output
    gates = {"gate_a": rows(batch, tokens, 1), "gate_v": rows(batch, tokens, 1)}
    return heads("q", "k_a", "v_a", "k_v", "v_v") | gates | output


def compare(bench, name, batch, tokens, passes):
    def plain(sdpa):
        function = getattr(operations, name)
        return function if name == "exchange_add" else partial(function, sdpa=sdpa)

    def ours(backend):
        return partial(getattr(functional, name), backend=backend)

    inputs = make_inputs(name, batch, tokens)
    contenders = bench.functions(plain, ours, inputs, passes, operation=True)
    bench.compare("operation", name, f"{tokens} tokens", batch, passes, contenders)


@pytest.mark.parametrize(
    ("name", "batch", "passes"), cases(TOKENS, [1, 64, 1024], PASSES, cpu=TARGETS, gpu=TARGETS)
)
def test_operation(bench, name, batch, passes):
    compare(bench, name, bench.batch(batch), TOKENS[name], passes)


@pytest.mark.parametrize(("name", "tokens", "passes"), cases(TOKENS, [64, 256, 1024, 4096], PASSES))
def test_length_sweep(bench, name, tokens, passes):
    compare(bench, name, 2, 20 if bench.tiny else tokens, passes)
