"""The command line. A command's module imports the library only when it runs."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from fastmsa import __version__
from fastmsa.errors import InputError

COMMANDS: list[str] = [
    "demo",
    "prepare",
    "inspect",
    "train",
    "eval",
    "predict",
    "ablate",
    "report",
    "doctor",
]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fastmsa", description="Fast multimodal sentiment analysis with AMTE and HTRN."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        import_module(f"fastmsa.cli.{command}").add_parser(subparsers)
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fastmsa").setLevel(logging.INFO)
    try:
        return options.run(options) or 0
    except (InputError, OSError) as error:
        print(f"fastmsa: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
