"""What a data set holds, as numbers and as text."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from fastmsa.data.dataset import Clips, Dataset

type TokenCounter = Callable[[list[str]], list[int]]

_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")  # a Chinese character counts as one
_BINS = 7
_IDS_SHOWN = 10


def summarize(
    dataset: Dataset,
    *,
    max_frames: int = 50,
    max_tokens: int = 128,
    count_tokens: TokenCounter | None = None,
) -> dict[str, Any]:
    """The figures that `fastmsa inspect` shows, as JSON.

    Transcripts are measured in words, a lower bound on tokens, unless `count_tokens` is given.
    """
    labels = [clips.labels for clips in dataset.splits.values() if clips.labels is not None]
    edges = np.histogram_bin_edges(np.concatenate(labels or [np.empty(0)]).astype(float), _BINS)
    homes = defaultdict(list)
    for split, clips in dataset.splits.items():
        for clip_id in dict.fromkeys(clips.ids):
            homes[clip_id].append(split)
    return {
        "fingerprint": dataset.fingerprint,
        "features": dataset.features,
        "splits": {
            split: {
                "clips": len(clips),
                "with_context": int((clips.context_rows() >= 0).sum()),
                "repeated_ids": len(clips) - len(set(clips.ids)),
                "labels": None if clips.labels is None else _labels(clips.labels, edges),
                "inputs": _inputs(clips, max_frames, max_tokens, count_tokens),
            }
            for split, clips in dataset.splits.items()
        },
        "shared_ids": {clip_id: splits for clip_id, splits in homes.items() if len(splits) > 1},
    }


def _labels(labels: np.ndarray, edges: np.ndarray) -> dict[str, Any]:
    return {
        "mean": float(labels.mean()),
        "deviation": float(labels.std()),
        "negative": int((labels < 0).sum()),
        "zero": int((labels == 0).sum()),
        "positive": int((labels > 0).sum()),
        "edges": edges.tolist(),
        "counts": np.histogram(labels, edges)[0].tolist(),
    }


def _inputs(
    clips: Clips, max_frames: int, max_tokens: int, count_tokens: TokenCounter | None
) -> dict[str, Any]:
    inputs = {}
    if clips.texts is not None and count_tokens is not None:
        inputs["tokens"] = _lengths(np.array(count_tokens(clips.texts)), max_tokens)
    elif clips.texts is not None:
        words = np.array([len(_WORD.findall(text)) for text in clips.texts])
        inputs["words"] = _lengths(words, max_tokens)
    for name, frames in clips.modalities.items():
        inputs[name] = _lengths(frames.lengths, max_tokens if name == "text" else max_frames)
        inputs[name] |= {"width": frames.width, "non_finite": frames.non_finite}
    return inputs


def _lengths(lengths: np.ndarray, limit: int) -> dict[str, Any]:
    return {
        "min": int(lengths.min()),
        "median": float(np.median(lengths)),
        "max": int(lengths.max()),
        "empty": int((lengths == 0).sum()),
        "limit": limit,
        "clips_cut": int((lengths > limit).sum()),
        "share_cut": float(np.maximum(lengths - limit, 0).sum() / max(1, lengths.sum())),
    }


def format_summary(summary: dict[str, Any]) -> str:
    lines = []
    for split, facts in summary["splits"].items():
        count, context = facts["clips"], facts["with_context"]
        lines.append(f"{split}: {count} clips, {context} with context ({context / count:.0%})")
        if facts["repeated_ids"]:
            lines.append(f"  {facts['repeated_ids']} ids are repeats")
        lines += [*_format_inputs(facts["inputs"], count), *_format_labels(facts["labels"]), ""]
    shared = summary["shared_ids"]
    lines.append(f"ids in two splits: {len(shared) or 'none'}")
    lines += [f"  {key!r}: {', '.join(shared[key])}" for key in list(shared)[:_IDS_SHOWN]]
    if len(shared) > _IDS_SHOWN:
        lines.append("  ... (--json lists all)")
    lines.append(f"fingerprint: {summary['fingerprint']}")
    return "\n".join(lines)


def _format_inputs(inputs: dict[str, Any], count: int) -> list[str]:
    rows = [["", "shape", "length min/median/max", "empty", "non-finite", "truncation would cut"]]
    for name, facts in inputs.items():
        shape = [count, facts["max"], *([facts["width"]] if "width" in facts else [])]
        cut = f"{facts['clips_cut']} clips, {facts['share_cut']:.1%} of the total"
        rows.append(
            [
                name,
                " x ".join(map(str, shape)),
                f"{facts['min']} / {facts['median']:g} / {facts['max']}",
                str(facts["empty"]),
                str(facts.get("non_finite", "")),
                f"at {facts['limit']}: {cut if facts['clips_cut'] else 'nothing'}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _format_labels(labels: dict[str, Any] | None) -> list[str]:
    if labels is None:
        return ["  labels: none"]
    lines = [
        "  labels: mean {mean:.2f}, deviation {deviation:.2f}; "
        "{negative} negative, {zero} zero, {positive} positive".format(**labels)
    ]
    edges, counts = labels["edges"], labels["counts"]
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * round(30 * count / max(counts))
        lines.append(f"    {low:5.2f} to {high:5.2f} {count:6d} {bar}".rstrip())
    return lines
