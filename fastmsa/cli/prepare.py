"""`fastmsa prepare`: convert data once."""

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "prepare",
        help="convert a pickle, or a label.csv with media, into a folder that opens at once",
        description="Convert data into an unpadded, memory-mapped folder that `train` takes. "
        "Extraction from media goes on where it stopped when the command is repeated.",
    )
    parser.add_argument("data", metavar="DATA", help="a pickle or a label.csv")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    media = parser.add_argument_group("media beside a label.csv")
    media.add_argument(
        "--audio",
        choices=["librosa", "opensmile", "none"],
        default="librosa",
        help="what makes the audio features (default: librosa)",
    )
    media.add_argument("--no-vision", action="store_true", help="ignore OpenFace and .npy files")
    media.add_argument("--workers", type=int, metavar="N", help="processes (default: all cores)")
    media.add_argument(
        "--skip-failed",
        action="store_true",
        help="leave out rows that fail, and list them in DIR/failed.json",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from fastmsa.data import prepare

    dataset = prepare(
        options.data,
        options.out,
        audio=None if options.audio == "none" else options.audio,
        vision=not options.no_vision,
        workers=options.workers,
        skip_failed=options.skip_failed,
    )
    sizes = ", ".join(f"{len(clips)} {split}" for split, clips in dataset.splits.items())
    print(f"Prepared {options.out} (clips: {sizes})")
