"""AMTE: the Adaptive Multimodal Transformer based on Exchanging."""

from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.errors import InputError
from fastmsa.functional.checks import check_choice
from fastmsa.models.fusions import FUSIONS
from fastmsa.models.network import MODALITIES, FusionNetwork, Trace
from fastmsa.nn import CrossModalExchange, HyperModalExchange, TokenEmbedding, TransformerLayer
from fastmsa.nn.embedding import Widths


class AMTE(FusionNetwork):
    """Audio and vision exchange with three scales of the text; the text exchanges with their sum.

    Args:
        text_dim, audio_dim, vision_dim: feature widths; None leaves a modality out. For joint
            training, a list with one width per data set.
        ratio, residual: see `ExchangeLayer`.
        depth: layers of the cross-modal fusion.
        fusion: `"exchange"`, `"add"`, `"concat"`, `"cross_attention"` or `"low_rank"`.
        dominant: the modality in the text's role, or `"hyper"` to swap the final fusion's sides.
        context: whether the previous clip's text is read.
        hyper_modal: if false, the embedded audio and vision are summed with no exchange.
        cross_modal: if false, the head reads the text and the hyper-modal state side by side.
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
        tokens: int = 8,
        ratio: float = 0.2,
        depth: int = 3,
        residual: bool = True,
        dropout: float = 0.0,
        fusion: str = "exchange",
        dominant: str = "text",
        context: bool = True,
        hyper_modal: bool = True,
        cross_modal: bool = True,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        hyper_leads = check_choice("dominant", dominant, (*MODALITIES, "hyper")) == "hyper"
        super().__init__(
            (text_dim, audio_dim, vision_dim), "dominant", "text" if hyper_leads else dominant
        )
        if hyper_leads and not self.others:
            raise InputError("dominant='hyper' needs audio or vision")
        check_choice("fusion", fusion, ("exchange", *FUSIONS))
        self.hyper_leads, self.uses_context = hyper_leads, context and "text" in self.dims
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        layer = {"head_dim": head_dim, "dropout": dropout, "backend": backend, **factory}
        exchange = {"ratio": ratio, "residual": residual, "backend": backend, **factory}

        dims = {self.lead: self.dims[self.lead]}
        if self.uses_context:
            dims["context"] = self.dims["text"]
        self.scaled = len(dims)  # the lead and the context each go through two more layers
        dims |= {name: self.dims[name] for name in self.others}
        self.embedding = TokenEmbedding(dims, width, heads, tokens, **layer)
        self.scale_layers = nn.ModuleList(
            TransformerLayer(width, heads, branches=self.scaled, **layer) for _ in range(2)
        )
        self.hyper = None
        if hyper_modal and self.others:
            self.hyper = HyperModalExchange(width, heads, tokens, 3, len(self.others), **exchange)
        self.fusion: nn.Module | None = None
        if cross_modal and fusion == "exchange":
            self.fusion = CrossModalExchange(width, heads, depth, **exchange)
        elif cross_modal:
            self.fusion = FUSIONS[fusion](width, heads, depth, layer)
        parts = (1 if cross_modal else 2) + self.uses_context
        self.head = nn.Linear(parts * width, 1, **factory)

    def _hyper_state(
        self, others: list[Tensor], scales: list[Tensor], trace: Trace | None
    ) -> Tensor:
        if self.hyper is None:
            return sum(others, torch.zeros_like(scales[0]))
        if trace is None:  # a donor is read only through its mean
            is_donor = isinstance(self.fusion, CrossModalExchange) and not self.hyper_leads
            return self.hyper(others, scales, mean=is_donor)
        state, _, exchanged = self.hyper(others, scales, need_weights=True)
        for index, name in enumerate(self.others):
            trace[f"exchanged/{name}"] = exchanged[:, index].transpose(0, 1)
        return state

    def _fuse(self, lead: Tensor, hyper: Tensor, trace: Trace | None) -> list[Tensor]:
        if self.fusion is None:
            return [lead, hyper]
        x, donor = (hyper, lead) if self.hyper_leads else (lead, hyper)
        if not isinstance(self.fusion, CrossModalExchange):
            return [self.fusion(x, donor)]
        if trace is None:
            return [self.fusion(x, donor, mean=True)]
        fused, _, exchanged = self.fusion(x, donor, need_weights=True)
        trace["exchanged/fused"] = exchanged.transpose(0, 1)
        return [fused]

    def forward(
        self,
        text: Tensor | None = None,
        audio: Tensor | None = None,
        vision: Tensor | None = None,
        context: Tensor | None = None,
        *,
        text_mask: Tensor | None = None,
        audio_mask: Tensor | None = None,
        vision_mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        source: int = 0,
        trace: Trace | None = None,
    ) -> Tensor:
        """Features, (B, T, dim), and masks, (B, T), true for real frames -> scores, (B,).

        No `context` is the same as an empty one.
        """
        frames = {"text": text, "context": context, "audio": audio, "vision": vision}
        masks = {
            "text": text_mask,
            "context": context_mask,
            "audio": audio_mask,
            "vision": vision_mask,
        }
        self._check_given(frames, source)
        embedded = self.embedding(frames, masks, source)
        scaled, rest = embedded.split_with_sizes([self.scaled, len(self.others)])
        others = list(rest.unbind())

        levels = [scaled]
        for layer in self.scale_layers:
            levels.append(layer(levels[-1]))
        by_branch = torch.stack(levels, 1).unbind()
        scales = list(by_branch[0].unbind())
        hyper = self._hyper_state(others, scales, trace)
        parts = self._fuse(scales[-1], hyper, trace)
        if self.uses_context:
            parts.append(by_branch[1][-1])

        if trace is not None:
            named = zip(
                (self.lead, "hyper", *self.others), (scales[0], hyper, *others), strict=True
            )
            trace.update({f"representation/{name}": tokens.mean(1) for name, tokens in named})
        means = [part.mean(1, dtype=self.head.weight.dtype) for part in parts]
        return self._score(torch.cat(means, -1), trace)
