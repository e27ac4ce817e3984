"""HTRN's text-guided alignment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastmsa.errors import InputError
from fastmsa.functional.attention import Stream, attention, attention_weights
from fastmsa.functional.backend import check_backend
from fastmsa.functional.checks import Arguments, check_counts
from fastmsa.functional.linear import Projection, linears
from fastmsa.functional.padding import zero_padding
from fastmsa.nn.weights import LinearWeights, NormWeights, head_size


class Alignment(NamedTuple):
    """What `TextGuidedAlignment` returns with `need_weights=True`."""

    output: Tensor
    weights: Tensor  # (guided layers, streams, B, N, N), averaged over heads
    gates: Tensor  # (guided layers, streams, B, N), after the sigmoid


class StreamWeights(nn.Module):
    """One stream's norm, keys, values and gate, for every guided layer."""

    def __init__(self, width: int, **factory: Any) -> None:
        super().__init__()
        self.norm = NormWeights(width, **factory)
        self.key_value = LinearWeights(width, 2 * width, bias=False, **factory)
        self.gate = LinearWeights(width, 1, **factory)


class TextGuidedAlignment(nn.Module):
    """`depth` layers, each adding a text scale's gated attention to audio and vision to a state.

    No layer's queries, keys, values or gates depend on the state, so all are projected at once.

    Args:
        streams: 2 for audio and vision, or 1 for either alone.
        scales: the layers that are guided, by default all. An MLP stands in for each of the others.
    """

    def __init__(
        self,
        width: int = 128,
        heads: int = 8,
        depth: int = 1,
        streams: int = 2,
        scales: Sequence[int] | None = None,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(depth=depth)
        if streams not in (1, 2):
            raise InputError(f"streams must be 1 or 2, got {streams!r}")
        self.scales = tuple(range(depth) if scales is None else sorted(set(scales)))
        if not self.scales or not set(self.scales) <= set(range(depth)):
            raise InputError(f"scales must be some of {tuple(range(depth))}, got {scales!r}")
        self.width, self.heads, self.head_dim = width, heads, head_size(width, heads)
        self.depth, self.backend = depth, check_backend(backend)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.stand_ins = nn.ModuleDict(
            {
                str(index): nn.Sequential(
                    nn.LayerNorm(width, **factory),
                    nn.Linear(width, width, **factory),
                    nn.GELU(),
                    nn.Linear(width, width, **factory),
                )
                for index in range(depth)
                if index not in self.scales
            }
        )
        factory["branches"] = len(self.scales)
        self.norm = NormWeights(width, **factory)
        self.query = LinearWeights(width, width, bias=False, **factory)
        self.streams: Any = nn.ModuleList(StreamWeights(width, **factory) for _ in range(streams))
        self.out = LinearWeights(width, width, **factory)

    def _project(
        self, guides: Sequence[Tensor], inputs: Sequence[tuple[Tensor, Tensor | None]]
    ) -> tuple[Sequence[Tensor], list[list[Stream]]]:
        """Each guided layer's queries and streams."""
        projections = [Projection(torch.stack(list(guides)), self.query.pair, self.norm.pair)]
        for (x, mask), weights in zip(inputs, self.streams, strict=True):
            x = zero_padding(x, mask)[None]
            projections.append(Projection(x, weights.key_value.pair, weights.norm.pair))
            projections.append(Projection(x, weights.gate.pair))
        queries, *rest = linears(projections, backend=self.backend)
        streams: list[list[Stream]] = [[] for _ in guides]
        for (_, mask), key_value, gates in zip(inputs, rest[::2], rest[1::2], strict=True):
            keys, values = key_value.unflatten(-1, (2, self.heads, self.head_dim)).unbind(3)
            layers = zip(
                streams, keys.unbind(), values.unbind(), gates.squeeze(-1).unbind(), strict=True
            )
            for layer, k, v, gate in layers:
                layer.append(Stream(k, v, mask, gate))
        return queries.unflatten(-1, (self.heads, self.head_dim)).unbind(), streams

    def forward(
        self,
        text: Tensor | Sequence[Tensor],
        audio: Tensor | None,
        vision: Tensor | None = None,
        state: Tensor | None = None,
        audio_mask: Tensor | None = None,
        vision_mask: Tensor | None = None,
        *,
        need_weights: bool = False,
    ) -> Any:
        """Returns the last state, or an `Alignment`. Every tensor is (B, N, width), masks (B, N).

        `text` is one tensor for all layers or a list, by layer. `state` starts as its first.
        Token i's gates are read from the audio's and the vision's token i.
        """
        texts = [text] * self.depth if isinstance(text, Tensor) else text
        if len(texts) <= self.scales[-1]:
            raise InputError(f"text must have {self.scales[-1] + 1} scales, got {len(texts)}")
        state = texts[0] if state is None else state
        arguments = Arguments("text", texts[0], "B N D", D=self.width)
        arguments.floats("state", state, "B N D")
        inputs = []
        for name, x, mask in (("audio", audio, audio_mask), ("vision", vision, vision_mask)):
            if x is not None:
                arguments.floats(name, x, "B N D")
                arguments.mask(f"{name}_mask", mask, "B N")
                inputs.append((x, mask))
        if len(inputs) != len(self.streams):
            raise InputError(f"expected {len(self.streams)} of audio and vision, got {len(inputs)}")

        queries, streams = self._project([texts[index] for index in self.scales], inputs)
        assert self.out.bias is not None
        outs = list(zip(self.out.weight.unbind(), self.out.bias.unbind(), strict=True))
        for index in range(self.depth):
            if index in self.scales:
                i = self.scales.index(index)
                state = attention(queries[i], streams[i], outs[i], state, backend=self.backend)
            else:
                state = state + self.stand_ins[str(index)](state)
        if not need_weights:
            return state
        pairs = [(q, s) for q, layer in zip(queries, streams, strict=True) for s in layer]
        weights = torch.stack([attention_weights(q, s.k, s.mask).mean(1) for q, s in pairs])
        gates = torch.stack([s.gate for _, s in pairs if s.gate is not None]).sigmoid()
        return Alignment(state, *[t.unflatten(0, (len(queries), -1)) for t in (weights, gates)])

    def extra_repr(self) -> str:
        return (
            f"width={self.width}, heads={self.heads}, depth={self.depth}, scales={self.scales}, "
            f"backend={self.backend!r}"
        )
