"""Forward and backward passes that, between them, make every kind of launch."""

import torch

import fastmsa
from fastmsa import functional
from fastmsa.models.bert_layers import run_layers

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
}
DIMS = {"mosi": (768, 5, 20), "mosei": (768, 74, 35), "sims": (768, 33, 709)}


def network_inputs(name, dims, batch, lengths, device="cpu"):
    sizes = dict(zip(("text", "audio", "vision"), zip(lengths, dims, strict=True), strict=True))
    if name == "AMTE":
        sizes["context"] = sizes["text"]
    inputs = {}
    for key, (length, dim) in sizes.items():
        frames = torch.randn(batch, length, dim, device=device)
        inputs[key] = frames.requires_grad_(key in ("text", "context"))
        inputs[f"{key}_mask"] = torch.rand(batch, length, device=device) < 0.7
    return inputs


def network(name, dtype, data="mosi", batch=64, lengths=(50, 375, 500)):
    model = getattr(fastmsa, name)(*DIMS[data], backend="triton")
    inputs = network_inputs(name, DIMS[data], batch, lengths)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        scores = model(**inputs)
    scores.sum().backward()


def encoder(dtype):
    import transformers  # takes seconds, which the other workloads need not wait for

    for longest, dropout in ((50, 0.1), (50, 0.0), (512, 0.1)):
        q, k, v = torch.zeros(3, 600, 12, 64, dtype=dtype, requires_grad=True)
        offsets = torch.tensor([0, 20, 70])
        y = functional.packed_attention(
            q, k, v, offsets, longest, dropout=dropout, backend="triton"
        )
        y.backward(torch.zeros_like(y))
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=1, intermediate_size=64)
    layers = transformers.BertModel(config).encoder.layer
    for training in (True, False):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            y = run_layers(layers.train(training), torch.zeros(70, 768), offsets, 50, "triton")
        y.backward(torch.zeros_like(y))


def operations(dtype, length, size):
    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    q, k, v = leaf(3, 2, 8, length, size)
    x, gate = leaf(2, length, 128), leaf(2, length)
    mask = torch.ones(2, length, dtype=torch.bool)
    out = {"out_weight": leaf(128, 8 * size), "out_bias": leaf(128), "residual": x}
    for y in (
        functional.exchange_add(x, gate, x, mask=mask, donor_mask=mask, backend="triton"),
        functional.exchange_attention(q, k, v, x, mask=mask, **out, backend="triton"),
        functional.gated_dual_attention(
            q, k, v, k, v, gate, gate, mask_a=mask, mask_v=mask, **out, backend="triton"
        ),
    ):
        torch.autograd.grad(y, [x, q], torch.zeros_like(y), allow_unused=True)


# Launches that the models make. They must not spill in bf16.
MODELS = {
    "amte": lambda dtype: network("AMTE", dtype),
    "htrn": lambda dtype: network("HTRN", dtype),
    "amte-mosei-1024": lambda dtype: network("AMTE", dtype, "mosei", 1024, (8, 9, 9)),
    "htrn-sims-1024": lambda dtype: network("HTRN", dtype, "sims", 1024, (8, 9, 9)),
    "amte-sims-1": lambda dtype: network("AMTE", dtype, "sims", 1, (39, 400, 55)),
    "htrn-mosei-1": lambda dtype: network("HTRN", dtype, "mosei", 1),
    "encoder": encoder,
}
WORKLOADS = MODELS | {
    f"operations-{length}x{size}": lambda dtype, shape=(length, size): operations(dtype, *shape)
    for length, size in ((10, 16), (10, 128), (4096, 5), (4096, 64), (4096, 128))
}
WORKLOADS["short-lengths"] = lambda dtype: [operations(dtype, n, 16) for n in (2, 9, 10, 16)]
WORKLOADS["long-lengths"] = lambda dtype: [operations(dtype, n, 64) for n in (4096, 4099, 5000)]
