"""`fastmsa.patch` on a model with ALMT's structure, at its unaligned MOSI sizes, outside BERT."""

import pytest
import torch

from benchmarks import shapes
from benchmarks.bench import PASSES, cases
from examples import almt_stand_in
from fastmsa.integrations.patching import patch

TARGETS = [(64, "backward")]


def build(sdpa=False):
    torch.manual_seed(0)
    model = almt_stand_in.StandIn()
    for module in model.modules():
        if isinstance(module, almt_stand_in.Heads):
            module.sdpa = sdpa
    return model


def patched(backend):
    model = build()
    summary = patch(model, backend=backend)
    assert len(summary.replaced) == 8 and len(summary.rows) == 4, str(summary)
    return model


@pytest.mark.parametrize(("batch", "passes"), cases([1, 64], PASSES, cpu=TARGETS, gpu=TARGETS))
def test_patch(bench, batch, passes):
    batch = bench.batch(batch)
    padded = shapes.network_inputs("mosi-unaligned", batch, context=False)
    longest = 20 if bench.tiny else None
    inputs = {name: padded[name][:, :longest] for name in ("text", "audio", "vision")}
    inputs["text"].requires_grad_()  # BERT is fine-tuned
    contenders = bench.functions(build, patched, inputs, passes)
    bench.compare("network", "patched ALMT", "mosi-unaligned", batch, passes, contenders)
