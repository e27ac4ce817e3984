"""What a trained model does on one split: the numbers behind the report's figures."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fastmsa.data import Clips, Dataset
from fastmsa.errors import InputError
from fastmsa.training.examples import Examples, in_batches
from fastmsa.training.predictor import Predictor, load
from fastmsa.training.run_folder import RunFolder
from fastmsa.training.settings import check_names
from fastmsa.training.sources import Data

INTEGRATION_STEPS = 128
_COSTED_CLIPS = 16


class Attribution(NamedTuple):
    """Per input, each real frame's share of `score - baseline`, and the tokens of texts."""

    frames: dict[str, np.ndarray]
    tokens: dict[str, list[str]]
    score: float
    baseline: float

    @property
    def unexplained(self) -> float:
        """Exchanges are jumps, which no gradient sees, and the integral is a finite sum."""
        return self.score - self.baseline - sum(float(part.sum()) for part in self.frames.values())


@dataclass(frozen=True, repr=False)
class Findings:
    """Made by `examine`. `trace` holds `network.explain`'s entries for every clip of the split."""

    folder: RunFolder
    predictor: Predictor
    split: str
    fingerprint: str
    clips: Clips
    labels: np.ndarray
    trace: dict[str, np.ndarray]
    examples: Examples
    encoded: Examples

    @property
    def scores(self) -> np.ndarray:
        return self.trace["score"]

    def traced(self, kind: str) -> dict[str, np.ndarray]:
        """The entries `kind/name`, by name."""
        parts = {tuple(key.split("/")): value for key, value in self.trace.items()}
        return {key[1]: value for key, value in parts.items() if key[0] == kind}

    def worst(self, count: int) -> np.ndarray:
        """The rows with the largest errors, largest first. The sims scale clips to ±1."""
        scores = self.scores.clip(-1, 1) if self.predictor.source.scale == "sims" else self.scores
        return np.argsort(-np.abs(scores - self.labels), kind="stable")[:count]

    def attribute(self, row: int) -> Attribution:
        """Integrated gradients of one clip's score, over the fusion network's inputs.

        The baseline has the same lengths and zero features, which for standardised ones is the
        training mean.
        """
        batch = self.encoded.batch(np.array([row]))
        names = list(self.encoded.streams)
        features = tuple(batch.inputs[name] for name in names)
        masks = tuple(batch.inputs[f"{name}_mask"] for name in names)

        def score(*tensors: Tensor) -> Tensor:
            keywords = [*names, *(f"{name}_mask" for name in names)]
            inputs = dict(zip(keywords, tensors, strict=True))
            return self.predictor.network(**inputs, source=batch.source)

        shares = IntegratedGradients(score).attribute(
            features,
            additional_forward_args=masks,
            n_steps=INTEGRATION_STEPS,
            internal_batch_size=32,
        )
        with torch.no_grad():
            baseline = float(score(*map(torch.zeros_like, features), *masks))
        frames = {
            name: share.sum(-1)[mask].detach().cpu().numpy()
            for name, share, mask in zip(names, shares, masks, strict=True)
        }
        order = [name for name in ("text", "context", "audio", "vision") if name in frames]
        frames = {name: frames[name] for name in order}
        return Attribution(frames, self._tokens(row), float(self.scores[row]), baseline)

    def _tokens(self, row: int) -> dict[str, list[str]]:
        if (encoder := self.predictor.model.encoder) is None:
            return {}
        inputs = self.examples.batch(np.array([row])).inputs
        return {
            name: _spell(encoder.tokenizer, inputs[name][inputs[f"{name}_mask"]].tolist())
            for name in ("text", "context")
            if name in inputs
        }

    def parameter_counts(self) -> dict[str, int]:
        """By part of the fusion network, and the text encoder's."""
        model = self.predictor.model
        parts = dict(model.network.named_children())
        if model.encoder is not None:
            parts["text encoder"] = model.encoder
        return {name: sum(map(torch.numel, part.parameters())) for name, part in parts.items()}

    def flops(self) -> dict[str, float]:
        """The matrix products of one clip's forward pass; a multiply-add counts as two.

        The mean over clips taken at even steps from the shortest to the longest.
        """
        lengths = sum(pool.lengths_of(table) for pool, table in self.examples.streams.values())
        order = np.argsort(lengths, kind="stable")
        parts = np.array_split(order, min(_COSTED_CLIPS, len(order)))
        rows = [part[len(part) // 2] for part in parts]
        result = {"fusion network": self._mean_flops(self.encoded, rows)}
        if self.predictor.model.encoder is not None:
            whole = self._mean_flops(self.examples, rows)
            result["text encoder"] = whole - result["fusion network"]
        return result

    def _mean_flops(self, examples: Examples, rows: list[int]) -> float:
        # The counter does not know the CPU's fused attention.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as count:
            for row in rows:
                batch = examples.batch(np.array([row]))
                self.predictor.model(**batch.inputs, source=batch.source)
        return count.get_total_flops() / len(rows)


def _spell(tokenizer: Any, ids: list[int]) -> list[str]:
    return [tokenizer.decode([token]).strip() for token in ids]


def finished_run(run: str | os.PathLike[str]) -> RunFolder:
    folder = RunFolder(Path(run))
    if not folder.record_file.exists():
        inner = min(folder.path.glob(f"*/{folder.record_file.name}"), default=None)
        hint = f"; name one run, such as {inner.parent}" if inner else ""
        raise InputError(f"{run} holds no run{hint}")
    if folder.metrics() is None:
        raise InputError(f"the run in {run} has not finished; end it with `train --resume`")
    return folder


def examine(
    run: str | os.PathLike[str],
    data: Data | None = None,
    *,
    split: str | None = None,
    source: str | None = None,
    device: str = "auto",
) -> Findings:
    """Pass a labelled split through a finished run's model, encoding each text once.

    `data` is by default the file that it was trained on, and `split` "test" if the run scored
    that, or else "valid". After joint training, `source` names the data set.
    """
    folder = finished_run(run)
    # The FLOP counter cannot see into a Triton kernel, and an integral needs full precision.
    predictor = load(run, source=source, device=device, precision="fp32", backend="reference")
    predictor.model.requires_grad_(False)
    dataset = _training_data(folder, predictor) if data is None else predictor.open(data)
    if split is None:
        tested = predictor.settings.score_test and "test" in dataset.splits
        split = "test" if tested and dataset.splits["test"].labels is not None else "valid"
        split = split if split in dataset.splits else next(iter(dataset.splits))
    check_names("split", [split], dataset.splits)
    clips = dataset.splits[split]
    if clips.labels is None:
        raise InputError(f"split {split!r} has no labels")

    examples = predictor.examples(clips)
    encoded = examples.encoded(predictor.batch_size)
    traces = []
    for rows in in_batches(np.arange(len(clips)), predictor.batch_size):
        batch = encoded.batch(rows)
        traces.append(predictor.network.explain(**batch.inputs, source=batch.source))
    trace = {key: torch.cat([part[key] for part in traces]).cpu().numpy() for key in traces[0]}
    return Findings(
        folder, predictor, split, dataset.fingerprint, clips, clips.labels, trace, examples, encoded
    )


def _training_data(folder: RunFolder, predictor: Predictor) -> Dataset:
    entry = folder.record()["data"][predictor.source_index]
    if entry["path"] is None or not Path(entry["path"]).exists():
        where = f"are no longer at {entry['path']}" if entry["path"] else "came from no file"
        raise InputError(f"the run's data {where}; name them with --data")
    dataset = predictor.open(entry["path"])
    if dataset.fingerprint != entry["hash"]:
        raise InputError(
            f"{entry['path']} has changed since training; to use it anyway, name it with --data"
        )
    return dataset
