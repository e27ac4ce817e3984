"""The fusion networks, from text features to scores."""

import pytest
import torch

import fastmsa
from benchmarks import shapes
from benchmarks.bench import PASSES, cases
from benchmarks.plain.weights import plain_equal

TARGETS = [
    ("HTRN", "mosi", 64, "backward"),
    ("AMTE", "mosi", 64, "backward"),
    ("AMTE", "mosi-unaligned", 64, "backward"),
]
# Shapes with no target: the least padding, the widest frames, and both ends of the batch size.
OTHERS = [
    ("HTRN", "mosei-unaligned", 64, "backward"),
    ("HTRN", "sims", 64, "backward"),
    ("AMTE", "mosei", 64, "backward"),
    ("HTRN", "mosi", 1024, "backward"),
    ("HTRN", "mosi", 1, "forward"),
    ("AMTE", "mosi", 1, "forward"),
]
CASES = cases(
    ["HTRN", "AMTE"], shapes.DATA_SETS, [1, 64, 1024], PASSES, cpu=TARGETS + OTHERS, gpu=TARGETS
)


@pytest.mark.parametrize(("name", "data", "batch", "passes"), CASES)
def test_network(bench, name, data, batch, passes):
    streams = shapes.streams(data).values()
    long = name == "AMTE" and max(stream.padded for stream in streams) > 50
    bench.needs_gpu_memory(long and batch > 64)
    batch = bench.batch(batch)

    def build(backend):
        torch.manual_seed(0)
        return getattr(fastmsa, name)(*[stream.width for stream in streams], backend=backend)

    inputs = shapes.network_inputs(data, batch, context=name == "AMTE")
    for text in inputs.keys() & {"text", "context"}:  # the encoder trains on these gradients
        inputs[text].requires_grad_()
    contenders = bench.functions(
        lambda sdpa: plain_equal(build("reference"), sdpa), build, inputs, passes
    )
    bench.compare("network", name, data, batch, passes, contenders)
