"""A model with ALMT's structure, which stands in for yours.

It takes text features where ALMT runs BERT. The default sizes are ALMT's for unaligned MOSI.
The patching example, tests and benchmark use it.
"""

import torch
from torch import nn


class Heads(nn.Module):
    maps = ("to_q", "to_k", "to_v")

    def __init__(self, width, heads, head_dim):
        super().__init__()
        self.heads, self.sdpa = heads, False  # ALMT writes its softmax out
        for name in self.maps:
            self.add_module(name, nn.Linear(width, heads * head_dim, bias=False))
        self.to_out = nn.Sequential(nn.Linear(heads * head_dim, width), nn.Dropout(0.0))

    def attend(self, q, k, v):
        q, k, v = [x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (q, k, v)]
        if self.sdpa:
            y = nn.functional.scaled_dot_product_attention(q, k, v)
        else:
            y = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        return y.transpose(1, 2).flatten(2)

    def forward(self, q, k, v):
        return self.to_out(self.attend(self.to_q(q), self.to_k(k), self.to_v(v)))


class HyperHeads(Heads):
    maps = ("to_q", "to_k_ta", "to_k_tv", "to_v_ta", "to_v_tv")

    def forward(self, text, audio, vision, state):
        q = self.to_q(text)
        heard = self.attend(q, self.to_k_ta(audio), self.to_v_ta(audio))
        seen = self.attend(q, self.to_k_tv(vision), self.to_v_tv(vision))
        return state + self.to_out(heard + seen)


class Normed(nn.Module):
    """`fn` behind a LayerNorm for each of its inputs."""

    def __init__(self, width, names, fn):
        super().__init__()
        self.names = tuple(names.split())
        for name in self.names:
            self.add_module(name, nn.LayerNorm(width))
        self.fn = fn

    def forward(self, *inputs):
        pairs = zip(self.names, inputs, strict=True)
        return self.fn(*[getattr(self, name)(x) for name, x in pairs])


class Stack(nn.Module):
    def __init__(self, width, heads, head_dim, depth):
        super().__init__()
        self.layers = nn.ModuleList()
        for _ in range(depth):
            attention = Normed(width, "norm_q norm_k norm_v", Heads(width, heads, head_dim))
            mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            self.layers.append(nn.ModuleList([attention, Normed(width, "norm", mlp)]))

    def forward(self, x, every_layer=False):
        states = [x]
        for attention, mlp in self.layers:
            x = x + attention(x, x, x)
            x = x + mlp(x)
            states.append(x)
        return states if every_layer else x


class CrossStack(Stack):
    def forward(self, source, x):
        for attention, mlp in self.layers:
            x = x + attention(x, source, source)
            x = x + mlp(x)
        return x


class Prefix(nn.Module):
    """Puts learned tokens in front and adds learned positions."""

    def __init__(self, tokens, length, width):
        super().__init__()
        self.tokens = nn.Parameter(torch.zeros(1, tokens, width))
        self.positions = nn.Parameter(torch.randn(1, tokens + length, width))

    def forward(self, x):
        x = torch.cat([self.tokens.expand(x.shape[0], -1, -1), x], 1)
        return x + self.positions[:, : x.shape[1]]


class Fusion(nn.Module):
    def __init__(self, tokens, width, stack):
        super().__init__()
        self.prefix, self.stack = Prefix(1, tokens, width), stack

    def forward(self, source, x):
        return self.stack(self.prefix(source), self.prefix(x))


class StandIn(nn.Module):
    def __init__(
        self, dims=(768, 5, 20), lengths=(50, 375, 500), width=128, heads=8, head_dim=64, tokens=8
    ):
        super().__init__()
        self.dims, self.lengths, self.tokens = dims, lengths, tokens
        sizes = width, heads, head_dim
        self.text, self.audio, self.vision = [
            nn.Sequential(nn.Linear(dim, width), Prefix(tokens, length, width), Stack(*sizes, 1))
            for dim, length in zip(dims, lengths, strict=True)
        ]
        self.scales = Stack(*sizes, 2)
        self.state = nn.Parameter(torch.ones(1, tokens, width))
        self.hyper = nn.ModuleList(
            Normed(width, "norm1 norm2 norm3 norm4", HyperHeads(width, heads, width // heads))
            for _ in range(3)
        )
        self.fusion = Fusion(tokens, width, CrossStack(*sizes, 2))
        self.head = nn.Linear(width, 1)

    def forward(self, text, audio, vision):
        scales = self.scales(self.text(text)[:, : self.tokens], True)
        audio = self.audio(audio)[:, : self.tokens]
        vision = self.vision(vision)[:, : self.tokens]
        state = self.state.expand_as(audio)
        for layer, scale in zip(self.hyper, scales, strict=True):
            state = layer(scale, audio, vision, state)
        return self.head(self.fusion(state, scales[-1])[:, 0])

    def random_inputs(self, batch):
        shapes = zip(self.lengths, self.dims, strict=True)
        return tuple(torch.randn(batch, *shape).to(self.state) for shape in shapes)
