"""The layers of AMTE and HTRN, each usable alone. All are batch first."""

from fastmsa.nn.alignment import TextGuidedAlignment
from fastmsa.nn.embedding import ShuffleInsertFusion, TokenEmbedding
from fastmsa.nn.exchange import (
    CrossModalExchange,
    ExchangeAttention,
    ExchangeLayer,
    HyperModalExchange,
)
from fastmsa.nn.transformer import CrossLayer, CrossTransformer, TransformerLayer

__all__ = [
    "CrossLayer",
    "CrossModalExchange",
    "CrossTransformer",
    "ExchangeAttention",
    "ExchangeLayer",
    "HyperModalExchange",
    "ShuffleInsertFusion",
    "TextGuidedAlignment",
    "TokenEmbedding",
    "TransformerLayer",
]
