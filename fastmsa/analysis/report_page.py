"""The report as one HTML page. Everything from a run or its data passes through `escape`."""

import base64
import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fastmsa.analysis import figures
from fastmsa.analysis.findings import Attribution, Findings
from fastmsa.errors import InputError
from fastmsa.training.metrics import flatten

WORST_CLIPS = 15
_DOTS_PER_INCH = 150
_STYLE = """
body { font: 15px/1.5 system-ui, "Noto Sans CJK SC", "PingFang SC", "Microsoft YaHei", sans-serif;
  color: #1c1c1c; background: white; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
h3, h4 { margin: 1.75rem 0 .25rem }
h1, h2, h4, p, td { overflow-wrap: anywhere }
p { color: #444; max-width: 52rem; margin: .4rem 0 }
img { max-width: 100%; height: auto }
.table { overflow-x: auto; margin: .75rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2rem 1.2rem .2rem 0;
  border-bottom: 1px solid #eee }
td:first-child, .number { white-space: nowrap }
.number { text-align: right }
.beside { display: flex; flex-wrap: wrap; gap: 0 3rem; align-items: start }
.token { padding: .1rem .15rem; border-radius: 3px; color: black; overflow-wrap: normal }
"""


def render(parts: Sequence[Findings]) -> str:
    """The page of one run, with a part for each of its data sets."""
    folder = parts[0].folder
    record = folder.record()
    title = escape(f"{record['model'].upper()}: {folder.path.resolve().name}")
    body = [
        f"<h1>{title}</h1>",
        _paragraph(
            f"Epoch {record['selected_epoch']} of {len(folder.history())}, "
            f"chosen by {record['selection']}."
        ),
        _scores(folder.metrics() or {}),
        *(_data_set(findings, record) for findings in parts),
        _settings(record),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        """content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">\n"""
        f"<title>{title}</title><style>{_STYLE}</style></head>\n"
        f"<body>\n{'\n'.join(body)}\n</body></html>\n"
    )


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], numbers: Iterable[int] = ()
) -> str:
    """`numbers` are the columns to align right."""
    classes = dict.fromkeys(numbers, ' class="number"')

    def line(tag: str, cells: Sequence[Any]) -> str:
        tags = (
            f"<{tag}{classes.get(column, '')}>{escape(str(cell))}</{tag}>"
            for column, cell in enumerate(cells)
        )
        return f"<tr>{''.join(tags)}</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="table"><table>{line("th", header)}{body}</table></div>'


def _image(figure: Figure, description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_DOTS_PER_INCH)
    data, width = base64.b64encode(png.getvalue()).decode(), round(figure.get_figwidth() * 90)
    return f'<img alt="{escape(description)}" width="{width}" src="data:image/png;base64,{data}">'


def _scores(metrics: Mapping[str, Any]) -> str:
    rows: dict[str, dict[str, str]] = {}
    for key, value in flatten(metrics).items():
        split, _, name = key.rpartition("/")
        rows.setdefault(split, {})[name] = "–" if math.isnan(value) else f"{value:.4f}"
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    cells = ([split, *(row.get(name, "") for name in names)] for split, row in rows.items())
    return "<h2>Scores</h2>" + _table(["split", *names], cells, range(1, len(names) + 1))


def _settings(record: Mapping[str, Any]) -> str:
    settings = dict(record["settings"])
    network = settings.pop("network")
    run = {key: record[key] for key in ("device", "precision", "backend", "processes")}
    run |= record["versions"] | {f"{one['name']} hash": one["hash"][:16] for one in record["data"]}
    tables = (
        _table([title, ""], ([key, "–" if value in (None, []) else value] for key, value in rows))
        for title, rows in (
            ("training", settings.items()),
            ("network", network.items()),
            ("run", run.items()),
        )
    )
    return f'<h2>Settings</h2><div class="beside">{"".join(tables)}</div>'


def _data_set(findings: Findings, record: Mapping[str, Any]) -> str:
    predictor = findings.predictor
    own = findings.fingerprint == record["data"][predictor.source_index]["hash"]
    name = predictor.source.name if own else "Other data than the run's"
    zeros = "left out" if predictor.source.scale == "mosi" else "counted as negative"
    sections: list[tuple[str, Callable[[Findings], Figure], str]] = [
        ("Training curves", figures.training_curves, ""),
        ("Predicted against true", figures.predicted_against_true, ""),
        (
            "ROC and precision-recall",
            figures.roc_and_precision_recall,
            f"For finding positive clips. Clips labelled 0 are {zeros}.",
        ),
        (
            "Representations",
            figures.representations,
            f"t-SNE of {min(len(findings.clips), figures.TSNE_CLIPS)} clips: the mean of each "
            "modality's embedded tokens, and the fused vector that the head reads.",
        ),
    ]
    if findings.traced("attention"):
        note = "The mean over heads and clips. Each row sums to 1."
        sections.append(("Alignment attention", figures.alignment_attention, note))
        sections.append(
            ("Gates", figures.gates, "How far each is open, in percent; the mean over clips.")
        )
    if findings.traced("exchanged"):
        note = "The percentage of clips in which a token was exchanged. Token 0 never is."
        sections.append(("Exchanged tokens", figures.exchanged_tokens, note))

    html = [f"<h2>{escape(name)}: {findings.split} split, {len(findings.clips)} clips</h2>"]
    for title, draw, note in sections:
        try:
            content = _paragraph(note) + _image(draw(findings), title)
        except InputError as error:
            content = _paragraph(f"Not drawn: {error}.")
        html.append(f"<h3>{title}</h3>{content}")
    return "\n".join([*html, _attributions(findings), _worst_clips(findings), _cost(findings)])


def _attributions(findings: Findings) -> str:
    html = [
        "<h3>Integrated gradients</h3>",
        _paragraph(
            "Each frame's share of the prediction, against the same clip with all features zero. "
            "Blue raises the score and red lowers it. A token's features also carry its neighbours."
        ),
    ]
    chosen: dict[int, str] = {}
    chosen.setdefault(int(findings.scores.argmax()), "Most positive")
    chosen.setdefault(int(findings.scores.argmin()), "Most negative")
    chosen.setdefault(int(findings.worst(1)[0]), "Largest error")
    for row, reason in chosen.items():
        attribution = findings.attribute(row)
        html += [
            f"<h4>{reason}: {escape(findings.clips.ids[row])}</h4>",
            _paragraph(
                f"True {findings.labels[row]:+.2f}, predicted {attribution.score:+.2f}, baseline "
                f"{attribution.baseline:+.2f}, not attributed {attribution.unexplained:+z.2f}."
            ),
            _paragraph(f"“{findings.clips.texts[row]}”") if findings.clips.texts else "",
            *_shaded_tokens(attribution),
            _image(figures.integrated_gradients(attribution), f"Integrated gradients: {reason}"),
        ]
    return "\n".join(html)


def _shaded_tokens(attribution: Attribution) -> Iterable[str]:
    texts = {name: tokens for name, tokens in attribution.tokens.items() if tokens}
    # One scale for all inputs, so that a text that hardly counts stays pale.
    reach = max(np.abs(shares).max(initial=0) for shares in attribution.frames.values()) or 1
    for name, tokens in texts.items():
        spans = (
            f'<span class="token" title="{share:+.3f}" style="background:'
            f"{figures.POSITIVE if share > 0 else figures.NEGATIVE}"
            f'{round(150 * abs(share) / reach):02x}">{escape(token)}</span>'
            for token, share in zip(tokens, attribution.frames[name], strict=True)
        )
        yield f"<p>{name}: {' '.join(spans)}</p>"


def _worst_clips(findings: Findings) -> str:
    clips = findings.clips
    rows = (
        [clips.ids[row], f"{findings.labels[row]:+.2f}", f"{findings.scores[row]:+.2f}"]
        + ([clips.texts[row]] if clips.texts else [])
        for row in findings.worst(WORST_CLIPS)
    )
    header = ["id", "true", "predicted", *(["text"] if clips.texts else [])]
    return "<h3>Worst clips</h3>" + _table(header, rows, (1, 2))


def _cost(findings: Findings) -> str:
    counts, flops = findings.parameter_counts(), findings.flops()
    totals = {"text encoder": counts.pop("text encoder", 0), "fusion network": sum(counts.values())}
    rows = [[name, f"{totals[name]:,}", f"{flops[name] / 1e6:,.1f}"] for name in reversed(flops)]
    rows += [[f"\u2003{name}", f"{count:,}", ""] for name, count in counts.items() if count]
    return (
        "<h3>Parameters and FLOPs</h3>"
        + _paragraph(
            "The matrix products of a forward pass over a clip's real frames, averaged over clips "
            "of all lengths. A multiply-add counts as two."
        )
        + _table(["part", "parameters", "MFLOPs a clip"], rows, (1, 2))
    )
