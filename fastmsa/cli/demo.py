"""`fastmsa demo`: a first run that needs no data."""

import argparse
from typing import Any

from fastmsa.cli.train import HARDWARE_SETTINGS, add_setting, given


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("demo", help="train both models on synthetic clips")
    for name in HARDWARE_SETTINGS:
        add_setting(parser, name)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    print("These clips are synthetic: each label is the sum of a text, an audio and a vision part.")
    from fastmsa.training.demo import demo
    from fastmsa.training.hardware import Hardware

    hardware = Hardware.choose(options.device or "auto", options.precision or "auto")
    backend, reason = hardware.backend(options.backend or "auto")
    results = demo(**given(options, HARDWARE_SETTINGS))
    print(f"\nBackend: {backend} ({reason})")
    print("Scores on synthetic test clips; with any one modality ignored, MAE stays near 0.5:")
    for model, scores in results.items():
        shown = (f"{name} {scores[name]:.3f}" for name in ("MAE", "Corr", "Non0_acc_2"))
        print(f"  {model.upper()}  {'  '.join(shown)}")
