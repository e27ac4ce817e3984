"""One optimizer step, exactly as `fastmsa.train` takes it."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastmsa.models.sentiment import SentimentModel
from fastmsa.training.captured import CapturedStep
from fastmsa.training.distributed import World
from fastmsa.training.examples import Batch
from fastmsa.training.hardware import Hardware
from fastmsa.training.optimization import WeightAverage, parameter_groups, schedule
from fastmsa.training.settings import Settings


def can_capture(settings: Settings, hardware: Hardware, world: World, joint: bool) -> bool:
    # Accumulating in a graph needs every gradient to exist, and joint steps leave some out.
    fixed_gradients = settings.accumulation == 1 or not joint
    return hardware.is_gpu and settings.cuda_graphs and world.size == 1 and fixed_gradients


class TrainingStep:
    """Forward, backward, clipping, fused AdamW, the schedule and the weight average.

    `model` is on `hardware`'s device. `joint` says that a batch uses only some of its parameters.
    Nothing in a step makes the host wait for a GPU.
    """

    def __init__(
        self,
        model: SentimentModel,
        settings: Settings,
        hardware: Hardware,
        *,
        total_steps: int,
        world: World | None = None,
        joint: bool = False,
    ) -> None:
        world = world or World()
        self.model, self.settings, self.hardware = model, settings, hardware
        self.total_steps, self.steps_done, self.rate_factor = total_steps, 0, 0.0
        self.parameters = model.trainable()
        self.optimizer = torch.optim.AdamW(parameter_groups(model, settings), fused=True)
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.parallel: DistributedDataParallel | None = None
        if world.size > 1:
            self.parallel = DistributedDataParallel(model, find_unused_parameters=joint)
        self.average = WeightAverage(self.parameters, settings.ema_decay)

        self.is_captured = can_capture(settings, hardware, world, joint)
        self.compute: Any = self._compute
        self.keeps_gradients = self.is_captured and settings.accumulation > 1
        if self.is_captured:
            self.compute = CapturedStep(self._compute, self.optimizer)
        if self.keeps_gradients:
            for parameter in self.parameters.values():
                parameter.grad = torch.zeros_like(parameter)

    def __call__(self, *batches: Batch) -> Tensor:
        """One step on the summed gradients of `batches`. Returns (2,): loss and gradient norm."""
        if not self.model.training:
            self.model.train()
        self.rate_factor = schedule(self.steps_done, self.total_steps, self.settings.warmup)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * self.rate_factor
        results = []
        for number, batch in enumerate(batches, 1):
            update = number == len(batches)
            with nullcontext() if update or self.parallel is None else self.parallel.no_sync():
                results.append(
                    self.compute(
                        **batch.inputs,
                        labels=batch.labels,
                        weights=batch.weights,
                        source=batch.source,
                        capacity=batch.capacity,
                        update=update,
                    )
                )
        self.steps_done += 1
        self.average.update(self.steps_done)
        return sum(results[1:], results[0])

    def _compute(self, labels: Tensor, weights: Tensor, update: bool, **inputs: Any) -> Tensor:
        with self.hardware.autocast():
            scores = (self.parallel or self.model)(**inputs)
        loss = (scores.float() - labels).square().dot(weights)
        self.scaler.scale(loss).backward()
        return torch.stack([loss.detach(), self._update() if update else torch.zeros_like(loss)])

    def _update(self) -> Tensor:
        self.scaler.unscale_(self.optimizer)
        grads = [value.grad for value in self.parameters.values() if value.grad is not None]
        norm = nn.utils.get_total_norm(grads)
        if self.settings.clip_norm:  # fused AdamW divides by this, which saves a pass
            excess = ((norm + 1e-6) / self.settings.clip_norm).clamp(min=1).float()
            self.optimizer.grad_scale = excess  # type: ignore[attr-defined]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        return norm

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that later steps depend on: tensors, and JSON-able notes."""
        tensors = {f"average/{name}": value for name, value in self.average.values.items()}
        for name, parameter in self.parameters.items():
            tensors[f"weights/{name}"] = parameter
            moments = self.optimizer.state.get(parameter, {})
            tensors |= {f"{kind}/{name}": value for kind, value in moments.items()}
        return tensors, {"steps_done": self.steps_done, "scaler": self.scaler.state_dict()}

    @torch.no_grad()
    def load_state(self, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Take up what `state` gave, before the first step."""
        self.steps_done = notes["steps_done"]
        if notes["scaler"]:
            self.scaler.load_state_dict(notes["scaler"])
        for name, value in self.average.values.items():
            value.copy_(tensors[f"average/{name}"])
        for name, parameter in self.parameters.items():
            parameter.copy_(tensors[f"weights/{name}"])
            if f"step/{name}" in tensors:
                self.optimizer.state[parameter] = {
                    kind: tensors[f"{kind}/{name}"].to(parameter.device, copy=True)
                    for kind in ("step", "exp_avg", "exp_avg_sq")
                }
