"""Generated batches with the widths, padding and lengths of the public data sets.

Lengths are log-normal. The text's parameters are fitted to each data set's transcripts under its
BERT tokenizer, and give 15, 25 and 18 real tokens of 50. The frames' are estimates.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor


@dataclass(frozen=True)
class Stream:
    """One modality: the length that files pad it to, its width, and its real lengths."""

    padded: int
    width: int
    median: float
    spread: float

    def lengths(self, batch: int, seed: int = 0) -> Tensor:
        """Evenly spaced quantiles in random order, so that one batch is a typical one."""
        order = torch.randperm(batch, generator=torch.Generator().manual_seed(seed))
        deviates = torch.special.ndtri((order + 0.5) / batch)
        return (self.median * (self.spread * deviates).exp()).round().clamp(3, self.padded).long()

    def mask(self, batch: int, seed: int = 0) -> Tensor:
        return torch.arange(self.padded) < self.lengths(batch, seed)[:, None]

    def frames(self, mask: Tensor) -> Tensor:
        return torch.randn(*mask.shape, self.width).where(mask[..., None], 0)


_MOSI_TEXT = Stream(50, 768, 13.3, 0.52)
_MOSEI_TEXT = Stream(50, 768, 22.4, 0.57)

# Text, audio and vision. An aligned file has a frame per word.
DATA_SETS = {
    "mosi": (_MOSI_TEXT, Stream(50, 5, 13.3, 0.52), Stream(50, 20, 13.3, 0.52)),
    "mosi-unaligned": (_MOSI_TEXT, Stream(375, 5, 33, 0.65), Stream(500, 20, 33, 0.65)),
    "mosei": (_MOSEI_TEXT, Stream(50, 74, 22.4, 0.57), Stream(50, 35, 22.4, 0.57)),
    "mosei-unaligned": (_MOSEI_TEXT, Stream(500, 74, 125, 0.6), Stream(500, 35, 95, 0.6)),
    "sims": (Stream(50, 768, 16.4, 0.42), Stream(400, 33, 145, 0.45), Stream(55, 709, 21, 0.45)),
}


def streams(data: str) -> dict[str, Stream]:
    return dict(zip(("text", "audio", "vision"), DATA_SETS[data], strict=True))


def network_inputs(data: str, batch: int, context: bool) -> dict[str, Tensor]:
    """A fusion network's keyword inputs, padded on the right with zeros."""
    inputs = {}
    named = streams(data) | ({"context": DATA_SETS[data][0]} if context else {})
    for name, stream in named.items():
        # A long clip is long in every modality. Its context is another clip.
        mask = stream.mask(batch, seed=int(name == "context"))
        inputs[name] = stream.frames(mask)
        inputs[f"{name}_mask"] = mask
    return inputs


CLIPS_PER_VIDEO = 24  # as in MOSI
WORDS = [f"w{index}" for index in range(1000)]


def sentences(lengths: Tensor) -> list[str]:
    """Texts that `write_encoder`'s tokenizer turns into exactly `lengths` tokens."""
    picks = [torch.randint(len(WORDS), (length - 2,)).tolist() for length in lengths.tolist()]
    return [" ".join(WORDS[index] for index in words) for words in picks]


def clip_columns(data: str, clips: int) -> dict[str, Any]:
    """One split with random labels, as `Dataset.from_arrays` takes it."""
    named = streams(data)
    columns = {
        "ids": [f"{row // CLIPS_PER_VIDEO}$_${row}" for row in range(clips)],
        "labels": (torch.rand(clips) * 6 - 3).numpy(),
        "texts": sentences(named.pop("text").lengths(clips)),
    }
    for name, stream in named.items():
        columns[name] = stream.frames(stream.mask(clips)).numpy()
    return columns


def write_encoder(folder: Path, tiny: bool) -> Path:
    """Writes a BERT of the base size with random weights, which needs no download."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(**(sizes | {"num_hidden_layers": 1} if tiny else {}))
    transformers.BertModel(config).save_pretrained(folder)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    return folder
