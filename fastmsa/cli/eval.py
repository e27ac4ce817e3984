"""`fastmsa eval`, and the options that it shares with `fastmsa predict`."""

import argparse
from typing import Any

from fastmsa.cli.train import HARDWARE_SETTINGS, add_setting, given

LOADING_OPTIONS = ("source", "batch_size", *HARDWARE_SETTINGS)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("eval", help="print a trained model's metrics on labelled data")
    add_loading_options(parser)
    parser.add_argument("data", metavar="DATA", help="anything that `train` reads")
    parser.add_argument("--split", metavar="NAME", help="default: test, or the only one")
    parser.set_defaults(run=run)


def add_loading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="DIR", help="a run's folder")
    parser.add_argument("--source", metavar="NAME", help="after joint training, which data set's")
    parser.add_argument("--batch-size", type=int, metavar="N", help="clips at a time (default: 64)")
    for name in HARDWARE_SETTINGS:
        add_setting(parser, name)


def run(options: argparse.Namespace) -> None:
    from fastmsa.training.files import to_json
    from fastmsa.training.scoring import evaluate

    loading = given(options, LOADING_OPTIONS)
    print(to_json(evaluate(options.checkpoint, options.data, split=options.split, **loading)))
