"""Recognises what a path holds, and opens or converts it."""

import json
import re
import shutil
from os import PathLike
from pathlib import Path

from fastmsa.data.columns import Store, in_memory, located
from fastmsa.data.dataset import Dataset
from fastmsa.data.frames import scratch_file
from fastmsa.data.label_csv import Extraction, read_label_csv
from fastmsa.data.layouts import read_pickle
from fastmsa.data.media import AUDIO_RECIPES, Recipe
from fastmsa.data.prepared import INDEX, open_prepared, save, staged, values_path, write_index
from fastmsa.errors import InputError

_LARGEST_IN_MEMORY = 64 << 20
_PICKLE_START = rb"\x80|\(d?p\d|\(l|[}\]]q|c[\w.]+\n\w+\n[pq(]"
# What people pass by mistake, by how such a file starts.
_MISTAKES = {
    rb"\Z": "the file is empty; download or copy it again",
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|meta|script|\?xml)": (
        "this is an HTML page, not data; the download most likely stopped at a sign-in or "
        "confirmation page, so fetch the file with a browser"
    ),
    rb"version https://git-lfs": "this is a Git LFS pointer, not data; run `git lfs pull`",
    rb"\x89HDF": (
        "HDF5 (.csd) files are not supported; use MMSA's processed aligned_50.pkl, "
        "unaligned_50.pkl or unaligned_39.pkl"
    ),
    rb"PK\x03\x04": "this is a zip archive; unpack it, or save a workbook as CSV UTF-8",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|7z\xbc\xaf|Rar!": "the file is compressed; unpack it first",
    rb"(?s)RIFF|....ftyp|\x93NUMPY": "this is one clip's file; list the clips in a label.csv",
}


def load(path: str | PathLike[str], *, features: Recipe | None = None) -> Dataset:
    """Open a pickle of any known layout, a `label.csv` or a prepared folder.

    A large file's frames go to a temporary file, not into memory. `features` is the recipe by
    which media beside a `label.csv` are read, such as a trained model's.
    """
    source = _source(path)
    small = source.stat().st_size <= _LARGEST_IN_MEMORY and source.suffix.lower() == ".pkl"
    return _read(source, in_memory if small else lambda *_: scratch_file(), Extraction(features))


def prepare(
    path: str | PathLike[str],
    out: str | PathLike[str],
    *,
    audio: str | None = "librosa",
    vision: bool = True,
    workers: int | None = None,
    skip_failed: bool = False,
) -> Dataset:
    """Convert anything that `load` opens into a prepared folder `out`, and open that.

    The keywords concern media beside a `label.csv`: `audio` is "librosa", "opensmile" or None.
    A call that was stopped, or in which rows failed, goes on from there when it is repeated.
    With `skip_failed`, such rows are left out and recorded in `out/failed.json`.
    """
    if audio is not None and audio not in AUDIO_RECIPES:
        raise InputError(f"audio is {audio!r}; expected {', '.join(AUDIO_RECIPES)} or None")
    if workers is not None and workers < 1:
        raise InputError(f"workers is {workers}; expected 1 or more")
    source, out = _source(path), Path(out).resolve()
    if source.is_dir():
        save(load(source), out)
        return open_prepared(out)
    cache = out.with_name(f".{out.name}.extracted")
    extraction = Extraction(None, audio, vision, workers, skip_failed, cache)
    with staged(out) as folder:
        dataset = _read(source, lambda *key: values_path(folder, *key).open("w+b"), extraction)
        write_index(dataset, folder)
        del dataset  # Windows cannot rename a folder whose files are mapped
        if extraction.failures:
            listed = json.dumps(extraction.failures, indent=1)
            (folder / "failed.json").write_text(listed, encoding="utf-8")
    shutil.rmtree(cache, ignore_errors=True)
    return open_prepared(out)


def _source(path: str | PathLike[str]) -> Path:
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir() or (path / INDEX).exists():
        return path
    if (path / "label.csv").exists():
        return path / "label.csv"
    raise InputError(f"{path}: the folder holds neither prepared data nor a label.csv")


def _read(path: Path, store: Store, extraction: Extraction) -> Dataset:
    with located(path):
        if path.is_dir():
            return open_prepared(path)
        with path.open("rb") as file:
            start = file.read(4096)
        for pattern, cause in _MISTAKES.items():
            if re.match(pattern, start):
                raise InputError(cause)
        is_table = path.suffix.lower() in (".csv", ".tsv", ".txt") or b"text" in start.lower()
        if re.match(_PICKLE_START, start):
            return read_pickle(path, store)
        if is_table:
            return read_label_csv(path, store, extraction)
        raise InputError(f"not a pickle or a label.csv; it starts with {start[:24]!r}")
