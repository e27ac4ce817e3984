"""The layouts of pickles, told apart by content. Each is a function that gives columns."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastmsa.data.columns import (
    COLUMN_NAMES,
    SPLIT_NAMES,
    Columns,
    Store,
    as_text,
    build,
    in_memory,
    is_column,
    located,
)
from fastmsa.data.dataset import MODALITIES, Dataset
from fastmsa.data.unpickler import open_pickle
from fastmsa.errors import InputError


def read_pickle(path: Path, store: Store) -> Dataset:
    with open_pickle(path) as content:
        if not isinstance(content, dict):
            raise InputError("unknown layout: expected a dict of train, valid and test splits")
        return build(_splits(content), _features(content), store)


def from_arrays(content: Mapping[str, Any]) -> Dataset:
    """Unlike a file's extra keys, an unknown name in a call is most likely a slip."""
    splits = _renamed(content, SPLIT_NAMES)
    _refuse_unknown(content, SPLIT_NAMES if splits else COLUMN_NAMES)
    for columns in splits.values():
        if isinstance(columns, Mapping):
            _refuse_unknown(columns, COLUMN_NAMES)
    return build(_splits(content) if splits else {"all": _named_columns(content)}, {}, in_memory)


def _refuse_unknown(content: Mapping[str, Any], names: Mapping[str, tuple[str, ...]]) -> None:
    if unknown := set(content).difference(*names.values()):
        raise InputError(f"unknown name {unknown.pop()!r}; expected {', '.join(names)}")


def _renamed(content: Mapping[Any, Any], names: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """The entries that go by one of `names`' spellings, under our name."""
    entries = {
        as_text(key).lower(): value
        for key, value in content.items()
        if isinstance(key, str | bytes) and value is not None
    }
    return {
        name: entries[found[0]]
        for name, spellings in names.items()
        if (found := [spelling for spelling in spellings if spelling in entries])
    }


def _splits(content: Mapping[Any, Any]) -> dict[str, Columns]:
    splits = {}
    for name, split in _renamed(content, SPLIT_NAMES).items():
        with located(f"split {name!r}"):
            splits[name] = _named_columns(split) if isinstance(split, Mapping) else _mag_bert(split)
    if splits:
        return splits
    if not (columns := _renamed(content, COLUMN_NAMES)):
        keys = ", ".join(key[:30] for key in list(content)[:6] if isinstance(key, str))
        raise InputError(f"unknown layout: no train, valid or test among its keys ({keys})")
    if _is_single_video(columns):
        content = {name: [value] for name, value in columns.items()}
    return {"all": _named_columns(content)}


def _named_columns(split: Mapping[Any, Any]) -> Columns:
    """MMSA, MMSA-FET, MulT and MultiBench: a dict of columns."""
    columns = _renamed(split, COLUMN_NAMES)
    for name in (*MODALITIES, "text_bert", *(f"{name}_lengths" for name in MODALITIES)):
        if is_column(columns.get(name)) and len(columns[name]) == 0:
            del columns[name]  # how a feature that was not extracted is saved
    if is_column(columns.get("text")) and isinstance(next(iter(columns["text"])), str | bytes):
        columns.setdefault("texts", columns.pop("text"))
    return columns


def _is_single_video(columns: Columns) -> bool:
    """MMSA-FET saves one video with no batch axis."""
    if any(is_column(columns.get(name)) for name in ("ids", "texts", "labels")):
        return False
    for name in MODALITIES:
        if is_column(columns.get(name)) and len(columns[name]):
            first = next(iter(columns[name]))
            return is_column(first) and not any(is_column(value) for value in first)
    return True


def _mag_bert(split: Any) -> Columns:
    """A list of `((words, visual, acoustic), label, segment)`."""
    try:
        rows = [
            (segment, label, " ".join(map(as_text, words)) if is_column(words) else words, *rest)
            for (words, *rest), label, segment in split
        ]
        names = ("ids", "labels", "texts", "vision", "audio")
        return dict(zip(names, zip(*rows, strict=True), strict=True)) if rows else {}
    except (TypeError, ValueError):
        raise InputError(
            "unknown layout: expected a dict of columns, "
            "or a list of ((words, visual, acoustic), label, segment)"
        ) from None


def _features(content: Mapping[Any, Any]) -> dict[str, Any]:
    """MMSA-FET's `config` says how its features were made. It is kept as a record only."""
    if not isinstance(config := content.get("config"), dict):
        return {}
    try:
        text = json.dumps(config, skipkeys=True, default=lambda value: np.asarray(value).tolist())
    except (TypeError, ValueError, RecursionError):
        return {}
    return {"mmsa_fet": json.loads(text)}
