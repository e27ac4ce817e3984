"""Tells a clip's real frames from its padding."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from fastmsa.errors import InputError

_VOTERS = 256  # rows of a split that are looked at to tell what its padding is


def clean_clip(clip: Any, span: slice = slice(None)) -> tuple[np.ndarray, int]:
    """Frames `span` of a clip as finite float32 (T, width), and how many values were not finite.

    A vector is one frame; None and an empty list are no frames.
    """
    try:
        # The cast comes first: a float64 beyond float32's range is infinite only after it.
        with np.errstate(over="ignore", invalid="ignore"):
            frames = np.asarray([] if clip is None else clip, np.float32)
    except (TypeError, ValueError, OverflowError):
        raise InputError("a clip is not a rectangular array of numbers") from None
    if frames.ndim not in (1, 2):
        raise InputError(f"a clip has shape {frames.shape}; expected (frames, width)")
    frames = np.atleast_2d(frames)
    frames = frames[span] if frames.size else frames[:0]
    finite = np.isfinite(frames)
    cleaned = finite.size - int(np.count_nonzero(finite))
    return (np.where(finite, frames, np.float32(0)) if cleaned else frames), cleaned


def nonzero_span(frames: np.ndarray) -> slice:
    """From the first frame that is not all zero to the last. Zero frames between them are real."""
    (rows,) = np.nonzero(frames.any(axis=1))
    return slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0, 0)


def stated_spans(
    columns: Sequence[tuple[Iterable[Any], Sequence[slice] | None]],
) -> list[Sequence[slice] | None]:
    """For one modality's (clips, spans that the file states) per split, the spans to obey.

    Stated lengths are known to be too short in zero-padded files, so they count only where the
    padding is something else: where most clips said to be short have no zero frame at either end.
    """
    filled = zeroed = front = back = 0
    for clips, spans in columns:
        if spans is None:
            continue
        sizes, short = set(), []
        for clip, span in islice(zip(clips, spans, strict=True), _VOTERS * 8):
            frames, _ = clean_clip(clip)
            sizes.add(len(frames))
            if (extra := len(frames) - (span.stop - span.start)) > 0:
                full = nonzero_span(frames) == slice(0, len(frames))
                short.append((full, _constant(frames[:extra]), _constant(frames[-extra:])))
            if len(short) == _VOTERS:
                break
        if len(sizes) == 1:  # clips of different sizes have not been padded
            filled += sum(row[0] for row in short)
            zeroed += sum(not row[0] for row in short)
            front += sum(row[1] for row in short)
            back += sum(row[2] for row in short)
    if filled <= zeroed:
        return [None] * len(columns)
    # A length does not say which end is padded: it is the back, unless the front is filler.
    in_front = front - back > filled / 4
    return [
        [_at_back(span) for span in spans] if spans is not None and in_front else spans
        for _, spans in columns
    ]


def _constant(frames: np.ndarray) -> bool:
    return len(frames) > 1 and bool((frames == frames[0]).all())


def _at_back(span: slice) -> slice:
    return slice(-span.stop, None) if span.start == 0 and span.stop else span
