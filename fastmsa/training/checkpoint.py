"""A model with all that it needs to score a clip: built for training, saved, and loaded."""

import inspect
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

import fastmsa
from fastmsa.data import Clips
from fastmsa.errors import InputError
from fastmsa.models.sentiment import SentimentModel
from fastmsa.training import files
from fastmsa.training.defaults import MODEL_DEFAULTS
from fastmsa.training.examples import Examples, build_examples
from fastmsa.training.hardware import Hardware
from fastmsa.training.settings import NO_ENCODER, Settings, check_kind, check_names
from fastmsa.training.sources import Source

FOLDER = "checkpoint"
DESCRIPTION = "model.json"
WEIGHTS = "model.safetensors"
ENCODER = "encoder"


def network_class(name: str) -> Any:
    check_names("model", [name], MODEL_DEFAULTS)
    return getattr(fastmsa, name.upper())


def complete_network_settings(name: str, settings: Settings) -> Settings:
    """Check the network's keywords, and spell out the others: a later default must not alter it."""
    defaults = {
        keyword: parameter.default
        for keyword, parameter in inspect.signature(network_class(name)).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
        and keyword not in ("backend", "device", "dtype")
    }
    check_names(f"{name} keyword", settings.network, defaults)
    for keyword, value in settings.network.items():
        if defaults[keyword] is not None:
            check_kind(keyword, value, type(defaults[keyword]))
    complete = {
        keyword: list(value) if isinstance(value, tuple) else value
        for keyword, value in (defaults | settings.network).items()
    }
    return replace(settings, network=complete)


@dataclass
class Checkpoint:
    """`name` is "amte" or "htrn"; `sources` has one entry per data set trained on."""

    name: str
    settings: Settings
    sources: list[Source]
    model: SentimentModel

    @classmethod
    def build(
        cls, name: str, settings: Settings, sources: list[Source], saved_encoder: Path | None = None
    ) -> "Checkpoint":
        """A new network, behind the pretrained encoder or an empty one like `saved_encoder`."""
        encoder = None
        if settings.text_encoder != NO_ENCODER:
            # transformers takes seconds to import, and stored text features do without it.
            from fastmsa.models.text_encoder import TextEncoder

            origin = str(saved_encoder or settings.text_encoder)
            encoder = TextEncoder(origin, backend=settings.backend, pretrained=not saved_encoder)
        # Data with no text at all get an empty text of width 1.
        absent = {"text": encoder.hidden_size if encoder else 1, "audio": None, "vision": None}
        widths = []
        for modality, fallback in absent.items():
            found = [source.statistics.get(modality) for source in sources]
            each = [columns.width if columns else fallback for columns in found]
            widths.append(each if len(each) > 1 and any(each) else each[0])
        try:
            network = network_class(name)(*widths, **settings.network, backend=settings.backend)
        except ValueError as error:
            raise InputError(str(error)) from None
        model = SentimentModel(network, encoder, context_gradients=settings.context_gradients)
        return cls(name, settings, sources, model)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], backend: str = "auto") -> "Checkpoint":
        """From a run's folder or its checkpoint folder, on the CPU, with no network access."""
        root = Path(folder)
        root = root / FOLDER if (root / FOLDER).is_dir() else root
        if not (root / DESCRIPTION).is_file():
            inner = next(root.glob(f"*/{FOLDER}/{DESCRIPTION}"), None)
            hint = f"; name one run, such as {inner.parents[1]}" if inner else ""
            raise InputError(f"{folder} holds no checkpoint{hint}")
        stored = files.read_versioned(root / DESCRIPTION)
        weights, _ = files.read_tensors(root / WEIGHTS)
        try:
            settings = Settings(**stored["settings"])
            sources = [Source.from_json(source) for source in stored["sources"]]
            name = stored["model"]
        except (KeyError, TypeError) as error:
            raise InputError(f"{root / DESCRIPTION} is damaged: {error!r}") from None
        checkpoint = cls.build(name, replace(settings, backend=backend), sources, root / ENCODER)
        try:
            checkpoint.model.load_state_dict(weights)
        except RuntimeError:
            raise InputError(f"the weights in {root} do not fit its {DESCRIPTION}") from None
        checkpoint.model.eval()
        return checkpoint

    def save(self, folder: Path, trained: dict[str, Tensor] | None = None) -> None:
        """Write the model, with `trained` in place of the weights of the same names."""
        folder.mkdir(parents=True, exist_ok=True)
        files.write_tensors(folder / WEIGHTS, self.model.state_dict() | (trained or {}))
        # Only the weights change in a run. The description comes last, and vouches for the rest.
        if not (folder / DESCRIPTION).exists():
            if self.model.encoder is not None:
                self.model.encoder.save(folder / ENCODER)
            description = {
                "format_version": files.FORMAT_VERSION,
                "model": self.name,
                "settings": asdict(self.settings),
                "sources": [source.to_json() for source in self.sources],
            }
            files.write_json(folder / DESCRIPTION, description)

    def examples(self, clips: Clips, hardware: Hardware, source: int = 0, **more: Any) -> Examples:
        limit = self.settings.max_text_tokens
        return build_examples(
            clips,
            self.model,
            self.sources[source],
            hardware,
            max_text_tokens=limit,
            source_index=source,
            **more,
        )
