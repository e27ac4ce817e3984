"""Fast multimodal sentiment analysis. Names load on first use, so that importing is instant."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastmsa import data as data
    from fastmsa import functional as functional
    from fastmsa import nn as nn
    from fastmsa.analysis.ablation import ablate as ablate
    from fastmsa.analysis.report import report as report
    from fastmsa.data import prepare as prepare
    from fastmsa.diagnosis import doctor as doctor
    from fastmsa.integrations.patching import patch as patch
    from fastmsa.integrations.patching import unpatch as unpatch
    from fastmsa.models.amte import AMTE as AMTE
    from fastmsa.models.htrn import HTRN as HTRN
    from fastmsa.models.sentiment import SentimentModel as SentimentModel
    from fastmsa.models.text_encoder import TextEncoder as TextEncoder
    from fastmsa.training.captured import CapturedStep as CapturedStep
    from fastmsa.training.demo import demo as demo
    from fastmsa.training.predictor import Predictor as Predictor
    from fastmsa.training.predictor import load as load
    from fastmsa.training.run import train as train
    from fastmsa.training.scoring import evaluate as evaluate
    from fastmsa.training.scoring import predict as predict
    from fastmsa.training.settings import Settings as Settings

__version__ = "0.1.0"

# Git on Windows checks the link `kernels` out as a text file; the folder is then one level up.
if (Path(__file__).parent / "kernels").is_file():
    __path__.append(str(Path(__file__).parents[1]))

_SUBPACKAGES = ("data", "functional", "nn")
_HOMES = {
    "AMTE": "models.amte",
    "HTRN": "models.htrn",
    "Predictor": "training.predictor",
    "SentimentModel": "models.sentiment",
    "Settings": "training.settings",
    "TextEncoder": "models.text_encoder",
    "CapturedStep": "training.captured",
    "ablate": "analysis.ablation",
    "demo": "training.demo",
    "doctor": "diagnosis",
    "evaluate": "training.scoring",
    "load": "training.predictor",
    "patch": "integrations.patching",
    "predict": "training.scoring",
    "prepare": "data",
    "report": "analysis.report",
    "train": "training.run",
    "unpatch": "integrations.patching",
}
__all__ = [*_SUBPACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"fastmsa.{name}")
    if name in _HOMES:
        return getattr(import_module(f"fastmsa.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastmsa' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
