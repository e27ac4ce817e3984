"""Every public module and network, small, with inputs of any batch size and length."""

from functools import partial

import torch

import fastmsa
from fastmsa import nn

WIDTH, HEADS = 12, 3
LAYER = {"width": WIDTH, "heads": HEADS, "head_dim": 5}
NARROW = {"width": WIDTH, "heads": HEADS}
NETWORK = {"text_dim": WIDTH, "audio_dim": WIDTH, "vision_dim": WIDTH, **LAYER}
DONOR = {"x": "N", "donor": "M", "mask": "N", "donor_mask": "M"}
CLIP = {"text": "N", "audio": "M", "vision": "M", "text_mask": "N", "audio_mask": "M"}

# Per module: its constructor, and each input's length.
MODULES = {
    "ExchangeAttention": (partial(nn.ExchangeAttention, WIDTH, HEADS), DONOR),
    "ExchangeLayer": (partial(nn.ExchangeLayer, **NARROW), DONOR),
    "CrossModalExchange": (partial(nn.CrossModalExchange, **NARROW, depth=2), DONOR),
    "HyperModalExchange": (
        partial(nn.HyperModalExchange, **NARROW, depth=2),
        {"inputs": [8, 8], "donors": ["M", "M"]},
    ),
    "TransformerLayer": (partial(nn.TransformerLayer, **LAYER), {"x": "N", "mask": "N"}),
    "CrossLayer": (partial(nn.CrossLayer, **LAYER), {"x": "N", "source": "M", "source_mask": "M"}),
    "CrossTransformer": (
        partial(nn.CrossTransformer, **LAYER),
        {"x": "N", "source": "M", "source_mask": "M"},
    ),
    "TokenEmbedding": (partial(nn.TokenEmbedding, WIDTH, **LAYER), {"frames": "N", "mask": "N"}),
    "ShuffleInsertFusion": (
        partial(nn.ShuffleInsertFusion, WIDTH, **LAYER, max_frames=16),
        {"frames": "N", "mask": "N"},
    ),
    "TextGuidedAlignment": (
        partial(nn.TextGuidedAlignment, **NARROW),
        {"text": "N", "audio": "N", "vision": "N", "audio_mask": "N"},
    ),
    "AMTE": (partial(fastmsa.AMTE, **NETWORK), CLIP | {"context": "N", "context_mask": "N"}),
    "HTRN": (partial(fastmsa.HTRN, **NETWORK, max_frames=16), CLIP),
}


def build(name, **options):
    torch.manual_seed(0)
    return MODULES[name][0](**options)


def inputs(name, batch=2, n=9, m=5, dtype=torch.float32, device="cpu"):
    def make(key, length):
        if isinstance(length, list):
            return [make(key, item) for item in length]
        length = {"N": n, "M": m}.get(length, length)
        if key.endswith("mask"):
            return torch.rand(batch, length, device=device) < 0.8
        return torch.randn(batch, length, WIDTH, dtype=dtype, device=device)

    return {key: make(key, length) for key, length in MODULES[name][1].items()}


def result_and_gradients(module, call, given):
    y = call(**given)
    return y.detach(), torch.autograd.grad(y.square().sum(), list(module.parameters()))
