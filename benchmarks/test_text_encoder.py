"""A base-size BERT with dropout: packed, against Hugging Face's padded model."""

import pytest
import torch

from benchmarks import shapes
from benchmarks.bench import PASSES, cases, job
from benchmarks.measure import Contender
from fastmsa.models.text_encoder import TextEncoder
from fastmsa.training.captured import bucket
from fastmsa.training.hardware import Hardware

TARGETS = [("mosi", 64, "backward")]


@pytest.mark.parametrize(
    ("data", "batch", "passes"),
    cases(["mosi", "mosei", "sims"], [1, 64, 1024], PASSES, cpu=TARGETS),
)
def test_text_encoder(bench, encoder_folder, data, batch, passes):
    bench.needs_gpu_memory(batch > 64)
    batch = bench.batch(batch)
    encoder = TextEncoder(encoder_folder).to(bench.device).train(passes == "backward")
    mask = shapes.streams(data)["text"].mask(batch).to(bench.device)
    inputs = {"ids": torch.randint_like(mask, 5, 1000, dtype=torch.long) * mask, "mask": mask}
    real = int(mask.sum())

    def padded(ids, mask):  # Hugging Face's default attention, which is SDPA
        return encoder.model(ids, attention_mask=mask).last_hidden_state * mask[..., None]

    def packed(ids, mask):
        return encoder(ids, mask, capacity=bucket(real) if bench.graphs else None)

    def contender(function, precision, compiled=False):
        hardware = Hardware(bench.device, precision)

        def check():
            encoder.eval()
            output = job(function, inputs, [], "forward", hardware)()
            encoder.train(passes == "backward")
            return output

        timed = bench.compile(function) if compiled else function
        run = job(timed, inputs, list(encoder.parameters()), passes, hardware)
        return Contender(run, precision, check)

    precision = bench.hardware.precision
    contenders = {"plain": contender(padded, "fp32")}
    if precision != "fp32" or bench.graphs:
        contenders["sdpa"] = contender(padded, precision)
    if bench.compiler:
        contenders["sdpa compiled"] = contender(padded, precision, compiled=True)
    contenders["fastmsa"] = contender(packed, precision)
    bench.compare("encoder", "BERT-base", data, batch, passes, bench.with_graphs(contenders, 1))
