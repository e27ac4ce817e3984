"""Features of one clip, from its sound and its OpenFace or NumPy file.

A recipe is the JSON in `Dataset.features`, such as
`{"audio": {"tool": "librosa", ...}, "vision": {"tool": "openface", "columns": [...]}}`.
Preparing and predicting both follow it, so a new clip gets the features a model was trained on.
"""

import re
import warnings
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fastmsa.data.columns import located
from fastmsa.data.padding import clean_clip
from fastmsa.data.table import Table, read_table
from fastmsa.errors import InputError

type Recipe = Mapping[str, Any]

AUDIO_RECIPES: dict[str, Recipe] = {
    "librosa": {"tool": "librosa", "sample_rate": 22050, "hop_length": 512},
    "opensmile": {"tool": "opensmile", "sample_rate": 16000, "feature_set": "eGeMAPSv02"},
}
# In order of preference, where a clip has several.
SUFFIXES = {
    "audio": (".wav", ".flac", ".mp4", ".m4a", ".mov", ".mkv", ".webm", ".avi", ".mp3", ".ogg"),
    "vision": (".csv", ".npy"),
}
_OPENFACE_FEATURE = re.compile(r"au\d+_[rc]|(gaze|pose|eye_lmk|p)_\w+|[xyzXYZ]_\d+")


def extract_clip(
    features: Recipe,
    audio: str | PathLike[str] | None = None,
    vision: str | PathLike[str] | None = None,
) -> dict[str, np.ndarray]:
    """A clip's (frames, width) "audio" and "vision" features, made as `features` records.

    `audio` is a sound or video file and `vision` an OpenFace CSV; either may be a `.npy` file of
    ready features. If `features` has vision and no file is named, it is looked for beside `audio`.
    """
    if audio is not None and vision is None and "vision" in features:
        beside = (Path(audio).with_suffix(suffix) for suffix in SUFFIXES["vision"])
        vision = next((path for path in beside if path.exists() and path != Path(audio)), None)
    result = {}
    for modality, path in (("audio", audio), ("vision", vision)):
        if path is not None:
            with located(path):
                result[modality] = clean_clip(extract(Path(path), features.get(modality)))[0]
    return result


def extract(path: Path, recipe: Recipe | None) -> np.ndarray:
    """One modality's (frames, width) features from one file."""
    tool = "npy" if path.suffix.lower() == ".npy" else (recipe or {}).get("tool")
    if tool == "npy":
        return _npy(path)
    if recipe is None:
        raise InputError(
            "the training features were not made by `fastmsa prepare`, so they cannot be made "
            "from this file; pass a .npy file made as they were, or train on your own media"
        )
    if tool not in _TOOLS:
        raise InputError(f"unknown feature tool {tool!r}; upgrade fastmsa")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # librosa's remarks on short or silent clips
        return _TOOLS[tool](path, recipe)


def vision_recipe(path: Path) -> Recipe:
    """The recipe that takes all features of a file like this one."""
    if path.suffix.lower() == ".npy":
        return {"tool": "npy"}
    return {"tool": "openface", "columns": _feature_columns(read_table(path, "success"))}


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"reading media needs {module}: in fastmsa's clone, run pip install '.[media]'"
        ) from None


def _npy(path: Path) -> np.ndarray:
    try:
        # Mapping checks the header against the file's size and refuses pickled objects.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except ValueError:
        raise InputError("not a complete .npy file of numbers") from None


def _feature_columns(table: Table) -> list[str]:
    if not (names := [name for name in table.names if _OPENFACE_FEATURE.fullmatch(name)]):
        raise InputError("the OpenFace file has no feature columns")
    return names


def _openface(path: Path, recipe: Recipe) -> np.ndarray:
    """The frames in which a face was found. The others hold no measurement."""
    table = read_table(path, "success")
    names = ["success", *recipe["columns"]]
    values = np.stack([table.numbers(name) for name in names], axis=1)
    for row, column in np.argwhere(np.isnan(values)):
        if not table.rows[row][table.position(names[column])]:
            raise InputError(f"line {table.lines[row]} has no value for {names[column]}")
    found = values[:, 0] > 0
    if "face_id" in table.names and len(np.unique(table.numbers("face_id")[found])) > 1:
        raise InputError("it tracks several faces; keep the rows of the speaker's face_id")
    return values[found, 1:]


def _sound(path: Path, sample_rate: int) -> np.ndarray:
    """The first sound track, mono."""
    av, librosa = require("av"), require("librosa")
    try:
        # With no protocol allowed, a playlist in disguise cannot open other files or the network.
        with (
            path.open("rb") as file,
            av.open(file, options={"protocol_whitelist": "none"}) as media,
        ):
            if not media.streams.audio:
                raise InputError("it has no sound track")
            resampler = av.AudioResampler(format="fltp")
            chunks, rate = [], 0
            for decoded in media.decode(audio=0):
                rate = decoded.sample_rate
                chunks += [part.to_ndarray().mean(axis=0) for part in resampler.resample(decoded)]
    except av.FFmpegError as error:
        raise InputError(f"it cannot be decoded ({error.strerror})") from None
    if not chunks:
        raise InputError("its sound track is empty")
    sound = np.concatenate(chunks)
    if not np.isfinite(sound).all():
        raise InputError("its sound track holds NaN or infinite samples")
    return librosa.resample(sound, orig_sr=rate, target_sr=sample_rate)


def _librosa(path: Path, recipe: Recipe) -> np.ndarray:
    """Zero-crossing rate, 20 MFCC and 12 constant-Q chroma."""
    feature = require("librosa").feature
    rate, hop = recipe["sample_rate"], recipe["hop_length"]
    sound = _sound(path, rate)
    parts = [
        feature.zero_crossing_rate(sound, hop_length=hop),
        feature.mfcc(y=sound, sr=rate, hop_length=hop, n_mfcc=20, htk=True),
        feature.chroma_cqt(y=sound, sr=rate, hop_length=hop),
    ]
    frames = min(part.shape[1] for part in parts)
    return np.concatenate([part[:, :frames] for part in parts]).T


@cache
def _smile(feature_set: str) -> Any:
    opensmile = require("opensmile")
    return opensmile.Smile(
        opensmile.FeatureSet[feature_set], opensmile.FeatureLevel.LowLevelDescriptors
    )


def _opensmile(path: Path, recipe: Recipe) -> np.ndarray:
    rate = recipe["sample_rate"]
    # openSMILE takes 16-bit samples, in which anything louder would wrap around.
    sound = _sound(path, rate).clip(-1, 1 - 2**-15)
    values = _smile(recipe["feature_set"]).process_signal(sound, rate).to_numpy()
    if np.isnan(values).all():
        raise InputError("it is too short for openSMILE")
    return values


_TOOLS = {"librosa": _librosa, "opensmile": _opensmile, "openface": _openface}
