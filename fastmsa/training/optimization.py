"""Which weights train, how fast, and their running average."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastmsa.errors import InputError
from fastmsa.models.sentiment import SentimentModel
from fastmsa.training.settings import Settings


def encoder_depths(encoder: nn.Module) -> dict[nn.Parameter, int]:
    """0 for embeddings and i + 1 for layer i. Anything else counts with the top layer."""
    layers = {
        parameter: int(match[1]) + 1
        for name, parameter in encoder.named_parameters()
        if (match := re.search(r"\.(\d+)\.", name))
    }
    top = max(layers.values(), default=0)
    return {
        parameter: layers.get(parameter, 0 if "embed" in name else top)
        for name, parameter in encoder.named_parameters()
    }


def freeze(encoder: nn.Module, settings: Settings) -> None:
    depths = encoder_depths(encoder)
    if settings.freeze_layers > (layers := max(depths.values())):
        raise InputError(f"freeze_layers is {settings.freeze_layers}; the encoder has {layers}")
    from_below = settings.freeze_embeddings or settings.freeze_layers
    for parameter, depth in depths.items():
        if settings.freeze_encoder or (from_below and depth <= settings.freeze_layers):
            parameter.requires_grad_(False)


def parameter_groups(model: SentimentModel, settings: Settings) -> list[dict[str, Any]]:
    """One group per peak learning rate and weight decay, since each group is a launch."""
    depths = encoder_depths(model.encoder) if model.encoder else {}
    top = max(depths.values(), default=0)
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.trainable().items():
        rate = settings.fusion_lr
        if parameter in depths:
            rate = settings.encoder_lr * settings.layer_decay ** (top - depths[parameter])
        # Layers that run together stack their biases and norms, so rank alone does not tell.
        is_matrix = parameter.ndim > 1 and not name.endswith(("bias", "norm.weight"))
        decay = settings.weight_decay if is_matrix else 0.0
        groups.setdefault((rate, decay), []).append(parameter)
    return [
        {"params": parameters, "lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]


def schedule(step: int, total_steps: int, warmup: float) -> float:
    """The share of the peak learning rate at `step` (from 0): a linear rise, then a cosine."""
    rising = round(total_steps * warmup)
    if step < rising:
        return (step + 1) / rising
    progress = (step - rising) / max(total_steps - rising, 1)
    return 0.5 * (1 + math.cos(math.pi * min(progress, 1.0)))


class WeightAverage:
    """An exponential moving average of `parameters`; with decay 0 it is the weights themselves."""

    def __init__(self, parameters: dict[str, nn.Parameter], decay: float) -> None:
        self.decay = decay
        self.parameters = parameters if decay else {}
        self.values = {name: value.detach().clone() for name, value in self.parameters.items()}

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        if self.values:
            # Normalised over the steps so far, so that the random start has no share in it.
            share = (1 - self.decay) / (1 - self.decay**steps_done)
            current: list[Tensor] = list(self.parameters.values())
            torch._foreach_lerp_(list(self.values.values()), current, share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a while."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        # In place, because a captured step holds the weights' addresses.
        for name, parameter in self.parameters.items():
            raw = parameter.clone()
            parameter.copy_(self.values[name])
            self.values[name].copy_(raw)
