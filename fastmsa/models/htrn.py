"""HTRN: the Hierarchical Text-Guided Refinement Network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.models.network import FusionNetwork, Trace
from fastmsa.nn import CrossTransformer, ShuffleInsertFusion, TextGuidedAlignment, TransformerLayer
from fastmsa.nn.embedding import Widths


class HTRN(FusionNetwork):
    """Three scales of the text guide gated attention to audio and vision.

    Args:
        text_dim, audio_dim, vision_dim: feature widths; None leaves a modality out. For joint
            training, a list with one width per data set.
        tokens, interval, max_frames, insertion: see `ShuffleInsertFusion`.
        cross_depth: layers of the cross transformer.
        guide: the modality in the text's role.
        scales: the scales that guide an alignment layer; an MLP stands in for the others.
    """

    def __init__(
        self,
        text_dim: Widths | None = 768,
        audio_dim: Widths | None = None,
        vision_dim: Widths | None = None,
        *,
        width: int = 128,
        heads: int = 8,
        head_dim: int = 64,
        tokens: int = 10,
        interval: int = 5,
        max_frames: int = 50,
        cross_depth: int = 2,
        guide: str = "text",
        scales: Sequence[int] = (0, 1, 2),
        insertion: str = "interval",
        dropout: float = 0.0,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__((text_dim, audio_dim, vision_dim), "guide", guide)
        self.max_frames = max_frames
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        layer = {"head_dim": head_dim, "dropout": dropout, "backend": backend, **factory}
        dims = {name: self.dims[name] for name in (self.lead, *self.others)}
        self.embedding = ShuffleInsertFusion(
            dims, width, heads, tokens, interval, max_frames, insertion, **layer
        )
        self.alignment = None
        if self.others:
            self.alignment = TextGuidedAlignment(
                width, heads, 3, len(self.others), scales, backend=backend, **factory
            )
        self.scale_layers = nn.ModuleList(  # a scale that guides nothing is never read
            TransformerLayer(width, heads, **layer)
            for _ in range(max(scales) if self.others else 0)
        )
        self.cross = CrossTransformer(width, heads, cross_depth, **layer)
        self.head = nn.Linear(width, 1, **factory)

    def forward(
        self,
        text: Tensor | None = None,
        audio: Tensor | None = None,
        vision: Tensor | None = None,
        *,
        text_mask: Tensor | None = None,
        audio_mask: Tensor | None = None,
        vision_mask: Tensor | None = None,
        source: int = 0,
        trace: Trace | None = None,
    ) -> Tensor:
        """Features, (B, T, dim), and masks, (B, T), true for real frames -> scores, (B,)."""
        frames = {"text": text, "audio": audio, "vision": vision}
        masks = {"text": text_mask, "audio": audio_mask, "vision": vision_mask}
        self._check_given(frames, source)
        lead, *others = self.embedding(frames, masks, source).unbind()

        scales = [lead]
        for layer in self.scale_layers:
            scales.append(layer(scales[-1]))
        state = lead
        if self.alignment is not None:
            state = self.alignment(scales, *others, need_weights=trace is not None)
            if trace is not None:
                state, weights, gates = state
                for index, name in enumerate(self.others):
                    trace[f"attention/{name}"] = weights[:, index].transpose(0, 1)
                    trace[f"gate/{name}"] = gates[:, index].transpose(0, 1)
        if trace is not None:
            for name, tokens in zip((self.lead, *self.others), (lead, *others), strict=True):
                trace[f"representation/{name}"] = tokens.mean(1)

        # The paper also passes the last scale as queries, but only the token's row is read.
        return self._score(self.cross(None, state).squeeze(1), trace)
