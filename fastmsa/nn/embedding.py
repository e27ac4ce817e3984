"""Layers that turn any number of frames into a fixed number of tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastmsa.errors import InputError
from fastmsa.functional.checks import Arguments, check_choice, check_counts
from fastmsa.functional.embedding import INSERTIONS, Input, Layout, embed
from fastmsa.nn.transformer import Layer
from fastmsa.nn.weights import LinearWeights, parameter

# An input's width, or one per data set in joint training (None where a data set lacks the input).
type Widths = int | Sequence[int | None]


class Embedding(Layer):
    """Projection, sinusoidal positions and one layer, of which the first rows are kept.

    `input_dim` is one input's width, or a dict of named inputs' widths. Named inputs have weights
    of their own and run together.
    """

    def __init__(
        self,
        input_dim: Widths | dict[str, Widths],
        layout: Layout,
        width: int,
        heads: int,
        **layer: Any,
    ) -> None:
        inputs = input_dim if isinstance(input_dim, dict) else {"frames": input_dim}
        super().__init__(width, heads, branches=len(inputs), **layer)
        factory: dict[str, Any] = {"device": self.out.weight.device, "dtype": self.out.weight.dtype}
        self.layout, self.named = layout, isinstance(input_dim, dict)
        self.input_dims = {
            name: tuple(dims) if isinstance(dims, Sequence) else (dims,)
            for name, dims in inputs.items()
        }
        self.projections = nn.ModuleDict()
        for name, dims in self.input_dims.items():
            for source, dim in enumerate(dims):
                if dim is not None:
                    check_counts(**{f"{name}_dim": dim})
                    self.projections[f"{name}_{source}"] = LinearWeights(dim, width, **factory)
        self.tokens = None
        if layout.prefix:
            self.tokens = parameter(layout.prefix, width, branches=len(inputs), **factory)

    def reset_parameters(self) -> None:
        if self.tokens is not None:
            nn.init.zeros_(self.tokens)

    def _inputs(self, frames: Any, masks: Any, source: int) -> list[Input]:
        given = [name for name in self.input_dims if frames.get(name) is not None]
        if not given:
            raise InputError(f"one of {list(self.input_dims)} must be given")
        first = frames[given[0]]
        arguments = Arguments(given[0], first, f"B {given[0]}_length {given[0]}_dim")
        inputs = []
        for name, dims in self.input_dims.items():
            if len(dims) > 1 and not 0 <= source < len(dims):
                raise InputError(f"source must be from 0 to {len(dims) - 1}, got {source}")
            index = source if len(dims) > 1 else 0
            x, mask = frames.get(name), masks.get(name)
            if dims[index] is None:  # no frame is read, so any of this input's projections will do
                x, index = None, next(i for i, dim in enumerate(dims) if dim is not None)
            projection: Any = self.projections[f"{name}_{index}"]
            arguments.sizes[f"{name}_dim"] = dim = projection.weight.shape[1]
            if x is None:
                x, mask = first.new_zeros(first.shape[0], 0, dim), None
            arguments.floats(name, x, f"B {name}_length {name}_dim")
            arguments.mask(f"{name}_mask", mask, f"B {name}_length")
            inputs.append(Input(x, mask, projection.pair))
        return inputs

    def forward(
        self,
        frames: Tensor | dict[str, Tensor | None],
        mask: Tensor | dict[str, Tensor | None] | None = None,
        source: int = 0,
    ) -> Tensor:
        """(B, T, input_dim) and its mask, (B, T) -> (B, tokens, width).

        Named inputs come as dicts and give (G, B, tokens, width); one that is None has no frames.
        `source` picks the data set's projections.
        """
        if not self.named:
            frames, mask = {"frames": frames}, {"frames": mask}  # type: ignore[dict-item]
        inputs = self._inputs(frames, mask or {}, source)
        weights = self.tokens, self.norm.pair, self.qkv.weight, self.out.weight
        tokens = self._finish(*embed(inputs, self.layout, *weights, self.heads, self.backend))
        return tokens if self.named else tokens.squeeze(0)

    def extra_repr(self) -> str:
        return f"tokens={self.layout.kept}, {super().extra_repr()}"


class TokenEmbedding(Embedding):
    """AMTE's embedding: learned tokens go before the frames, and their rows are kept.

    Further keywords are `TransformerLayer`'s.
    """

    def __init__(
        self,
        input_dim: Widths | dict[str, Widths],
        width: int = 128,
        heads: int = 8,
        tokens: int = 8,
        **layer: Any,
    ) -> None:
        check_counts(tokens=tokens)
        super().__init__(input_dim, Layout(tokens, prefix=tokens), width, heads, **layer)


class ShuffleInsertFusion(Embedding):
    """HTRN's embedding: zero tokens go among the first real frames, and the first rows are kept.

    There is one zero token per `interval` frames. `insertion` puts them at those intervals, at the
    `"front"`, at the `"end"`, or nowhere (`"none"`). Further keywords are `TransformerLayer`'s.
    """

    def __init__(
        self,
        input_dim: Widths | dict[str, Widths],
        width: int = 128,
        heads: int = 8,
        tokens: int = 10,
        interval: int = 5,
        max_frames: int = 50,
        insertion: str = "interval",
        **layer: Any,
    ) -> None:
        check_counts(tokens=tokens, interval=interval, max_frames=max_frames)
        check_choice("insertion", insertion, INSERTIONS)
        layout = Layout(tokens, 0, max_frames, interval, insertion)
        super().__init__(input_dim, layout, width, heads, **layer)

    def extra_repr(self) -> str:
        layout = self.layout
        return (
            f"interval={layout.interval}, max_frames={layout.max_frames}, "
            f"insertion={layout.insertion!r}, {super().extra_repr()}"
        )
