"""Each `fastmsa.nn` module against its plain equal, at the models' size and at a large one."""

import pytest
import torch

from benchmarks import shapes
from benchmarks.bench import PASSES, cases
from benchmarks.plain.weights import plain_equal
from fastmsa import nn

# Batch, tokens, width, and the frames that an embedding reads.
SIZES = {
    "small": (64, 8, 128, shapes.Stream(50, 20, 13.3, 0.52)),
    "large": (32, 128, 256, shapes.Stream(500, 74, 125, 0.6)),
}
# Per module: its keywords beyond the width, and its inputs.
MODULES = {
    "TransformerLayer": ({}, ["x"]),
    "CrossLayer": ({}, ["x", "source"]),
    "CrossTransformer": ({}, ["x", "source"]),
    "ExchangeAttention": ({"num_heads": 8}, ["x", "donor"]),
    "ExchangeLayer": ({}, ["x", "donor"]),
    "CrossModalExchange": ({}, ["x", "donor"]),
    "HyperModalExchange": ({}, ["inputs.0", "inputs.1", "donors.0", "donors.1", "donors.2"]),
    "TextGuidedAlignment": ({"depth": 3}, ["text.0", "text.1", "text.2", "audio", "vision"]),
    "TokenEmbedding": ({}, ["frames"]),
    "ShuffleInsertFusion": ({}, ["frames"]),
}
TARGETS = [(name, size, "backward") for name in MODULES for size in SIZES]


class Gathered(torch.nn.Module):
    """Passes the inputs `name.0`, `name.1` and so on as one list."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **inputs):
        arguments = {}
        for key, value in inputs.items():
            name, _, index = key.partition(".")
            arguments[name] = [*arguments.get(name, []), value] if index else value
        return self.module(**arguments)


@pytest.mark.parametrize(("name", "size", "passes"), cases(MODULES, SIZES, PASSES, cpu=TARGETS))
def test_module(bench, name, size, passes):
    batch, tokens, width, stream = SIZES["small" if bench.tiny else size]
    batch = bench.batch(batch)
    keywords, names = MODULES[name]
    if name == "HyperModalExchange":
        keywords = {"tokens": tokens}
    if names == ["frames"]:
        sizes = stream.width, width
        frames = torch.randn(batch, stream.padded, stream.width, requires_grad=True)
        inputs = {"frames": frames, "mask": stream.mask(batch)}
    else:
        sizes = (width,)
        inputs = {key: torch.randn(batch, tokens, width, requires_grad=True) for key in names}

    def build(backend):
        torch.manual_seed(0)
        return getattr(nn, name)(*sizes, **keywords, backend=backend)

    contenders = bench.functions(
        lambda sdpa: Gathered(plain_equal(build("reference"), sdpa)),
        lambda backend: Gathered(build(backend)),
        inputs,
        passes,
    )
    bench.compare("module", name, size, batch, passes, contenders)
