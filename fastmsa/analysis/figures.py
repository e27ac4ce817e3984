"""The report's figures. Each takes `examine`'s findings and returns a matplotlib `Figure`.

One that does not apply, such as gates for AMTE, raises `InputError`. No figure holds a clip's text
or id: those are set by the page, where any script displays.
"""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn import metrics
from sklearn.manifold import TSNE

from fastmsa.analysis.findings import Attribution, Findings
from fastmsa.errors import InputError
from fastmsa.training.metrics import compute_metrics

POSITIVE, NEGATIVE = "#2166ac", "#b2182b"
TSNE_CLIPS = 1000
_GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 1, "linestyle": "--"}


def _panels(rows: int, columns: int, width: float, height: float, **more: Any) -> tuple[Any, Any]:
    """A figure of panels of this size. It is not pyplot's, so it needs no screen and no closing."""
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **more)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def _count_along(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(nbins="auto", integer=True, min_n_ticks=1))


def training_curves(findings: Findings) -> Figure:
    history, predictor = findings.folder.history(), findings.predictor
    joint = len(predictor.checkpoint.sources) > 1
    valid = [
        epoch["valid"][predictor.source.name] if joint else epoch["valid"] for epoch in history
    ]
    accuracy = "Non0_acc_2" if predictor.source.scale == "mosi" else "Mult_acc_2"
    curves = {"training loss (MSE)": [epoch["train_loss"] for epoch in history]}
    for name in dict.fromkeys(["MAE", accuracy, predictor.settings.select_by]):
        curves[f"validation {name}"] = [scores[name] for scores in valid]
    figure, grid = _panels(1, len(curves), 3.5, 2.8)
    epochs = [epoch["epoch"] for epoch in history]
    for axes, (title, values) in zip(grid.flat, curves.items(), strict=True):
        axes.plot(epochs, np.array(values, float), "o-", color=POSITIVE, markersize=4)
        axes.axvline(findings.folder.record()["selected_epoch"], label="chosen epoch", **_GUIDE)
        axes.set(title=title, xlabel="epoch")
        _count_along(axes.xaxis)
    grid[0, 0].legend()
    return figure


def predicted_against_true(findings: Findings) -> Figure:
    labels, scores = findings.labels, findings.scores
    result = compute_metrics(labels, scores, findings.predictor.source.scale)
    figure, ((scatter, errors),) = _panels(1, 2, 4.6, 4)
    low, high = min(labels.min(), scores.min()), max(labels.max(), scores.max())
    scatter.plot([low, high], [low, high], **_GUIDE)
    scatter.scatter(labels, scores, s=14, alpha=0.45, color=POSITIVE, linewidths=0)
    title = f"MAE {result['MAE']:.3f}, correlation {result['Corr']:.3f}"
    scatter.set(title=title, xlabel="true", ylabel="predicted", aspect="equal")
    errors.hist(scores - labels, bins=min(30, len(labels)), color=POSITIVE)
    errors.axvline(0, **_GUIDE)
    errors.set(title="errors", xlabel="predicted − true", ylabel="clips")
    _count_along(errors.yaxis)
    return figure


def roc_and_precision_recall(findings: Findings) -> Figure:
    """Positive against the rest, over the clips that the scale's binary accuracy counts."""
    counted = (findings.labels != 0) | (findings.predictor.source.scale == "sims")
    positive, scores = findings.labels[counted] > 0, findings.scores[counted]
    if len(np.unique(positive)) < 2:
        raise InputError("the curves need both positive and negative clips")
    figure, ((roc, recall_axes),) = _panels(1, 2, 4.6, 4)
    roc.plot(*metrics.roc_curve(positive, scores)[:2], color=POSITIVE)
    roc.plot([0, 1], [0, 1], label="chance", **_GUIDE)
    area = metrics.roc_auc_score(positive, scores)
    roc.set(title=f"ROC, area {area:.3f}", xlabel="false positive rate")
    roc.set(ylabel="true positive rate", aspect="equal")
    roc.legend(loc="lower right")
    precision, recall, _ = metrics.precision_recall_curve(positive, scores)
    recall_axes.plot(recall, precision, color=POSITIVE, drawstyle="steps-post")
    recall_axes.axhline(positive.mean(), **_GUIDE)
    average = metrics.average_precision_score(positive, scores)
    recall_axes.set(title=f"average precision {average:.3f}", xlabel="recall", ylabel="precision")
    recall_axes.set(ylim=(-0.05, 1.05), aspect="equal")
    return figure


def representations(findings: Findings) -> Figure:
    """t-SNE of each representation, for a fixed sample of at most `TSNE_CLIPS` clips."""
    if (count := len(findings.labels)) < 4:
        raise InputError("t-SNE needs at least 4 clips")
    rows = np.random.default_rng(0).permutation(count)[:TSNE_CLIPS]
    found = findings.traced("representation")
    order: list[str] = ["text", "audio", "vision", "hyper", "fused"]
    names = [name for name in order if name in found]
    figure, grid = _panels(1, len(names), 2.7, 2.7)
    reach = float(np.abs(findings.labels).max()) or 1.0
    colours = {"c": findings.labels[rows], "cmap": "RdBu", "vmin": -reach, "vmax": reach}
    for axes, name in zip(grid.flat, names, strict=True):
        vectors = found[name][rows]
        if np.ptp(vectors, axis=0).max() > 1e-5:
            points = TSNE(perplexity=min(30, len(rows) / 4), random_state=0).fit_transform(vectors)
        else:  # t-SNE would blow rounding errors up into clusters
            points, name = np.zeros((len(rows), 2)), f"{name} (constant)"
        dots = axes.scatter(*points.T, s=14, edgecolors="0.5", linewidths=0.2, **colours)
        axes.set(title=name, xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="0.8")
    figure.colorbar(dots, ax=grid, label="true label")
    return figure


def _over_clips(findings: Findings, kind: str, row: int | None) -> dict[str, np.ndarray]:
    if not (found := findings.traced(kind)):
        raise InputError(f"this model has no {kind!r} to draw")
    rows = slice(None) if row is None else [row]
    return {name: values[rows].mean(0) for name, values in found.items()}


def alignment_attention(findings: Findings, row: int | None = None) -> Figure:
    """HTRN's attention, averaged over heads: of the clip in `row`, or the mean of all."""
    found = _over_clips(findings, "attention", row)
    layers = len(next(iter(found.values())))
    figure, grid = _panels(len(found), layers, 3.2, 2.8)
    low, high = np.min(list(found.values())), np.max(list(found.values()))
    for line, (name, weights) in zip(grid, found.items(), strict=True):
        for layer, axes in enumerate(line):
            image = axes.imshow(weights[layer], vmin=low, vmax=high, cmap="viridis")
            axes.set(title=f"{name}, layer {layer + 1}", xlabel=f"{name} token")
            _count_along(axes.xaxis)
            _count_along(axes.yaxis)
        line[0].set(ylabel=f"{findings.predictor.network.lead} token")
    figure.colorbar(image, ax=grid, label="attention weight", aspect=20 * len(found))
    return figure


def _layers_by_tokens(found: dict[str, np.ndarray], label: str, **colours: Any) -> Figure:
    """A panel of shares from 0 to 1 for each (layers, tokens) table."""
    figure, grid = _panels(1, len(found), 4.2, 2.4)
    for axes, (name, values) in zip(grid.flat, found.items(), strict=True):
        image = axes.imshow(values, vmin=0, vmax=1, aspect="auto", **colours)
        if values.shape[1] <= 12:
            for (layer, token), value in np.ndenumerate(values):
                ink = "white" if value > 0.6 else "black"
                axes.text(token, layer, f"{value * 100:.0f}", ha="center", va="center", color=ink)
            axes.set_xticks(range(values.shape[1]))
        axes.set(title=name, xlabel="token")
        axes.set_yticks(range(len(values)), range(1, len(values) + 1))
    grid[0, 0].set(ylabel="layer")
    figure.colorbar(image, ax=grid, label=label, format=PercentFormatter(1))
    return figure


def gates(findings: Findings, row: int | None = None) -> Figure:
    """How far HTRN's gates are open: for the clip in `row`, or the mean of all."""
    return _layers_by_tokens(_over_clips(findings, "gate", row), "gate", cmap="Greens")


def exchanged_tokens(findings: Findings, row: int | None = None) -> Figure:
    """Which of AMTE's tokens were exchanged: in the clip in `row`, or in what share of all."""
    return _layers_by_tokens(_over_clips(findings, "exchanged", row), "of clips", cmap="Blues")


def integrated_gradients(attribution: Attribution) -> Figure:
    """Each frame's share of one clip's score, from `findings.attribute(row)`."""
    figure, grid = _panels(1, len(attribution.frames), 3.3, 2.3, sharey=True)
    for axes, (name, shares) in zip(grid.flat, attribution.frames.items(), strict=True):
        _signed_bars(axes, shares)
        title = f"{name}: {shares.sum():+z.2f}" if len(shares) else f"{name}: empty"
        axes.set(title=title, xlabel="token" if name in attribution.tokens else "frame")
    grid[0, 0].set(ylabel="share of the score")
    return figure


def _signed_bars(axes: Any, shares: np.ndarray) -> None:
    edges = np.arange(len(shares) + 1) - 0.5
    axes.axhline(0, color="0.6", linewidth=0.8)
    if not len(shares):
        axes.set_xticks([])
        return
    axes.stairs(np.maximum(shares, 0), edges, fill=True, color=POSITIVE)
    axes.stairs(np.minimum(shares, 0), edges, fill=True, color=NEGATIVE)
    axes.use_sticky_edges = False
    _count_along(axes.xaxis)
