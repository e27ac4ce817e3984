"""`fastmsa train`, and the options that it shares with `fastmsa ablate`."""

import argparse
import json
import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from fastmsa.training.defaults import MODEL_DEFAULTS
from fastmsa.training.settings import Settings

HARDWARE_SETTINGS = ("device", "precision", "backend")
METAVARS = {int: "N", float: "X", str: "NAME"}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("train", help="train a model and score it", allow_abbrev=False)
    add_training_options(parser)
    parser.set_defaults(run=run)


def add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", choices=list(MODEL_DEFAULTS))
    parser.add_argument(
        "data", nargs="+", metavar="DATA", help="a data set; several are trained on jointly"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder for the results")
    parser.add_argument("--config", metavar="FILE", help="settings in TOML; options win over it")
    parser.add_argument("--resume", action="store_true", help="go on with the run in DIR")
    parser.add_argument("--seeds", type=int, nargs="+", metavar="N", help="one run per seed")
    parser.add_argument("--no-progress", action="store_true", help="hide the progress bar")
    parser.add_argument("--lr", type=float, metavar="X", help="set every learning rate")
    for setting in fields(Settings):
        add_setting(parser, setting.name)


def add_setting(parser: argparse.ArgumentParser, name: str) -> None:
    """An option that is None unless given, so that presets and files show through."""
    setting = next(setting for setting in fields(Settings) if setting.name == name)
    kind, choices = setting.metadata["kind"], setting.metadata.get("choices")
    by_model = {model: row.get(name, setting.default) for model, row in MODEL_DEFAULTS.items()}
    default = ", ".join(f"{model} {value}" for model, value in by_model.items())
    if len(values := set(map(str, by_model.values()))) == 1:
        default = values.pop()
    description = setting.metadata["help"]
    if kind not in (list, dict) and setting.default is not None:
        description += f" (default: {default})"
    special: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        list: {"action": "append", "choices": choices},
        dict: {"action": "append", "type": keyword, "metavar": "KEY=VALUE"},
    }
    plain = {"type": kind, "choices": choices, "metavar": None if choices else METAVARS.get(kind)}
    parser.add_argument(f"--{name.replace('_', '-')}", help=description, **special.get(kind, plain))


def keyword(text: str) -> tuple[str, Any]:
    """KEY=VALUE, the value being JSON or else a string."""
    key, value = text.split("=", 1)
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return key, value


def given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def training_arguments(options: argparse.Namespace) -> dict[str, Any]:
    names = ["model", "data", "out", "config", "resume", "seeds", "lr"]
    names += [setting.name for setting in fields(Settings)]
    arguments = given(options, names)
    return arguments | {"network": dict(options.network or ()), "progress": not options.no_progress}


def print_once(text: str) -> None:
    """Under torchrun, only the first process prints."""
    if os.environ.get("RANK", "0") == "0":
        print(text)


def run(options: argparse.Namespace) -> None:
    from fastmsa.training.metrics import format_scores
    from fastmsa.training.run import train

    result = train(**training_arguments(options))
    print_once(
        format_scores(result["mean"], result["std"]) if options.seeds else format_scores(result)
    )
