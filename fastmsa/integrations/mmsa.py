"""AMTE and HTRN as models of the MMSA framework (github.com/thuiar/MMSA)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from fastmsa.errors import InputError
from fastmsa.models import amte, htrn
from fastmsa.models.sentiment import SentimentModel

if TYPE_CHECKING:
    from fastmsa.models.text_encoder import TextEncoder


def real_frames(frames: Tensor) -> tuple[Tensor, Tensor]:
    """(B, T, D) made finite, and a (B, T) mask from each clip's first non-zero frame to its last.

    MMSA passes no lengths, and its files hold NaN and infinities.
    """
    frames = frames.nan_to_num(0, 0, 0)
    filled = frames.ne(0).any(-1)
    seen = filled.cumsum(1)
    return frames, (seen > 0) & (filled | (seen < seen[:, -1:]))


def _load_encoder(args: Mapping[str, Any], backend: str) -> "TextEncoder":
    from fastmsa.models.text_encoder import TextEncoder  # transformers takes seconds to import

    if not args.get("pretrained"):
        raise InputError("args.use_bert needs args.pretrained, the text encoder's name or folder")
    encoder = TextEncoder(args["pretrained"], backend=backend)
    return encoder.requires_grad_(bool(args.get("use_finetune", True)))


class Adapter(torch.nn.Module):
    """A fusion network and its text encoder, built from MMSA's `args` and called as MMSA does.

    Args:
        args: MMSA's settings, as a mapping or a namespace. `feature_dims`, `use_bert`,
            `pretrained` and `use_finetune` are read, and `fastmsa`, a dict of `settings`.
        settings: the network's keywords, such as `backend` or `dropout`.
    """

    network_class: ClassVar[Any]
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, args: Any, **settings: Any) -> None:
        super().__init__()
        args = args if isinstance(args, Mapping) else vars(args)
        if args.get("train_mode", "regression") != "regression":
            raise InputError(f"args.train_mode must be 'regression', got {args['train_mode']!r}")
        dims = list(args.get("feature_dims", []))
        if len(dims) != 3:
            raise InputError(f"args.feature_dims must be [text, audio, vision] widths, got {dims}")
        settings = self.defaults | dict(args.get("fastmsa", {})) | settings
        encoder = None
        if args.get("use_bert"):
            encoder = _load_encoder(args, settings.get("backend", "auto"))
            dims[0] = encoder.hidden_size  # MMSA writes 768 whatever the encoder
        self.model = SentimentModel(self.network_class(*dims, **settings), encoder)

    def _tokens(self, text: Tensor, encoder: "TextEncoder") -> tuple[Tensor, Tensor]:
        if text.ndim != 3 or text.shape[1] != 3:
            raise InputError(
                f"with args.use_bert, text must be text_bert, (B, 3, L), got {tuple(text.shape)}"
            )
        ids, mask, start = text[:, 0].long(), text[:, 1].bool(), encoder.tokenizer.cls_token_id
        if start is not None and (mask[:, 0] & (ids[:, 0] != start)).any():
            raise InputError(
                f"text_bert was not made by the tokenizer of {encoder.name!r}, whose texts start "
                f"with token {start}; MMSA's files hold BERT's tokens"
            )
        return ids, mask

    def forward(self, text: Tensor, audio: Tensor, video: Tensor) -> Tensor:
        """`text_bert` (B, 3, L) or text features, and zero-padded (B, T, D) frames -> (B, 1)."""
        encoder, inputs = self.model.encoder, {}
        for name, x in (("text", text), ("audio", audio), ("vision", video)):
            if name == "text" and encoder is not None:
                inputs[name], inputs[f"{name}_mask"] = self._tokens(x, encoder)
            elif name in self.model.network.dims:
                inputs[name], inputs[f"{name}_mask"] = real_frames(x)
        return self.model(**inputs).unsqueeze(1)


class AMTE(Adapter):
    """`fastmsa.AMTE` without its context, since MMSA passes no earlier clip. See `Adapter`."""

    network_class = amte.AMTE
    defaults: ClassVar[dict[str, Any]] = {"context": False}


class HTRN(Adapter):
    """`fastmsa.HTRN`. See `Adapter`."""

    network_class = htrn.HTRN
