"""One split as a model reads it: tokenised, standardised and cut into batches."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor

from fastmsa.data import Clips
from fastmsa.errors import InputError
from fastmsa.models.sentiment import SentimentModel
from fastmsa.training.captured import bucket
from fastmsa.training.hardware import Hardware
from fastmsa.training.sequences import Sequences
from fastmsa.training.sources import Source

logger = logging.getLogger("fastmsa")

SHORTEST_STATIC_LENGTH = 64


@dataclass(frozen=True)
class Batch:
    """`inputs`, `source` and `capacity` are `SentimentModel`'s arguments.

    The loss is the squared error against `labels` (B,), summed with `weights` (B,).
    """

    inputs: dict[str, Tensor]
    labels: Tensor
    weights: Tensor
    source: int = 0
    capacity: int | None = None


@dataclass(frozen=True)
class Request:
    """The rows of a batch to come, and each one's weight in the loss."""

    examples: "Examples"
    rows: np.ndarray
    weight: float = 1.0


@dataclass(frozen=True)
class Examples:
    """`streams` maps each network input to its sequences and to every clip's row in them.

    With `static`, lengths and token counts are rounded up to a few sizes, for CUDA graphs.
    """

    ids: list[str]
    labels: np.ndarray | None
    streams: dict[str, tuple[Sequences, np.ndarray]]
    model: SentimentModel = field(repr=False)
    hardware: Hardware
    source: int = 0
    static: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_tokens(self) -> bool:
        return self.streams["text"][0].values.ndim == 1

    def subset(self, rows: np.ndarray) -> "Examples":
        """These clips only; each keeps its context."""
        return replace(
            self,
            ids=[self.ids[row] for row in rows],
            labels=None if self.labels is None else self.labels[rows],
            streams={name: (pool, table[rows]) for name, (pool, table) in self.streams.items()},
        )

    def move_what_fits(self) -> None:
        for sequences, _ in self.streams.values():
            if sequences.resident is None and self.hardware.has_room_for(sequences.values.nbytes):
                sequences.move_to(self.hardware)

    def encoded(self, batch_size: int) -> "Examples":
        """With features in place of tokens. Each distinct text, context or not, is encoded once."""
        if not self.has_tokens:
            return self
        tokens = self.streams["text"][0]
        tables = {name: table for name, (pool, table) in self.streams.items() if pool is tokens}
        needed = np.setdiff1d(np.concatenate(list(tables.values())), [-1])
        features = _encode(self.model, tokens, needed, batch_size, self.hardware)
        streams = self.streams | {name: (features, table) for name, table in tables.items()}
        return replace(self, streams=streams)

    def batch(self, rows: np.ndarray) -> Batch:
        """The clips `rows`, weighted for their mean squared error."""
        return self.deliver(Request(self, rows, 1 / len(rows)), self.collect(rows))

    def collect(self, rows: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        lengths = {
            name: self._padded_length(pool, table[rows])
            for name, (pool, table) in self.streams.items()
        }
        if "context" in lengths and self.has_tokens:
            lengths["text"] = lengths["context"] = max(lengths["text"], lengths["context"])
        return {
            name: pool.collect(table[rows], lengths[name])
            for name, (pool, table) in self.streams.items()
        }

    def deliver(
        self, request: Request, collected: dict[str, tuple[np.ndarray, np.ndarray]]
    ) -> Batch:
        inputs = {}
        for name, (pool, _) in self.streams.items():
            inputs[name], inputs[f"{name}_mask"] = pool.deliver(collected[name], self.hardware)
        targets = np.zeros((2, len(request.rows)), dtype=np.float32)
        targets[0] = 0 if self.labels is None else self.labels[request.rows]
        targets[1] = request.weight
        labels, weights = self.hardware.send(targets)
        capacity = None
        if self.has_tokens and (self.static or self.hardware.is_gpu):
            counts = [collected[name][1].sum() for name in ("text", "context") if name in collected]
            capacity = bucket(int(sum(counts) if self.model.context_gradients else max(counts)))
        return Batch(inputs, labels, weights, self.source, capacity)

    def _padded_length(self, sequences: Sequences, rows: np.ndarray) -> int:
        longest = int(sequences.lengths_of(rows).max())
        if self.static:
            power_of_two = 1 << (max(longest, SHORTEST_STATIC_LENGTH) - 1).bit_length()
            longest = min(power_of_two, int(sequences.lengths.max()))
        return max(longest, 1)


def prefetch(requests: Iterable[Request]) -> Iterator[Batch]:
    """Read each batch from memory or disk while the one before it is computed."""
    # The thread makes no CUDA call, which would break a graph's capture.
    with ThreadPoolExecutor(1) as reader:
        started = ((one, reader.submit(one.examples.collect, one.rows)) for one in requests)
        for current, _ in pairwise(chain(started, [None])):
            assert current is not None
            request, reading = current
            yield request.examples.deliver(request, reading.result())


def in_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@torch.no_grad()
def _encode(
    model: SentimentModel, tokens: Sequences, rows: np.ndarray, size: int, hardware: Hardware
) -> Sequences:
    """Features of the texts `rows`, under the same row numbers."""
    assert model.encoder is not None
    model.eval()
    rows = rows[np.argsort(tokens.lengths[rows], kind="stable")]
    starts, lengths = np.zeros_like(tokens.starts), np.zeros_like(tokens.lengths)
    lengths[rows] = tokens.lengths[rows]
    starts[rows] = lengths[rows].cumsum() - lengths[rows]
    values = np.empty((lengths.sum(), model.encoder.hidden_size), dtype=np.float32)
    for part in in_batches(rows, size):
        ids, mask = tokens.deliver(tokens.collect(part, max(lengths[part].max(), 1)), hardware)
        with hardware.autocast():
            real = model.encoder(ids, mask)[mask]
        torch.from_numpy(values[starts[part[0]] :][: len(real)]).copy_(real)
    return Sequences(values, starts, lengths, np.asarray)


def build_examples(
    clips: Clips,
    model: SentimentModel,
    source: Source,
    hardware: Hardware,
    *,
    max_text_tokens: int,
    source_index: int = 0,
    context_rows: np.ndarray | None = None,
) -> Examples:
    """`context_rows` (n,) stands in for the contexts that the clips' ids give."""
    rows = np.arange(len(clips))
    streams = {name: (_features(clips, name, model, source), rows) for name in source.statistics}
    if model.encoder is not None:
        if clips.texts is None:
            raise InputError("the model was trained on raw text, and these clips have none")
        streams["text"] = _tokenize(clips.texts, model, max_text_tokens)
    elif "text" not in streams:
        nothing = np.zeros_like(rows)
        streams["text"] = Sequences(np.zeros((0, 1), np.float32), nothing, nothing), rows
    if model.network.uses_context:
        text, table = streams["text"]
        earlier = clips.context_rows() if context_rows is None else context_rows
        streams["context"] = text, np.where(earlier >= 0, table[earlier], -1)
    return Examples(clips.ids, clips.labels, streams, model, hardware, source_index)


def _features(clips: Clips, modality: str, model: SentimentModel, source: Source) -> Sequences:
    frames, standardizer = getattr(clips, modality), source.statistics[modality]
    if frames is None:
        raise InputError(
            f"the model was trained with {modality} features of width {standardizer.width}, "
            "and these clips have none"
        )
    if len(frames.values) and frames.width != standardizer.width:
        raise InputError(
            f"the {modality} features have width {frames.width}, "
            f"but the model was trained on width {standardizer.width}"
        )
    lengths = np.asarray(frames.lengths).clip(max=model.network.max_frames)
    values = frames.values.reshape(-1, standardizer.width)  # clips with no frames have no width
    return Sequences(values, np.asarray(frames.offsets[:-1]), lengths, standardizer)


def _tokenize(
    texts: Sequence[str], model: SentimentModel, limit: int
) -> tuple[Sequences, np.ndarray]:
    """The distinct token sequences, and each text's row among them."""
    assert model.encoder is not None
    distinct: dict[tuple[int, ...], int] = {}
    tokenized = model.encoder.tokenize(list(texts), limit)
    table = np.array([distinct.setdefault(tuple(ids), len(distinct)) for ids in tokenized])
    if full := sum(len(ids) == limit for ids in tokenized):
        logger.info("%d of %d texts reach max_text_tokens (%d)", full, len(texts), limit)
    return Sequences.of_tokens(list(distinct), model.encoder.pad_id), table
