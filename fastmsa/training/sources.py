"""What a model keeps about each data set that it trains on, and the choices the data decide."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastmsa import data
from fastmsa.data import Dataset
from fastmsa.errors import InputError
from fastmsa.training.defaults import PRESET_SCALE_AND_LANGUAGE, TEXT_ENCODERS
from fastmsa.training.metrics import METRIC_NAMES
from fastmsa.training.settings import NO_ENCODER, Settings, check_names
from fastmsa.training.standardize import Standardizer

logger = logging.getLogger("fastmsa")

type Data = str | os.PathLike[str] | Dataset


@dataclass(frozen=True)
class Source:
    """One data set. `statistics` has an entry per kind of features that the model reads."""

    name: str
    scale: str
    features: dict[str, Any]
    statistics: dict[str, Standardizer]

    def to_json(self) -> dict[str, Any]:
        statistics = {
            modality: {"mean": columns.mean.tolist(), "deviation": columns.deviation.tolist()}
            for modality, columns in self.statistics.items()
        }
        return vars(self) | {"statistics": statistics}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Source":
        statistics = {
            modality: Standardizer(np.array(columns["mean"]), np.array(columns["deviation"]))
            for modality, columns in stored["statistics"].items()
        }
        return cls(stored["name"], stored["scale"], stored["features"], statistics)


@dataclass(frozen=True)
class TrainingData:
    """Opened data sets by name, and the files of those that came from one."""

    datasets: dict[str, Dataset]
    paths: dict[str, str]

    @classmethod
    def open(cls, given: "Data | Sequence[Data] | TrainingData") -> "TrainingData":
        if isinstance(given, TrainingData):
            return given
        items: Any = given if isinstance(given, list | tuple) else [given]
        if not items:
            raise InputError("no data set was given")
        files = [None if isinstance(item, Dataset) else Path(item).absolute() for item in items]
        datasets, paths = {}, {}
        for name, item, file in zip(_distinct_names(files), items, files, strict=True):
            datasets[name] = data.load(item) if file else item
            if file:
                paths[name] = str(file)
            _check_trainable(str(item) if file else "the data set", datasets[name])
        return cls(datasets, paths)

    def record(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "path": self.paths.get(name), "hash": dataset.fingerprint}
            for name, dataset in self.datasets.items()
        ]


def _distinct_names(files: list[Path | None]) -> list[str]:
    stems = [file.stem if file else "data" for file in files]
    folders = [(file and file.parent.name) or "data" for file in files]
    for names in (stems, folders):
        if len(set(names)) == len(names):
            return names
    return [f"{stem}-{number}" for number, stem in enumerate(stems, 1)]


def _check_trainable(what: str, dataset: Dataset) -> None:
    for split in ("train", "valid"):
        if split not in dataset.splits:
            raise InputError(
                f"training needs a train and a valid split, and {what} has no {split} split"
            )
        if dataset.splits[split].labels is None:
            raise InputError(f"the {split} split of {what} has no labels")


def language_of(texts: Sequence[str]) -> str | None:
    """English for Latin script, Chinese for Han, and None for any other."""
    scripts: Counter[str] = Counter()
    for character, count in Counter("".join(texts)).items():
        if character.isalpha():
            scripts[unicodedata.name(character, "?").split()[0]] += count
    # A Han character says about as much as three letters. Japanese has them too, among its kana.
    weighed = {"CJK": 3 * scripts["CJK"], "KANA": 9 * (scripts["HIRAGANA"] + scripts["KATAKANA"])}
    weights = {"LATIN": 0, **scripts, **weighed}
    return {"LATIN": "English", "CJK": "Chinese"}.get(max(weights, key=weights.__getitem__))


def choose_encoder(model: str, datasets: Mapping[str, Dataset], settings: Settings) -> Settings:
    """`settings` with `text_encoder` decided."""
    splits = [dataset.splits["train"] for dataset in datasets.values()]
    has_texts = all(clips.texts is not None for clips in splits)
    if settings.text_encoder == NO_ENCODER or not has_texts:
        if any(clips.texts is not None and clips.text is None for clips in splits):
            raise InputError(
                "without a text encoder, data with raw text need stored text features too"
            )
        if settings.text_encoder not in (None, NO_ENCODER):
            logger.warning("The data have no raw text, so %s is not used", settings.text_encoder)
        logger.info("Text encoder: none")
        return replace(settings, text_encoder=NO_ENCODER)
    if settings.text_encoder:
        logger.info("Text encoder: %s", settings.text_encoder)
        return settings
    languages = {language_of(clips.texts or []) for clips in splits}
    language = languages.pop()
    if languages or language is None:
        raise InputError("the text is not all English or all Chinese; choose a --text-encoder")
    if settings.preset and PRESET_SCALE_AND_LANGUAGE[settings.preset][1] != language:
        raise InputError(
            f"the text looks {language}, unlike the {settings.preset} preset's; "
            "choose another preset or a --text-encoder"
        )
    logger.info("Text encoder: %s, for %s text", TEXT_ENCODERS[model][language], language)
    return replace(settings, text_encoder=TEXT_ENCODERS[model][language])


def check_scale(scale: str, labels: np.ndarray, name: str) -> None:
    if scale == "sims" and (reach := np.abs(labels).max()) > 1 + 1e-6:
        raise InputError(f"the sims scale clips to ±1, but the labels of {name} reach {reach:.3g}")


def choose_scale(name: str, dataset: Dataset, settings: Settings) -> str:
    labels = np.asarray(dataset.splits["train"].labels)
    if settings.scale:
        scale, reason = settings.scale, "as set"
    elif settings.preset:
        scale, reason = PRESET_SCALE_AND_LANGUAGE[settings.preset][0], "by the preset"
    else:
        scale = "sims" if np.abs(labels).max() <= 1 + 1e-6 else "mosi"
        reason = f"for labels from {labels.min():.3g} to {labels.max():.3g}"
    check_scale(scale, labels, name)
    check_names(f"{scale}-scale metric", [settings.select_by], METRIC_NAMES[scale])
    logger.info("Metric scale of %s: %s, %s", name, scale, reason)
    return scale


def describe_source(name: str, dataset: Dataset, settings: Settings) -> Source:
    """`settings.text_encoder` is decided already."""
    train = dataset.splits["train"]
    modalities = ["text"] * (settings.text_encoder == NO_ENCODER) + ["audio", "vision"]
    statistics = {
        modality: Standardizer.fit(frames.values)
        for modality in modalities
        if modality not in settings.without and (frames := train.modalities.get(modality))
        if frames.values.size
    }
    read = list(statistics) if "text" in modalities else ["raw text", *statistics]
    if not read:
        raise InputError(f"no modality of {name} is left to train on")
    logger.info("Training on %d clips of %s: %s", len(train), name, ", ".join(read))
    return Source(name, choose_scale(name, dataset, settings), dataset.features, statistics)
