"""`fastmsa doctor`."""

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    summary = "say which backend this machine gets, and check the kernels on it"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, ...")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from fastmsa.diagnosis import doctor

    diagnosis = doctor(options.device)
    print(diagnosis)
    return 0 if diagnosis.ok else 1
