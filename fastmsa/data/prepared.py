"""The prepared form: `dataset.json`, and a file of raw float32 per split and modality."""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fastmsa.data.columns import SPLIT_NAMES
from fastmsa.data.dataset import MODALITIES, Clips, Dataset
from fastmsa.data.frames import VALUE_TYPE, Frames, map_values
from fastmsa.errors import InputError

VERSION = 1
INDEX = "dataset.json"


def values_path(folder: Path, split: str, modality: str) -> Path:
    if split not in (*SPLIT_NAMES, "all") or modality not in MODALITIES:
        raise InputError(f"unknown split or modality: {split!r}, {modality!r}")
    return folder / f"{split}.{modality}.f32"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill. It appears as `folder` when complete, or not at all."""
    folder = folder.resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists; choose another folder or delete it")
    for left_by_a_kill in folder.parent.glob(f".{glob.escape(folder.name)}.{'?' * 8}.partial"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    staging = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in staging.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if folder.exists():
            folder.rmdir()
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def save(dataset: Dataset, folder: str | PathLike[str]) -> None:
    with staged(Path(folder)) as staging:
        for split, clips in dataset.splits.items():
            for modality, frames in clips.modalities.items():
                np.asarray(frames.values, VALUE_TYPE).tofile(values_path(staging, split, modality))
        write_index(dataset, staging)


def write_index(dataset: Dataset, folder: Path) -> None:
    splits = {
        split: {
            "ids": clips.ids,
            "labels": None if clips.labels is None else clips.labels.tolist(),
            "texts": clips.texts,
            "frames": {
                modality: {
                    "width": frames.width,
                    "lengths": frames.lengths.tolist(),
                    "non_finite": frames.non_finite,
                    "sha256": frames.digest,
                }
                for modality, frames in clips.modalities.items()
            },
        }
        for split, clips in dataset.splits.items()
    }
    index = {"version": VERSION, "features": dataset.features, "splits": splits}
    (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")


def open_prepared(folder: Path) -> Dataset:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["version"] > VERSION:
            raise InputError(
                f"prepared in format version {index['version']}, and this fastmsa reads up to "
                f"{VERSION}; upgrade fastmsa"
            )
        splits = {split: _clips(folder, split, entry) for split, entry in index["splits"].items()}
        return Dataset(splits, index["features"])
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{INDEX} is damaged; prepare the data again") from None


def _clips(folder: Path, split: str, entry: dict[str, Any]) -> Clips:
    modalities = {}
    for modality, stored in entry["frames"].items():
        path = values_path(folder, split, modality)
        offsets = np.cumsum([0, *stored["lengths"]], dtype=np.int64)
        total, width = int(offsets[-1]), stored["width"]
        if path.stat().st_size != total * width * VALUE_TYPE.itemsize:
            raise InputError(f"{path.name} is truncated or damaged; prepare the data again")
        modalities[modality] = Frames(map_values(path, total, width), offsets, stored["non_finite"])
        modalities[modality].digest = stored["sha256"]
    labels = None if entry["labels"] is None else np.array(entry["labels"], np.float32)
    return Clips(entry["ids"], labels, entry["texts"], **modalities)
