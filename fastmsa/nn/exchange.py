"""AMTE's exchange attention, and the two stacks made of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastmsa.errors import InputError
from fastmsa.functional.attention import Stream, attention_weights
from fastmsa.functional.backend import check_backend, use_triton
from fastmsa.functional.checks import Arguments, check_counts, check_fraction
from fastmsa.functional.exchange import attend_and_exchange, mean_of_exchange_attention
from fastmsa.functional.linear import Projection, Weights, layer_norm, linears
from fastmsa.functional.padding import reads_lengths, token_mean, zero_padding
from fastmsa.nn.weights import LinearWeights, NormWeights, head_size, parameter


class Exchange(NamedTuple):
    """What an exchange module returns with `need_weights=True`."""

    output: Tensor
    weights: Tensor  # (B, N, N), averaged over heads
    exchanged: Tensor  # (B, N), boolean


class ExchangeAttention(nn.Module):
    """Multi-head self-attention, after which the least attended tokens get the donor's mean added.

    It has `torch.nn.MultiheadAttention`'s parameters, and equals that module at ratio 0.
    With `branches=G`, inputs and results have a leading axis of G.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        ratio: float = 0.2,
        *,
        bias: bool = True,
        branches: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.branches = embed_dim, num_heads, branches
        self.head_dim = head_size(embed_dim, num_heads)
        self.ratio, self.backend = check_fraction("ratio", ratio), check_backend(backend)
        factory: dict[str, Any] = {"branches": branches, "device": device, "dtype": dtype}
        self.in_proj_weight = parameter(3 * embed_dim, embed_dim, **factory)
        self.in_proj_bias = parameter(3 * embed_dim, **factory) if bias else None
        self.out_proj = LinearWeights(embed_dim, embed_dim, bias, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (1.5 / self.embed_dim) ** 0.5  # Xavier's, as in MultiheadAttention
        nn.init.uniform_(self.in_proj_weight, -bound, bound)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def _norm_and_residual(self) -> tuple[Weights | None, bool]:
        return None, False

    def forward(
        self,
        x: Tensor,
        donor: Tensor,
        mask: Tensor | None = None,
        donor_mask: Tensor | None = None,
        *,
        need_weights: bool = False,
        mean: bool = False,
    ) -> Any:
        """(B, N, D) and (B, M, D) -> (B, N, D), or an `Exchange`. Masks are true for real tokens.

        With `mean`, the output is the mean of its real rows, (B, 1, D), which takes less work.
        """
        batch = "B" if self.branches is None else "G B"
        arguments = Arguments("x", x, f"{batch} N D", D=self.embed_dim, G=self.branches or 0)
        arguments.floats("donor", donor, f"{batch} M D")
        arguments.mask("mask", mask, f"{batch} N")
        arguments.mask("donor_mask", donor_mask, f"{batch} M")
        norm, residual = self._norm_and_residual()
        if mean and mask is None and donor_mask is None and not need_weights and self._pools(x):
            return self._mean(x, donor)
        x = zero_padding(x, mask)
        projection = Projection(x, (self.in_proj_weight, self.in_proj_bias), norm)
        qkv = linears([projection], backend=self.backend)[0].flatten(0, -3)
        q, k, v = qkv.unflatten(-1, (3, self.num_heads, self.head_dim)).unbind(2)
        mask, donor_mask = [None if m is None else m.flatten(0, -2) for m in (mask, donor_mask)]
        y, exchanged = attend_and_exchange(
            q,
            Stream(k, v, mask),
            donor.flatten(0, -3),
            self.ratio,
            self.out_proj.pair,
            x.flatten(0, -3) if residual else None,
            donor_mask,
            self.backend,
        )
        y = (token_mean(y, mask).to(y.dtype) if mean else y).unflatten(0, x.shape[:-2])
        if not need_weights:
            return y
        weights = zero_padding(attention_weights(q, k, mask).mean(1), mask)
        return Exchange(y, *[t.unflatten(0, x.shape[:-2]) for t in (weights, exchanged)])

    def _pools(self, x: Tensor) -> bool:
        """The shortcut trades arithmetic for more operations, which pays on a CPU's batches."""
        return reads_lengths(x) and x.shape[:-1].numel() >= 256 and not use_triton(self.backend, x)

    def _mean(self, x: Tensor, donor: Tensor) -> Tensor:
        norm, residual = self._norm_and_residual()
        tensors: Any = x if norm is None else layer_norm(x, norm), donor
        tensors += self.in_proj_weight, self.in_proj_bias, *self.out_proj.pair
        single = self.branches is None
        normed, donor, *maps = [t[None] if single and t is not None else t for t in tensors]
        qkv, out = (maps[0], maps[1]), (maps[2], maps[3])
        y = mean_of_exchange_attention(normed, donor, self.ratio, qkv, out, self.num_heads)
        y = y[0] if single else y
        return y + x.mean(-2, keepdim=True) if residual else y

    def extra_repr(self) -> str:
        return (
            f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, ratio={self.ratio}, "
            f"backend={self.backend!r}"
        )


class ExchangeLayer(ExchangeAttention):
    """`ExchangeAttention` on LayerNorm(x), with x as residual. Further keywords are its own."""

    def __init__(
        self,
        width: int = 128,
        heads: int = 8,
        ratio: float = 0.2,
        residual: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(width, heads, ratio, **options)
        weight = self.in_proj_weight
        self.norm = NormWeights(width, self.branches, device=weight.device, dtype=weight.dtype)
        self.residual = residual

    def _norm_and_residual(self) -> tuple[Weights | None, bool]:
        return self.norm.pair, self.residual

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, residual={self.residual}"


class HyperModalExchange(nn.Module):
    """Exchanges each of `streams` inputs with each of `depth` donors, and sums them into a state.

    The exchanges are independent, so they are branches of one `ExchangeLayer`, donor by donor.
    Further keywords are that layer's.
    """

    def __init__(
        self,
        width: int = 128,
        heads: int = 8,
        tokens: int = 8,
        depth: int = 3,
        streams: int = 2,
        **layer: Any,
    ) -> None:
        super().__init__()
        check_counts(tokens=tokens, depth=depth, streams=streams)
        self.depth, self.streams = depth, streams
        self.exchange = ExchangeLayer(width, heads, branches=depth * streams, **layer)
        weight = self.exchange.in_proj_weight
        factory: dict[str, Any] = {"device": weight.device, "dtype": weight.dtype}
        # A map of concatenated features is a sum of one map per part.
        self.merge = LinearWeights(width, width, False, depth * streams, **factory)
        self.state = parameter(tokens, width, **factory)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.state)

    def forward(
        self,
        inputs: Sequence[Tensor],
        donors: Sequence[Tensor],
        *,
        need_weights: bool = False,
        mean: bool = False,
    ) -> Any:
        """`streams` of (B, tokens, width) and `depth` of (B, M, width) -> (B, tokens, width).

        `mean` is `ExchangeAttention`'s. An `Exchange` holds weights and exchanged tokens with
        leading axes (depth, streams).
        """
        if (len(inputs), len(donors)) != (self.streams, self.depth):
            raise InputError(
                f"expected {self.streams} inputs and {self.depth} donors, "
                f"got {len(inputs)} and {len(donors)}"
            )
        tokens, width = self.state.shape
        x = torch.stack(list(inputs))
        Arguments("inputs", x, "streams B tokens width", tokens=tokens, width=width)
        x = x.repeat(self.depth, 1, 1, 1)
        if reads_lengths(x):  # on a CPU, copying whole donors costs more than a further step
            donors = token_mean(torch.stack(list(donors)), None).to(donors[0].dtype).unbind()
        donor = torch.stack([donor for donor in donors for _ in range(self.streams)])
        result = self.exchange(x, donor, need_weights=need_weights, mean=mean)
        projection = Projection(result.output if need_weights else result, self.merge.pair)
        shifts = linears([projection], backend=self.exchange.backend)[0]
        state = (self.state.mean(0) if mean else self.state) + shifts.sum(0, dtype=shifts.dtype)
        if not need_weights:
            return state
        return Exchange(state, *[t.unflatten(0, (self.depth, self.streams)) for t in result[1:]])


class CrossModalExchange(nn.Module):
    """`depth` exchange layers in a row, with one donor. Further keywords are `ExchangeLayer`'s."""

    def __init__(self, width: int = 128, heads: int = 8, depth: int = 3, **layer: Any) -> None:
        super().__init__()
        check_counts(depth=depth)
        self.layers = nn.ModuleList(ExchangeLayer(width, heads, **layer) for _ in range(depth))

    def forward(
        self,
        x: Tensor,
        donor: Tensor,
        mask: Tensor | None = None,
        donor_mask: Tensor | None = None,
        *,
        need_weights: bool = False,
        mean: bool = False,
    ) -> Any:
        """As `ExchangeAttention`. An `Exchange` has a leading axis of `depth` on its last two."""
        steps: list[Any] = []
        for layer in self.layers:
            options = {
                "need_weights": need_weights,
                "mean": mean and len(steps) + 1 == len(self.layers),
            }
            steps.append(layer(x, donor, mask, donor_mask, **options))
            x = steps[-1].output if need_weights else steps[-1]
        if not need_weights:
            return x
        weights, exchanged = [torch.stack([step[i] for step in steps]) for i in (1, 2)]
        return Exchange(x, weights, exchanged)
