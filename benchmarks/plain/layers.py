"""The plain equal of each `fastmsa.nn` module. All are batch first."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.plain import operations

MAX_POSITIONS = 8192


class Attending(nn.Module):
    """A module with attention: an explicit softmax, or SDPA once `sdpa` is set."""

    sdpa = False

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def split_heads(self, *tensors: Tensor) -> list[Tensor]:
        return [x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in tensors]


class Layer(Attending):
    """A pre-norm transformer layer. With `cross`, keys and values come from another sequence."""

    def __init__(self, width: int, heads: int, head_dim: int, cross: bool = False) -> None:
        super().__init__(heads)
        inner = heads * head_dim
        self.norm = nn.LayerNorm(width)
        if cross:
            self.source_norm = nn.LayerNorm(width)
            self.query = nn.Linear(width, inner, bias=False)
            self.key_value = nn.Linear(width, 2 * inner, bias=False)
        else:
            self.qkv = nn.Linear(width, 3 * inner, bias=False)
        self.out = nn.Linear(inner, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, width)
        self.down = nn.Linear(width, width)

    def forward(
        self, x: Tensor, source: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if source is None:
            q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        else:
            q = self.query(self.norm(x))
            k, v = self.key_value(self.source_norm(source)).chunk(2, -1)
        x = x + self.out(operations.attend(*self.split_heads(q, k, v), self.sdpa, mask))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Embedding(nn.Module):
    """What both papers' embeddings hold: a projection, sinusoidal positions and a layer."""

    positions: Tensor

    def __init__(self, input_dim: int, width: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.projection = nn.Linear(input_dim, width)
        self.layer = Layer(width, heads, head_dim)
        rates = 10000 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
        angles = torch.arange(MAX_POSITIONS)[:, None] * rates
        table = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]
        self.register_buffer("positions", table, persistent=False)


class TokenEmbedding(Embedding):
    """AMTE's: learned tokens go in front, and their rows are kept."""

    def __init__(self, input_dim: int, width: int, heads: int, head_dim: int, tokens: int) -> None:
        super().__init__(input_dim, width, heads, head_dim)
        self.tokens = nn.Parameter(torch.zeros(tokens, width))

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        kept = len(self.tokens)
        x = self.projection(frames.where(mask[..., None], 0))
        x = torch.cat([self.tokens.expand(len(x), -1, -1), x], 1)
        mask = F.pad(mask, (kept, 0), value=True)
        return self.layer(x + self.positions[mask.cumsum(1) - 1], mask=mask)[:, :kept]


class ShuffleInsertFusion(Embedding):
    """HTRN's: a zero token follows every `interval` frames, and the first rows are kept."""

    def __init__(self, *sizes: int, tokens: int, interval: int, max_frames: int) -> None:
        super().__init__(*sizes)
        self.kept, self.interval, self.max_frames = tokens, interval, max_frames

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        first_real = (~mask).byte().argsort(dim=1, stable=True)[:, : self.max_frames]
        mask = mask.gather(1, first_real)[..., None]
        frames = frames.gather(1, first_real[..., None].expand(-1, -1, frames.shape[2]))
        x = self.projection(frames.where(mask, 0)) * mask

        groups = max(-(-x.shape[1] // self.interval), -(-self.kept // (self.interval + 1)))
        x, mask = (
            F.pad(t, (0, 0, 0, groups * self.interval - t.shape[1])).unflatten(1, (groups, -1))
            for t in (x, mask)
        )
        x = F.pad(x, (0, 0, 0, 1)).flatten(1, 2)
        # A zero token is real if it closes a full group, or if it makes up the kept rows.
        mask = torch.cat([mask, mask[:, :, -1:]], 2).flatten(1)
        mask = mask | (torch.arange(mask.shape[1], device=mask.device) < self.kept)
        return self.layer(x + self.positions[: x.shape[1]], mask=mask)[:, : self.kept]


class ExchangeAttention(Attending):
    def __init__(self, width: int, heads: int, ratio: float) -> None:
        super().__init__(heads)
        self.ratio = ratio
        self.in_proj_weight = nn.Parameter(torch.zeros(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, donor: Tensor, residual: Tensor | None = None) -> Tensor:
        qkv = F.linear(x, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        return operations.exchange_attention(
            *self.split_heads(*qkv),
            donor,
            self.ratio,
            out_weight=self.out_proj.weight,
            out_bias=self.out_proj.bias,
            residual=residual,
            sdpa=self.sdpa,
        )


class ExchangeLayer(ExchangeAttention):
    def __init__(self, width: int, heads: int, ratio: float, residual: bool) -> None:
        super().__init__(width, heads, ratio)
        self.norm, self.residual = nn.LayerNorm(width), residual

    def forward(self, x: Tensor, donor: Tensor) -> Tensor:
        return super().forward(self.norm(x), donor, x if self.residual else None)


class HyperModalExchange(nn.Module):
    """Per text scale, `exchanges` has a layer for audio and one for vision."""

    def __init__(self, exchanges: Sequence[Sequence[nn.Module]], tokens: int, width: int) -> None:
        super().__init__()
        self.exchanges = nn.ModuleList(map(nn.ModuleList, exchanges))
        self.merges = nn.ModuleList(
            nn.Linear(len(layers) * width, width, bias=False) for layers in exchanges
        )
        self.state = nn.Parameter(torch.zeros(tokens, width))

    def forward(self, inputs: Sequence[Tensor], donors: Sequence[Tensor]) -> Tensor:
        state = self.state
        for layers, merge, donor in zip(self.exchanges, self.merges, donors, strict=True):
            exchanged = [layer(x, donor) for layer, x in zip(layers, inputs, strict=True)]
            state = state + merge(torch.cat(exchanged, -1))
        return state


class CrossModalExchange(nn.ModuleList):
    def forward(self, x: Tensor, donor: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, donor)
        return x


class AlignmentLayer(Attending):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(heads)
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.streams = nn.ModuleList(
            nn.ModuleDict(
                {
                    "norm": nn.LayerNorm(width),
                    "key_value": nn.Linear(width, 2 * width, bias=False),
                    "gate": nn.Linear(width, 1),
                }
            )
            for _ in ("audio", "vision")
        )
        self.out = nn.Linear(width, width)

    def forward(self, text: Tensor, audio: Tensor, vision: Tensor, state: Tensor) -> Tensor:
        projected, gates = [self.query(self.norm(text))], []
        for stream, x in zip(self.streams, (audio, vision), strict=True):
            projected += stream.key_value(stream.norm(x)).chunk(2, -1)
            gates.append(stream.gate(x))
        return operations.gated_dual_attention(
            *self.split_heads(*projected),
            *gates,
            out_weight=self.out.weight,
            out_bias=self.out.bias,
            residual=state,
            sdpa=self.sdpa,
        )


class TextGuidedAlignment(nn.ModuleList):
    def forward(self, text: Sequence[Tensor], audio: Tensor, vision: Tensor) -> Tensor:
        state = text[0]
        for layer, scale in zip(self, text, strict=True):
            state = layer(scale, audio, vision, state)
        return state


class CrossTransformer(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.token = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        token = self.token.expand(len(x), 1, -1)
        x, source = torch.cat([token, x], 1), torch.cat([token, source], 1)
        for layer in self.layers:
            x = layer(x, source)
        return x
