"""A run's settings. Each field is also a command-line option, a TOML key and a keyword."""

# ruff: noqa: RUF009  (_setting returns a field)

import difflib
import math
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fastmsa.errors import InputError
from fastmsa.training.defaults import MODEL_DEFAULTS, PRESET_SCALE_AND_LANGUAGE, PRESETS

NO_ENCODER = "none"


def _setting(default: Any, description: str, *, kind: type | None = None, **rules: Any) -> Any:
    """A field with its help text. `rules` may hold `choices`, `least`, `most` and `below`."""
    metadata = {"help": description, "kind": kind or type(default), **rules}
    if isinstance(default, list | dict):
        return field(default_factory=type(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that shapes a run. `resolve_settings` fills in a model's own defaults."""

    preset: str | None = _setting(
        None,
        "a data set's hyperparameters, scale and language",
        kind=str,
        choices=tuple(PRESET_SCALE_AND_LANGUAGE),
    )
    scale: str | None = _setting(
        None, "metric scale (default: by the labels' range)", kind=str, choices=("mosi", "sims")
    )
    text_encoder: str | None = _setting(
        None,
        "Hugging Face name or folder, or 'none' for the file's stored text features "
        "(default: by model and language)",
        kind=str,
    )
    max_text_tokens: int = _setting(128, "tokens kept of each text", least=3)
    without: list[str] = _setting([], "leave a modality out", choices=("audio", "vision"))
    network: dict[str, Any] = _setting({}, "a keyword of the fusion network, such as dropout=0.1")

    epochs: int = _setting(10, "passes over the training split", least=1)
    batch_size: int = _setting(32, "clips per batch, over all processes", least=1)
    accumulation: int = _setting(1, "batches per optimizer step", least=1)
    encoder_lr: float = _setting(2e-5, "peak learning rate of the text encoder", least=0)
    fusion_lr: float = _setting(1e-4, "peak learning rate of the fusion network", least=0)
    layer_decay: float = _setting(
        1.0, "factor on the learning rate per encoder layer below the top", least=0, most=1
    )
    weight_decay: float = _setting(0.01, "AdamW's weight decay, on matrices only", least=0)
    warmup: float = _setting(0.1, "share of the steps spent warming up", least=0, most=1)
    clip_norm: float = _setting(1.0, "largest gradient norm; 0 turns clipping off", least=0)
    ema_decay: float = _setting(
        0.0, "decay per step of the weight average that is scored and saved", least=0, below=1
    )
    freeze_encoder: bool = _setting(False, "keep the encoder fixed and run it only once")
    freeze_embeddings: bool = _setting(False, "keep the encoder's embeddings fixed")
    freeze_layers: int = _setting(
        0, "keep the encoder's embeddings and this many of its lowest layers fixed", least=0
    )
    context_gradients: bool = _setting(True, "train the encoder through AMTE's context text too")

    select_by: str = _setting("MAE", "the validation metric that picks the epoch")
    patience: int = _setting(0, "stop after this many epochs with no gain; 0 never stops", least=0)
    score_test: bool = _setting(True, "score the test split at the end")
    seed: int = _setting(0, "seed of the weights, the batch order and dropout", least=0)

    device: str = _setting("auto", "auto, cpu, cuda, cuda:1, ...")
    precision: str = _setting("auto", "number format", choices=("auto", "fp32", "bf16", "fp16"))
    backend: str = _setting("auto", "kernels", choices=("auto", "triton", "reference"))
    cuda_graphs: bool = _setting(True, "on a GPU, replay each step as a CUDA graph")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                _check(setting.name, value, setting.metadata)


def _check(name: str, value: Any, rules: Mapping[str, Any]) -> None:
    check_kind(name, value, rules["kind"])
    for item in value if rules["kind"] is list else [value]:
        if "choices" in rules and item not in rules["choices"]:
            raise InputError(f"{name} must be one of {', '.join(rules['choices'])}, not {item!r}")
    if "least" in rules and value < rules["least"]:
        raise InputError(f"{name} must be at least {rules['least']}, not {value}")
    if "most" in rules and value > rules["most"]:
        raise InputError(f"{name} must be at most {rules['most']}, not {value}")
    if "below" in rules and value >= rules["below"]:
        raise InputError(f"{name} must be below {rules['below']}, not {value}")


def check_kind(name: str, value: Any, kind: type) -> None:
    """Refuse a value of another type. An int is a float, a tuple a list, and a bool neither."""
    sequence = (list, tuple)
    accepted: Any = {float: (int, float), list: sequence, tuple: sequence}.get(kind, kind)
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise InputError(f"{name} must be of type {kind.__name__}, not {value!r}")
    if kind is float and not math.isfinite(value):
        raise InputError(f"{name} must be finite, not {value}")


def check_names(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a misspelt name, and suggest the nearest one."""
    known = list(known)
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
            raise InputError(f"unknown {what} {name!r}; {hint}")


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win; `network` merges key by key, and `lr` sets every learning rate."""
    merged: dict[str, Any] = {}
    for layer in layers:
        check_names("setting", layer, ["lr", *(setting.name for setting in fields(Settings))])
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in layer.items()
            if value is not None
        }
        if "lr" in given:
            rate = given.pop("lr")
            _check("lr", rate, {"kind": float, "least": 0})
            given = {"encoder_lr": rate, "fusion_lr": rate, "layer_decay": 1.0, **given}
        if "network" in given:
            check_kind("network", given["network"], dict)
            given["network"] = merged.get("network", {}) | given["network"]
        merged |= given
    return merged


def resolve_settings(
    model: str, config: str | os.PathLike[str] | None = None, **options: Any
) -> Settings:
    """The model's defaults, then the preset, then the TOML file `config`, then `options`."""
    check_names("model", [model], MODEL_DEFAULTS)
    chosen = merge_settings(read_config(config) if config else {}, options)
    preset = Settings(**chosen).preset
    preset_row = PRESETS[model][preset] if preset else {}
    return Settings(**merge_settings(MODEL_DEFAULTS[model], preset_row, chosen))
