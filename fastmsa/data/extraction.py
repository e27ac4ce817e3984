"""Extracts the features of many clips: in parallel, with progress, and only once."""

import hashlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fastmsa.data import media
from fastmsa.data.padding import clean_clip

_FILES_PER_WORKER = 16  # fewer do not repay a process's start
_CACHE_VERSION = 1


@dataclass(frozen=True)
class Extracted:
    """A column of clips that are read from the cache one at a time."""

    paths: Sequence[Path]

    @property
    def shape(self) -> tuple[int]:
        return (len(self.paths),)

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (np.load(path) for path in self.paths)


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastmsa" / "features"


def extract_all(
    sources: Sequence[Path], recipe: media.Recipe, cache: Path, workers: int | None, label: str
) -> tuple[dict[Path, Path], dict[Path, str]]:
    """Each source's `.npy` file in `cache`, and the cause for each source that failed."""
    joblib = media.require("joblib")
    cache.mkdir(parents=True, exist_ok=True)
    targets = {source: cache / _cache_name(source, recipe) for source in sources}
    pending = [source for source, target in targets.items() if not target.exists()]
    if pending and recipe["tool"] in media.AUDIO_RECIPES:
        for module in ("av", "librosa", recipe["tool"]):
            media.require(module)  # one message, not a failure in every row
    workers = min(workers or joblib.cpu_count(), max(1, len(pending) // _FILES_PER_WORKER))

    failures = {}
    done = len(targets) - len(pending)
    with tqdm(desc=label, total=len(targets), initial=done, unit="clip", disable=None) as progress:
        # The first clip runs alone, so that workers find librosa's code compiled.
        for batch, jobs in ((pending[:1], 1), (pending[1:], workers)):
            causes = joblib.Parallel(jobs, return_as="generator")(
                joblib.delayed(_extract_one)(source, recipe, targets[source]) for source in batch
            )
            for source, cause in zip(batch, causes, strict=True):
                if cause is not None:
                    failures[source] = cause
                    del targets[source]
                progress.update()
    failures |= _odd_widths(targets)
    return {source: targets[source] for source in targets if source not in failures}, failures


def _cache_name(source: Path, recipe: media.Recipe) -> str:
    status = source.stat()
    key = [_CACHE_VERSION, str(source.resolve()), status.st_size, status.st_mtime_ns, recipe]
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest() + ".npy"


def _extract_one(source: Path, recipe: media.Recipe, target: Path) -> str | None:
    try:
        values = np.atleast_2d(media.extract(source, recipe))
        clean_clip(values)  # only a check: non-finite values are counted when the cache is read
    except Exception as error:  # whatever a decoder raises concerns this clip alone
        return str(error) or type(error).__name__
    partial = target.with_suffix(f".{uuid.uuid4().hex[:8]}.partial")
    with partial.open("wb") as file, np.errstate(over="ignore"):
        np.save(file, values.astype(np.float32))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(target)
    return None


def _odd_widths(targets: dict[Path, Path]) -> dict[Path, str]:
    widths = {source: np.load(path, mmap_mode="r").shape[1] for source, path in targets.items()}
    counts = Counter(filter(None, widths.values()))
    usual = max(counts, key=counts.__getitem__, default=0)
    return {
        source: f"it is {width} wide, and most clips are {usual} wide"
        for source, width in widths.items()
        if width not in (0, usual)
    }
