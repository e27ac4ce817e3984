"""Writing a run's files whole or not at all, and reading them back."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastmsa.errors import InputError

FORMAT_VERSION = 1
PARTIAL = ".*.partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes `path`'s place once it is complete and on the disk."""
    # A folder, because safetensors makes a further temporary file that a kill would strand.
    folder = path.with_name(PARTIAL.replace("*", path.name))
    folder.mkdir(exist_ok=True)
    scratch = folder / "new"
    try:
        scratch.touch()
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def to_json(content: Any) -> str:
    """NaN, which JSON lacks, becomes null."""
    plain = json.loads(json.dumps(content), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)


def write_json(path: Path, content: Any) -> None:
    write_text(path, to_json(content) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def read_versioned(path: Path) -> dict[str, Any]:
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by fastmsa")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this fastmsa reads up to "
            f"{FORMAT_VERSION}; upgrade fastmsa"
        )
    return content


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """A safetensors file, with JSON-able `notes` in its header."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        mode = scratch.stat().st_mode
        try:
            save_file(on_host, scratch, {"notes": json.dumps(notes)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        scratch.chmod(mode)  # safetensors makes its files private, whatever the umask


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            return tensors, json.loads((file.metadata() or {}).get("notes", "null"))
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before what could be a formula. Dropping one leading one undoes it."""
    return f"'{text}" if text[:1].isspace() or text.startswith(tuple("=+-@'＝＋－＠")) else text


def predictions_csv(ids: Sequence[str], labels: np.ndarray | None, scores: np.ndarray) -> str:
    """Rows of `id,label,prediction`. A label that is unknown, None or NaN, is left empty."""
    known = np.full(len(ids), np.nan) if labels is None else labels
    text = io.StringIO()
    # Ids are quoted so that a spreadsheet that splits at semicolons finds no second cell in one.
    csv.writer(text, quoting=csv.QUOTE_STRINGS, lineterminator="\n").writerows(
        (spreadsheet_text(name), None if np.isnan(label) else np.float32(label), np.float32(score))
        for name, label, score in zip(ids, known, scores, strict=True)
    )
    return "id,label,prediction\n" + text.getvalue()
