"""Operations, each with fused Triton kernels and a PyTorch reference."""

from fastmsa.functional.attention import packed_attention
from fastmsa.functional.backend import resolve_backend
from fastmsa.functional.dual_attention import gated_dual_attention
from fastmsa.functional.exchange import exchange_add, exchange_attention

__all__ = [
    "exchange_add",
    "exchange_attention",
    "gated_dual_attention",
    "packed_attention",
    "resolve_backend",
]
