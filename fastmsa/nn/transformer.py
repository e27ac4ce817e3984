"""Pre-norm transformer layers with a GELU MLP and no q/k/v bias."""

from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.functional.attention import Stream, attention
from fastmsa.functional.backend import check_backend, use_triton
from fastmsa.functional.checks import Arguments, check_counts, check_fraction
from fastmsa.functional.linear import Projection, feed_forward, layer_norm, linears
from fastmsa.functional.padding import zero_padding
from fastmsa.functional.pooling import pooled_attention
from fastmsa.nn.weights import LinearWeights, NormWeights, parameter


class Layer(nn.Module):
    """What all the layers share: the norm before attention, and everything after attention."""

    def __init__(
        self,
        width: int = 128,
        heads: int = 8,
        head_dim: int = 64,
        mlp_dim: int | None = None,
        dropout: float = 0.0,
        *,
        branches: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        mlp_dim = width if mlp_dim is None else mlp_dim
        check_counts(width=width, heads=heads, head_dim=head_dim, mlp_dim=mlp_dim)
        self.width, self.heads, self.head_dim, self.branches = width, heads, head_dim, branches
        self.dropout, self.backend = check_fraction("dropout", dropout), check_backend(backend)
        factory: dict[str, Any] = {"branches": branches, "device": device, "dtype": dtype}
        self.norm = NormWeights(width, **factory)
        self._add_projections(heads * head_dim, factory)
        self.out = LinearWeights(heads * head_dim, width, **factory)
        self.mlp_norm = NormWeights(width, **factory)
        self.up = LinearWeights(width, mlp_dim, **factory)
        self.down = LinearWeights(mlp_dim, width, **factory)

    def _add_projections(self, inner: int, factory: dict[str, Any]) -> None:
        self.qkv = LinearWeights(self.width, 3 * inner, bias=False, **factory)

    def _arguments(self, x: Tensor, mask: Tensor | None) -> Arguments:
        shape = "B N D" if self.branches is None else "G B N D"
        arguments = Arguments("x", x, shape, D=self.width, G=self.branches or 0)
        arguments.mask("mask", mask, shape[:-2])
        return arguments

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        shape = q.shape
        q, k, v = [t.flatten(0, -3).unflatten(-1, (self.heads, self.head_dim)) for t in (q, k, v)]
        stream = Stream(k, v, None if mask is None else mask.flatten(0, -2))
        return attention(q, [stream], backend=self.backend).reshape(shape)

    def _finish(self, attended: Tensor, residual: Tensor, out_weight: Tensor) -> Tensor:
        weights = (out_weight, self.out.bias), self.mlp_norm.pair, self.up.pair, self.down.pair
        dropout = self.dropout if self.training else 0.0
        return feed_forward(attended, residual, *weights, dropout=dropout, backend=self.backend)

    def extra_repr(self) -> str:
        return (
            f"width={self.width}, heads={self.heads}, head_dim={self.head_dim}, "
            f"dropout={self.dropout}, backend={self.backend!r}"
        )


class TransformerLayer(Layer):
    """Self-attention and MLP. With `branches=G`, inputs have a leading axis of G."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, N, width) -> the same, with zeros where `mask`, (B, N), is false."""
        self._arguments(x, mask)
        x = zero_padding(x, mask)
        (qkv,) = linears([Projection(x, self.qkv.pair, self.norm.pair)], backend=self.backend)
        q, k, v = qkv.chunk(3, -1)
        return zero_padding(self._finish(self._attend(q, k, v, mask), x, self.out.weight), mask)


class CrossLayer(Layer):
    """Attention from `x` to `source`, and MLP."""

    def _add_projections(self, inner: int, factory: dict[str, Any]) -> None:
        self.source_norm = NormWeights(self.width, **factory)
        self.query = LinearWeights(self.width, inner, bias=False, **factory)
        self.key_value = LinearWeights(self.width, 2 * inner, bias=False, **factory)

    def forward(
        self,
        x: Tensor,
        source: Tensor,
        mask: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Tensor:
        """(B, N, width) and (B, M, width) -> (B, N, width), with zeros where `mask` is false."""
        arguments = self._arguments(x, mask)
        shape = "B M D" if self.branches is None else "G B M D"
        arguments.floats("source", source, shape)
        arguments.mask("source_mask", source_mask, shape[:-2])
        x, source = zero_padding(x, mask), zero_padding(source, source_mask)
        # For one query, projecting every key and value is wasted work; but it is fewer launches.
        single = x.ndim == 3 and x.shape[1] == 1 and source_mask is None
        if single and not use_triton(self.backend, x):
            key, value = self.key_value.weight.chunk(2)
            attended, _ = pooled_attention(
                layer_norm(x, self.norm.pair),
                layer_norm(source, self.source_norm.pair),
                (self.query.weight, key, value, self.out.weight),
                self.heads,
                backend="reference",
            )
        else:
            queries = Projection(x, self.query.pair, self.norm.pair)
            keys = Projection(source, self.key_value.pair, self.source_norm.pair)
            q, key_value = linears([queries, keys], backend=self.backend)
            k, v = key_value.chunk(2, -1)
            attended = self._attend(q, k, v, source_mask)
        return zero_padding(self._finish(attended, x, self.out.weight), mask)


class CrossTransformer(nn.Module):
    """HTRN's final fusion: a learned token goes before both inputs of `depth` cross layers.

    Further keywords are `CrossLayer`'s.
    """

    def __init__(
        self,
        width: int = 128,
        heads: int = 8,
        depth: int = 2,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **layer: Any,
    ) -> None:
        super().__init__()
        check_counts(depth=depth)
        self.layers = nn.ModuleList(
            CrossLayer(width, heads, device=device, dtype=dtype, **layer) for _ in range(depth)
        )
        self.token = parameter(width, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.token)

    def forward(
        self, x: Tensor | None, source: Tensor, source_mask: Tensor | None = None
    ) -> Tensor:
        """(B, N, width) and (B, M, width) -> (B, 1 + N, width), the token first.

        Queries never attend to each other, so the token's row does not depend on `x`. Pass None
        to compute that row alone.
        """
        arguments = Arguments("source", source, "B M D", D=self.token.shape[0])
        arguments.mask("source_mask", source_mask, "B M")
        queries = self.token.to(source.dtype).expand(source.shape[0], 1, -1)
        source = torch.cat([queries, source], 1)
        if source_mask is not None:
            source_mask = nn.functional.pad(source_mask.bool(), (1, 0), value=True)
        if x is not None:
            arguments.floats("x", x, "B N D")
            queries = torch.cat([queries, x], 1)
        for layer in self.layers:
            queries = layer(queries, source, source_mask=source_mask)
        return queries
