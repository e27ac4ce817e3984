"""`fastmsa inspect`: show what a data set holds."""

import argparse
import json
import sys
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "inspect",
        help="show a data set's splits, lengths, labels and faults",
        description="Show splits, shapes, real lengths, labels, non-finite values, context "
        "coverage, what truncation would cut, and ids that occur in two splits.",
    )
    parser.add_argument("data", metavar="DATA", help="a pickle, a label.csv or a prepared folder")
    for option, default in (("--max-frames", 50), ("--max-text-tokens", 128)):
        parser.add_argument(
            option,
            type=int,
            default=default,
            metavar="N",
            help=f"length to cut at (default: {default})",
        )
    parser.add_argument(
        "--text-encoder", metavar="NAME", help="count this encoder's tokens instead of words"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from fastmsa.data import format_summary, load, summarize

    dataset, count_tokens = load(options.data), None
    if options.text_encoder:
        from fastmsa.models.text_encoder import TextEncoder

        encoder = TextEncoder(options.text_encoder)

        def count_tokens(texts: list[str]) -> list[int]:
            return [len(tokens) for tokens in encoder.tokenize(texts, sys.maxsize)]

    summary = summarize(
        dataset,
        max_frames=options.max_frames,
        max_tokens=options.max_text_tokens,
        count_tokens=count_tokens,
    )
    print(json.dumps(summary, indent=2) if options.json else format_summary(summary))
