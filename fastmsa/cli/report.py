"""`fastmsa report`: a finished run as one page."""

import argparse
from typing import Any

from fastmsa.cli.train import add_setting, given


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("report", help="write a run's figures to DIR/report.html")
    parser.add_argument("folder", metavar="DIR", help="a finished run's folder")
    parser.add_argument("--data", metavar="DATA", help="default: the file it was trained on")
    parser.add_argument("--split", metavar="NAME", help="default: test if it was scored, or valid")
    parser.add_argument("--source", metavar="NAME", help="after joint training, one data set only")
    add_setting(parser, "device")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from fastmsa.analysis.report import report

    print(report(options.folder, **given(options, ("data", "split", "source", "device"))))
