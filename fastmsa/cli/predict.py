"""`fastmsa predict`: scores for a data file, or for one clip."""

import argparse
from pathlib import Path
from typing import Any

from fastmsa.cli.eval import LOADING_OPTIONS, add_loading_options
from fastmsa.cli.train import given
from fastmsa.errors import InputError

CLIP_OPTIONS = ("text", "audio", "vision", "context")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("predict", help="score a data file, or one clip")
    add_loading_options(parser)
    parser.add_argument(
        "data", nargs="?", metavar="DATA", help="a data file; with --text, one clip's media file"
    )
    parser.add_argument("--split", metavar="NAME", help="score this split only")
    parser.add_argument("--out", metavar="FILE", help="a new CSV file (default: standard output)")
    clip = parser.add_argument_group("one clip")
    clip.add_argument("--text", help="its transcript")
    clip.add_argument("--audio", metavar="FILE", help="its sound, video or .npy file")
    clip.add_argument("--vision", metavar="FILE", help="its OpenFace CSV or .npy file")
    clip.add_argument("--context", metavar="TEXT", help="the previous clip's transcript")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    clip, loading = given(options, CLIP_OPTIONS), given(options, LOADING_OPTIONS)
    if not clip and options.data is None:
        raise InputError("give a data file, or one clip with --text")
    if clip and (options.split or (options.data and options.audio)):
        raise InputError("one clip takes one sound or video file, and no --split")

    import numpy as np

    from fastmsa.training import files, predictor, scoring

    if clip:
        scoring.refuse_existing(options.out)
        media = options.audio or options.data
        model = predictor.load(options.checkpoint, **loading)
        score = model.predict_media(options.text, media, options.vision, options.context)
        name = Path(media or "clip").stem
        result = scoring.Predictions([name], np.array([np.nan]), np.array([score]))
        result.save(options.out)
    else:
        result = scoring.predict(
            options.checkpoint, options.data, options.out, split=options.split, **loading
        )
    if options.out is None:
        print(files.predictions_csv(*result), end="")
