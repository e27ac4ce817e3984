"""`fastmsa ablate`: one of the papers' ablation studies."""

import argparse
from typing import Any

from fastmsa.analysis.ablation_studies import STUDIES
from fastmsa.cli.train import add_training_options, print_once, training_arguments


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "ablate", help="run an ablation study over seeds and write its tables", allow_abbrev=False
    )
    names = "; ".join(f"{model}: {', '.join(studies)}" for model, studies in STUDIES.items())
    parser.add_argument("--study", required=True, metavar="NAME", help=names)
    add_training_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from fastmsa.analysis.ablation import ablate

    arguments = training_arguments(options)
    del arguments["resume"]  # a study always does
    print_once(ablate(**arguments, study=options.study).markdown())
