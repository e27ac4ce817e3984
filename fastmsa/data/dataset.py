"""The one kind of data set that every reader gives."""

import hashlib
import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from fastmsa.data.frames import Frames
from fastmsa.errors import InputError

MODALITIES = ("text", "audio", "vision")
ID_SEPARATOR = "$_$"
# `video$_$clip`, or MAG-BERT's `video[clip]`.
_CLIP_ID = re.compile(r"(.*)(?:\$_\$(\d{1,18})|\[(\d{1,18})\])", re.DOTALL)


@dataclass(eq=False, repr=False)
class Clips:
    """One split. `texts` are transcripts as in the file; `text` holds stored text features."""

    ids: list[str]
    labels: np.ndarray | None = None
    texts: list[str] | None = None
    text: Frames | None = None
    audio: Frames | None = None
    vision: Frames | None = None

    def __post_init__(self) -> None:
        check_lengths({name: value for name, value in vars(self).items() if value is not None})

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        present = [name for name, value in vars(self).items() if value is not None]
        return f"Clips({len(self)} with {', '.join(present)})"

    @property
    def modalities(self) -> dict[str, Frames]:
        """The features that are present, by name."""
        return {name: getattr(self, name) for name in MODALITIES if getattr(self, name) is not None}

    def context_rows(self) -> np.ndarray:
        """Per clip, the row of the nearest earlier clip of its video in this split, or -1."""
        videos = defaultdict(list)
        for row, clip_id in enumerate(self.ids):
            if match := _CLIP_ID.fullmatch(clip_id):
                videos[match[1]].append((int(match[2] or match[3]), row))
        rows = np.full(len(self), -1, np.int64)
        for clips in videos.values():
            clips.sort()
            for number, row in clips:
                if earlier := bisect_left(clips, (number, 0)):
                    rows[row] = clips[earlier - 1][1]
        return rows


def check_lengths(columns: Mapping[str, Any]) -> int:
    """The number of rows that all columns share."""
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"columns of unequal length: {listed} rows")
    return next(iter(lengths.values()), 0)


@dataclass(eq=False)
class Dataset:
    """Splits "train", "valid" and "test", or the one split "all".

    `features` records how the features were made, where that is known.
    """

    splits: dict[str, Clips]
    features: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def from_arrays(**columns: Any) -> "Dataset":
        """From `train=`, `valid=` and `test=`, each a dict of columns, or one split's columns.

        Columns, all optional: `texts` (strings) or `text` (features), `audio` and `vision` (lists
        of (T, width) arrays, or padded (n, T, width) arrays), `labels` and `ids`. MMSA's names
        work too.
        """
        from fastmsa.data.layouts import from_arrays

        return from_arrays(columns)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the prepared form, which `load` opens and `fastmsa train` takes."""
        from fastmsa.data.prepared import save

        save(self, folder)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, the same in every layout and with any padding."""
        content = {
            name: [
                clips.ids,
                clips.texts,
                None if clips.labels is None else clips.labels.tolist(),
                {key: [f.digest, f.offsets.tolist()] for key, f in clips.modalities.items()},
            ]
            for name, clips in self.splits.items()
        }
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
