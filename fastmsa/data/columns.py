"""Turns the columns of any layout into a checked `Dataset`."""

import io
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from fastmsa.data.dataset import ID_SEPARATOR, MODALITIES, Clips, Dataset, check_lengths
from fastmsa.data.frames import Frames
from fastmsa.data.padding import nonzero_span, stated_spans
from fastmsa.data.stored_array import Payload, StoredArray
from fastmsa.errors import InputError

logger = logging.getLogger("fastmsa")

type Columns = dict[str, Any]
"""One split, under the names in `COLUMN_NAMES`. A column is a list or an array."""
type Store = Callable[[str, str], IO[bytes]]
"""Opens the file that takes one split's frames of one modality."""

COLUMN_NAMES = {
    "ids": ("ids", "id"),
    "labels": ("regression_labels", "labels", "label"),
    "texts": ("texts", "raw_text"),
    "text_bert": ("text_bert",),
    **{name: (name,) for name in MODALITIES},
    **{f"{name}_lengths": (f"{name}_lengths",) for name in MODALITIES},
}
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "dev", "val", "validation"),
    "test": ("test", "testing"),
}


def in_memory(_split: str, _modality: str) -> IO[bytes]:
    return io.BytesIO()


@contextmanager
def located(place: object) -> Iterator[None]:
    """Say where an `InputError` arose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | Frames) or len(getattr(value, "shape", ())) > 0


def as_text(value: Any) -> str:
    """A transcript or id, however the file spelt it."""
    if isinstance(value, StoredArray | np.ndarray) and np.size(value) == 1:
        value = np.asarray(value).item()
    if isinstance(value, Payload):
        value = value.read()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or (isinstance(value, float) and np.isnan(value)):  # pandas' empty cell
        return ""
    if not isinstance(value, str | int | float | np.number):
        raise InputError(f"expected text, found {type(value).__name__}")
    return str(value)


def build(splits: Mapping[str, Columns], features: dict[str, Any], store: Store) -> Dataset:
    """Check every split's small columns, and only then read the features, a clip at a time."""
    result = {}
    for split, columns in splits.items():
        with located(f"split {split!r}"):
            result[split] = _without_features(split, columns)
    for name in ("texts", *MODALITIES):
        lacking = [split for split, columns in splits.items() if name not in columns]
        if 0 < len(lacking) < len(splits):
            raise InputError(f"split {lacking[0]!r} has no {name}, which other splits have")
        if not lacking and name in MODALITIES:
            with located(name):
                for split, frames in _read_modality(name, splits, store).items():
                    setattr(result[split], name, frames)
    if not all(clips.texts or clips.modalities for clips in result.values()):
        raise InputError("there is no text, audio or vision")
    return Dataset(result, features)


def _without_features(split: str, columns: Columns) -> Clips:
    for name, column in columns.items():
        if not is_column(column):
            raise InputError(f"{name} must be a list or an array with a row for each clip")
    if not (count := check_lengths(columns)):
        raise InputError("the split is empty")
    if "ids" in columns:
        ids = [_as_id(value) for value in columns["ids"]]
    else:
        ids = [f"{split}-{row}" for row in range(count)]
    labels = _labels(columns["labels"], ids) if "labels" in columns else None
    texts = [as_text(text) for text in columns["texts"]] if "texts" in columns else None
    return Clips(ids, labels, texts)


def _as_id(value: Any) -> str:
    """MulT's ids can have several parts: the video, the start and the end."""
    return ID_SEPARATOR.join(map(as_text, value)) if is_column(value) else as_text(value)


def _numbers(column: Any, name: str) -> np.ndarray:
    """A small column as float32, (rows, values in a row)."""
    try:
        with np.errstate(over="ignore"):
            return np.asarray(column, np.float32).reshape(len(column), -1)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be numbers, equally many for each clip") from None


def _labels(column: Any, ids: list[str]) -> np.ndarray:
    values = _numbers(column, "labels")
    if values.shape[1] not in (1, 7):  # MOSEI's seven are the sentiment, then six emotions
        raise InputError(f"labels have {values.shape[1]} values a clip; expected one score")
    labels = values[:, 0].copy()
    if len(bad := np.flatnonzero(~np.isfinite(labels))):
        raise InputError(
            f"{len(bad)} of {len(labels)} labels are NaN or infinite, first at {ids[bad[0]]!r}"
        )
    return labels


def _spans(name: str, columns: Columns) -> list[slice] | None:
    """Where the file says that each clip's real frames are."""
    if f"{name}_lengths" in columns:
        lengths = _numbers(columns[f"{name}_lengths"], f"{name}_lengths")
        if lengths.shape[1] != 1 or not (np.isfinite(lengths) & (lengths >= 0)).all():
            raise InputError(f"{name}_lengths must hold one count for each clip")
        return [slice(0, int(length)) for length in lengths[:, 0]]
    if name == "text" and "text_bert" in columns:
        rows = (_numbers(row, "text_bert") for row in columns["text_bert"] if is_column(row))
        spans = [nonzero_span(row[1, :, None]) for row in rows if len(row) == 3]
        return spans if len(spans) == len(columns[name]) else None
    return None


def _read_modality(name: str, splits: Mapping[str, Columns], store: Store) -> dict[str, Frames]:
    stated = stated_spans([(columns[name], _spans(name, columns)) for columns in splits.values()])
    result = {}
    for (split, columns), spans in zip(splits.items(), stated, strict=True):
        progress = tqdm(columns[name], f"{split} {name}", leave=False, disable=None, delay=1)
        with located(f"split {split!r}"), progress:
            result[split] = Frames.write(progress, store(split, name), spans)
    widths = {split: frames.width for split, frames in result.items() if frames.width}
    if len(set(widths.values())) > 1:
        listed = ", ".join(f"{width} in {split}" for split, width in widths.items())
        raise InputError(f"the width differs among splits: {listed}")
    if not widths:
        return {}
    for frames in result.values():  # a split with no frame at all cannot know its width
        frames.values = frames.values.reshape(len(frames.values), max(widths.values()))
    if cleaned := sum(frames.non_finite for frames in result.values()):
        logger.warning("%s: %d non-finite values were set to zero", name, cleaned)
    return result
