"""The full model: a fusion network, behind a text encoder where there is raw text."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from fastmsa.models.text_encoder import TextEncoder


class SentimentModel(nn.Module):
    """`network` (an AMTE or HTRN) and the `encoder` that is fine-tuned with it.

    With `context_gradients=False` the context is encoded under `no_grad`, which saves its
    backward pass.
    """

    def __init__(
        self,
        network: nn.Module,
        encoder: "TextEncoder | None" = None,
        *,
        context_gradients: bool = True,
    ) -> None:
        super().__init__()
        self.network: Any = network
        self.encoder = encoder
        self.context_gradients = context_gradients
        self.train()  # an encoder arrives in evaluation mode

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: value for name, value in self.named_parameters() if value.requires_grad}

    def forward(self, *, source: int = 0, capacity: int | None = None, **inputs: Tensor) -> Tensor:
        """Scores (B,) from the network's own keyword inputs.

        `text` and `context` are features, or token ids of one shape (B, L) with `text_mask` and
        `context_mask`. `capacity` is at least the real tokens of any one call of the encoder:
        text and context together with context gradients, and the greater of the two without.
        """
        if not inputs["text"].is_floating_point():
            inputs |= self._encode(inputs, capacity)
        return self.network(**inputs, source=source)

    def _encode(self, inputs: dict[str, Tensor], capacity: int | None) -> dict[str, Tensor]:
        if self.encoder is None:
            raise ValueError("text holds token ids, but this model has no text encoder")
        ids, mask = inputs["text"], inputs["text_mask"]
        if "context" not in inputs:
            return {"text": self.encoder(ids, mask, capacity=capacity)}
        context_ids, context_mask = inputs["context"], inputs["context_mask"]
        if self.context_gradients:
            both = torch.cat([ids, context_ids]), torch.cat([mask, context_mask])
            text, context = self.encoder(*both, capacity=capacity).chunk(2)
        else:
            text = self.encoder(ids, mask, capacity=capacity)
            with torch.no_grad():
                context = self.encoder(context_ids, context_mask, capacity=capacity)
        return {"text": text, "context": context}
