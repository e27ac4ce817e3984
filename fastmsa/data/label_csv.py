"""A `label.csv`, with or without media beside it."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fastmsa.data import media
from fastmsa.data.columns import SPLIT_NAMES, Columns, Store, build
from fastmsa.data.dataset import ID_SEPARATOR, Dataset
from fastmsa.data.extraction import Extracted, extract_all, user_cache
from fastmsa.data.table import Table, read_table
from fastmsa.errors import InputError

logger = logging.getLogger("fastmsa")

_VISION_SAMPLES = 9  # files whose columns decide the recipe


@dataclass
class Extraction:
    """How media become features. `features`, a recorded recipe, overrides `audio` and `vision`."""

    features: media.Recipe | None = None
    audio: str | None = "librosa"
    vision: bool = True
    workers: int | None = None
    skip_failed: bool = False
    cache: Path = field(default_factory=user_cache)
    failures: dict[str, str] = field(default_factory=dict, init=False)
    """Filled by reading: the cause for each id that failed."""


def read_label_csv(path: Path, store: Store, extraction: Extraction) -> Dataset:
    table = read_table(path, "text")
    if not table.rows:
        raise InputError("there are no rows below the header")
    ids, texts, split_rows = _ids(table), table.column("text"), _split_rows(table)
    labels = _labels(table, split_rows)
    features, extracted = _extract(path, ids, extraction)
    if not extracted and not any(texts):
        raise InputError("the text column is empty, and there are no media")
    splits: dict[str, Columns] = {}
    for split, all_rows in split_rows.items():
        rows = [row for row in all_rows if ids[row] not in extraction.failures]
        splits[split] = {"ids": [ids[row] for row in rows], "texts": [texts[row] for row in rows]}
        if not np.isnan(labels[rows]).any():
            splits[split]["labels"] = labels[rows]
        for modality, paths in extracted.items():
            splits[split][modality] = Extracted([paths[ids[row]] for row in rows])
    return build(splits, features, store)


def _ids(table: Table) -> list[str]:
    names: list[str] = [name for name in ("video_id", "clip_id") if name in table.names]
    if not (names := names or [name for name in table.names if name == "id"]):
        return [f"all-{row}" for row in range(len(table.rows))]
    lines: dict[str, int] = {}
    for line, *parts in zip(table.lines, *map(table.column, names), strict=True):
        # pandas saves a column of whole numbers as 10.0 once it has held an empty cell.
        parts = [re.sub(r"^(\d+)\.0+$", r"\1", part) for part in parts]
        if not all(parts):
            raise InputError(f"line {line} has no {names[parts.index('')]}")
        if (clip_id := ID_SEPARATOR.join(parts)) in lines:
            raise InputError(f"lines {lines[clip_id]} and {line} are both clip {clip_id!r}")
        lines[clip_id] = line
    return list(lines)


def _split_rows(table: Table) -> dict[str, list[int]]:
    name = "split" if "mode" not in table.names else "mode"
    if name not in table.names or not any(modes := table.column(name)):
        return {"all": list(range(len(table.rows)))}
    splits = {spelling: split for split, spellings in SPLIT_NAMES.items() for spelling in spellings}
    rows: dict[str, list[int]] = {split: [] for split in SPLIT_NAMES}
    for row, mode in enumerate(modes):
        if mode.lower() not in splits:
            raise InputError(
                f"line {table.lines[row]}: {name} is {mode[:30]!r}; expected train, valid or test"
            )
        rows[splits[mode.lower()]].append(row)
    return {split: members for split, members in rows.items() if members}


def _labels(table: Table, split_rows: dict[str, list[int]]) -> np.ndarray:
    """NaN throughout a split that has no labels. A split with only some is an error."""
    if "label" not in table.names:
        return np.full(len(table.rows), np.nan)
    labels, cells = table.numbers("label"), table.column("label")
    for rows in split_rows.values():
        bad = [row for row in rows if not np.isfinite(labels[row])]
        if bad and any(cells[row] for row in rows):
            raise InputError(
                f"line {table.lines[bad[0]]}: the label is empty, NaN or infinite "
                f"({len(bad)} such in its split)"
            )
    return labels


def _find_media(table_path: Path, ids: list[str]) -> dict[str, dict[str, Path]]:
    """Per modality, each id's file. Names are matched in listings, so no id leads elsewhere."""

    @cache
    def listing(folder: Path | None) -> dict[str, Path]:
        entries = sorted(folder.iterdir()) if folder is not None and folder.is_dir() else []
        entries = [path for path in entries if path != table_path and path.exists()]
        # A spreadsheet turns clip 0001 into 1. An exact name, entered last, wins.
        loose = {path.stem.lstrip("0") + path.suffix.lower(): path for path in entries}
        return loose | {path.stem + path.suffix.lower(): path for path in entries}

    top = table_path.parent
    roots = [listing(top).get("Raw"), listing(top).get("raw"), top]
    found: dict[str, dict[str, Path]] = {modality: {} for modality in media.SUFFIXES}
    for clip_id in ids:
        video, _, clip = clip_id.partition(ID_SEPARATOR)
        places = [(listing(listing(root).get(video)), clip) for root in roots if clip]
        places += [(listing(root), clip_id.replace(ID_SEPARATOR, "_")) for root in roots]
        for modality, suffixes in media.SUFFIXES.items():
            paths = (files.get(stem + suffix) for files, stem in places for suffix in suffixes)
            if path := next(filter(None, paths), None):
                found[modality][clip_id] = path
    if not any(found.values()) and any(map(listing, roots[:2])):
        raise InputError(
            f"no file in Raw/ belongs to a row; expected Raw/{ids[0].replace(ID_SEPARATOR, '/')}"
            ".mp4 or .wav for the first"
        )
    return found


def _recipes(found: dict[str, dict[str, Path]], extraction: Extraction) -> dict[str, Any]:
    recipes = {}
    if extraction.audio and found["audio"]:
        recipes["audio"] = dict(media.AUDIO_RECIPES[extraction.audio])
    if extraction.vision and found["vision"]:
        candidates = []
        for path in found["vision"].values():
            with suppress(InputError, OSError):  # listed with the other failures later
                candidates.append(dict(media.vision_recipe(path)))
            if len(candidates) == _VISION_SAMPLES:
                break
        unreadable = {"tool": "openface", "columns": []}
        recipes["vision"] = max(candidates, key=candidates.count, default=unreadable)
    elif extraction.vision and found["audio"]:
        logger.info("No OpenFace .csv or .npy files lie beside the media: there is no vision")
    return recipes


def _extract(
    path: Path, ids: list[str], extraction: Extraction
) -> tuple[dict[str, Any], dict[str, dict[str, Path]]]:
    """The recipe, and per modality each id's file of features."""
    given = extraction.features
    if given is not None:
        recipes = {name: given[name] for name in media.SUFFIXES if name in given}
    if not (recipes if given is not None else extraction.audio or extraction.vision):
        return {}, {}
    found = _find_media(path, ids)
    if not any(found.values()):
        logger.warning("No media found beside %s: using text alone", path)
        return {}, {}
    if given is None:
        recipes = _recipes(found, extraction)

    extracted, failures = {}, extraction.failures
    for modality, recipe in recipes.items():
        sources = found[modality]
        done, causes = extract_all(
            list(sources.values()), recipe, extraction.cache, extraction.workers, modality
        )
        extracted[modality] = {key: done[file] for key, file in sources.items() if file in done}
        for clip_id in ids:
            if clip_id not in extracted[modality]:
                source = sources.get(clip_id)
                cause = f"{source}: {causes[source]}" if source else f"no {modality} file"
                failures[clip_id] = "; ".join(filter(None, [failures.get(clip_id), cause]))
    for clip_id, cause in failures.items():
        logger.warning("%s failed: %s", clip_id, cause)
    if failures and not extraction.skip_failed:
        clip_id, cause = next(iter(failures.items()))
        raise InputError(
            f"{len(failures)} of {len(ids)} rows failed, first {clip_id!r} ({cause}); mend them "
            "and run again, or leave them out with `fastmsa prepare --skip-failed`"
        )
    if failures:
        logger.warning("Left out %d of %d rows", len(failures), len(ids))
    return recipes, extracted
