"""The two fusion networks, and the full model. `benchmarks.plain.weights` assembles them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def scales(x: Tensor, layers: Sequence[nn.Module]) -> list[Tensor]:
    """`x`, and what it is after each layer."""
    results = [x]
    for layer in layers:
        results.append(layer(results[-1]))
    return results


class Network(nn.ModuleDict):
    def embed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: embedding(inputs[name], inputs[f"{name}_mask"])
            for name, embedding in self["embeddings"].items()
        }


class AMTE(Network):
    def forward(self, **inputs: Tensor) -> Tensor:
        embedded = self.embed(inputs)
        text = scales(embedded["text"], self["text_layers"])
        context = scales(embedded["context"], self["context_layers"])
        hyper = self["hyper"]([embedded["audio"], embedded["vision"]], text)
        fused = self["fusion"](text[-1], hyper)
        return self["head"](torch.cat([fused.mean(1), context[-1].mean(1)], -1))[:, 0]


class HTRN(Network):
    def forward(self, **inputs: Tensor) -> Tensor:
        embedded = self.embed(inputs)
        text = scales(embedded["text"], self["text_layers"])
        state = self["alignment"](text, embedded["audio"], embedded["vision"])
        return self["head"](self["cross"](text[-1], state)[:, 0])[:, 0]


class FullModel(nn.Module):
    """A network behind a padded Hugging Face encoder. `text` and `context` are token ids."""

    def __init__(self, network: nn.Module, encoder: nn.Module) -> None:
        super().__init__()
        self.network, self.encoder = network, encoder

    def forward(self, **inputs: Tensor) -> Tensor:
        names = [name for name in ("text", "context") if name in inputs]
        ids = torch.cat([inputs[name] for name in names])
        mask = torch.cat([inputs[f"{name}_mask"] for name in names])
        features = self.encoder(ids, attention_mask=mask).last_hidden_state.chunk(len(names))
        return self.network(**inputs | dict(zip(names, features, strict=True)))
