"""A trained model, ready to score new clips."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastmsa import data as datasets
from fastmsa.data import Clips, Dataset, Frames
from fastmsa.data.columns import located
from fastmsa.data.dataset import check_lengths
from fastmsa.errors import InputError
from fastmsa.training.checkpoint import Checkpoint
from fastmsa.training.evaluation import predict_examples
from fastmsa.training.examples import Examples
from fastmsa.training.hardware import Hardware
from fastmsa.training.settings import check_names
from fastmsa.training.sources import Data

logger = logging.getLogger("fastmsa")

type Path = str | os.PathLike[str]


def load(
    folder: Path,
    *,
    source: str | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    backend: str = "auto",
    batch_size: int = 64,
) -> "Predictor":
    """Open the checkpoint of the run in `folder`. No network is used and no stored code runs.

    After joint training, `source` names the data set whose projections and statistics to use.
    """
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}")
    hardware = Hardware.choose(device, precision)
    checkpoint = Checkpoint.load(folder, backend)
    hardware.backend(backend)
    names = [each.name for each in checkpoint.sources]
    if source is None and len(names) > 1:
        raise InputError(f"{folder} was trained jointly; choose a source: {', '.join(names)}")
    check_names("source", [source or names[0]], names)
    return Predictor(checkpoint, hardware, names.index(source or names[0]), batch_size)


class Predictor:
    """Made by `fastmsa.load`.

    Attributes:
        model: The `SentimentModel`, in evaluation mode; `network` is its AMTE or HTRN. Its
            encoder's linear maps are held at the precision that it was loaded with.
        settings: The `Settings` it was trained with.
        source: Its data set's `name`, metric `scale`, `features` recipe and `statistics`.
    """

    def __init__(
        self, checkpoint: Checkpoint, hardware: Hardware, source_index: int, batch_size: int
    ) -> None:
        self.checkpoint, self.hardware, self.batch_size = checkpoint, hardware, batch_size
        self.name, self.settings = checkpoint.name, checkpoint.settings
        self.source_index, self.source = source_index, checkpoint.sources[source_index]
        self.model = checkpoint.model.to(hardware.device)
        self.network = self.model.network
        # Autocast would convert these in every call, which takes longer than one clip's products.
        for module in self.model.encoder.modules() if self.model.encoder else ():
            if isinstance(module, torch.nn.Linear):
                module.to(hardware.dtype)

    def __repr__(self) -> str:
        return f"Predictor({self.name}, trained on {self.source.name}, on {self.hardware.device})"

    def predict(
        self, text: Any = None, audio: Any = None, vision: Any = None, context: Any = None
    ) -> Any:
        """One clip's score as a float, or a batch's as an (n,) array.

        `text` is a string, or (T, width) features for a model trained on those. `audio` and
        `vision` are raw (T, width) arrays of any length; `[]` is a clip with no frames. `context`
        is the previous clip's text, or None. For a batch, give a list of each.
        """
        given = {"text": text, "audio": audio, "vision": vision, "context": context}
        given = {name: value for name, value in given.items() if value is not None}
        if not given:
            raise InputError("there is nothing to score: give text, audio or vision")
        single = _is_one_clip(given)
        if not single and any(isinstance(value, str) for value in given.values()):
            raise InputError("a batch takes a list for each input, with an entry per clip")
        columns = {name: [value] if single else list(value) for name, value in given.items()}
        count = check_lengths(columns)
        if not count:
            return np.zeros(0, dtype=np.float32)
        reads = {"text", *self.source.statistics, *["context"] * self.network.uses_context}
        for name in sorted(columns.keys() - reads):
            logger.warning("This model does not read %s", name)
            del columns[name]
        scores = predict_examples(self._with_contexts(columns, count), self.batch_size)
        return float(scores[0]) if single else scores

    def _with_contexts(self, columns: dict[str, list[Any]], count: int) -> Examples:
        """Contexts become further clips that hold only text, and are not themselves scored."""
        contexts = columns.pop("context", [None] * count)
        rows = [row for row, text in enumerate(contexts) if text is not None and len(text)]
        earlier = np.full(count + len(rows), -1)
        earlier[rows] = np.arange(count, len(earlier))
        fields: dict[str, Any] = {}
        for name, column in columns.items():
            column = column + [contexts[row] if name == "text" else None for row in rows]
            if name == "text" and self.model.encoder is not None:
                if not all(isinstance(text, str) for text in column):
                    raise InputError("this model reads text and context as strings")
                fields["texts"] = column
            elif any(isinstance(value, str) for value in column):
                raise InputError(f"this model reads {name} as arrays of features, not strings")
            else:
                with located(name):
                    fields[name] = frames = Frames.from_arrays(column)
                if frames.non_finite:
                    logger.warning("%d non-finite %s values are now 0", frames.non_finite, name)
        clips = Clips([f"clip {row}" for row in range(len(earlier))], **fields)
        return self.examples(clips, context_rows=earlier).subset(np.arange(count))

    def predict_media(
        self,
        text: str | None,
        audio: Path | None = None,
        vision: Path | None = None,
        context: str | None = None,
    ) -> float:
        """Score one clip from its transcript, its sound or video file and its OpenFace CSV.

        Features are made as the training data's were. Either file may be a `.npy` of features.
        """
        if audio is not None and "audio" not in self.source.statistics:
            logger.warning("This model does not read audio")
            audio = None
        features = datasets.extract_clip(self._recipe(), audio, vision)
        return self.predict(text, context=context, **features)

    def predict_clips(self, clips: Clips) -> np.ndarray:
        """Scores (n,) of one split; contexts come from its ids."""
        return predict_examples(self.examples(clips), self.batch_size)

    def open(self, data: Data) -> Dataset:
        """Load `data`. Media beside a `label.csv` get the features that the model knows."""
        recipe = self._recipe()
        dataset = data if isinstance(data, Dataset) else datasets.load(data, features=recipe)
        for modality, trained in recipe.items():
            made = dataset.features.get(modality, trained)
            if made != trained and "npy" not in (made.get("tool"), trained.get("tool")):
                raise InputError(
                    f"the {modality} features were made by {made}, but the model's by {trained}"
                )
        return dataset

    def _recipe(self) -> dict[str, Any]:
        recipes = self.source.features.items()
        return {name: recipe for name, recipe in recipes if name in self.source.statistics}

    def examples(self, clips: Clips, **more: Any) -> Examples:
        return self.checkpoint.examples(clips, self.hardware, self.source_index, **more)

    def network_inputs(
        self, clips: Clips, rows: Sequence[int] | np.ndarray | None = None
    ) -> dict[str, Any]:
        """Keywords for `network(...)` or `network.explain(...)`: `rows` of `clips`, or all.

        Text and context are encoded, audio and vision standardised, and all are float32, padded
        at the end and masked.
        """
        examples = self.examples(clips)
        if rows is not None:
            examples = examples.subset(np.asarray(rows))
        batch = examples.encoded(self.batch_size).batch(np.arange(len(examples)))
        return {**batch.inputs, "source": batch.source}


def _is_one_clip(given: dict[str, Any]) -> bool:
    """A string or a table of numbers is one clip; a sequence of those is a batch."""
    first = next(iter(given.values()))
    if isinstance(first, str):
        return True
    if not hasattr(first, "__len__"):
        raise InputError(f"expected text or arrays, not {type(first).__name__}")
    if not len(first):
        return getattr(first, "ndim", 0) == 2
    item = next(iter(first))
    if item is None or isinstance(item, str):
        return False
    return np.ndim(item) == 0 or (np.ndim(item) == 1 and len(item) > 0)
