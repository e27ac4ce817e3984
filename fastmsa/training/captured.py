"""A whole training step, optimizer included, replayed as CUDA graphs.

A step is hundreds of small launches, and a GPU finishes each sooner than Python can issue the
next. A CUDA graph records them once and replays them with one call. It records addresses and
shapes too, so inputs are copied into static buffers and sizes are rounded up to a few buckets::

    def train_step(input_ids, attention_mask, label, capacity):
        with torch.autocast("cuda", torch.bfloat16):
            score = model(input_ids, attention_mask, capacity=capacity)
        loss = torch.nn.functional.mse_loss(score.float(), label)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    step = CapturedStep(train_step, optimizer, padded=("input_ids", "attention_mask"))
    for batch in loader:  # a dict of tensors, on the host
        loss = step(**batch, capacity=bucket(int(batch["attention_mask"].sum())))
        scheduler.step()

Each call applies the function exactly once. The first call in a bucket runs eagerly, as a real
step that also compiles kernels and creates the optimizer's state. The second records the graph,
which runs nothing, and replays it. Later calls only replay. On a CPU every call runs eagerly,
through the same buckets and buffers.

Python inside the function does not run on replay, so:

- It must not read a tensor on the host (`.item()`, `if tensor:`, boolean indexing). Return the
  tensor, or add it in place to one made beforehand.
- Whatever changes from step to step is an argument. Tensors are copied. Any other argument is a
  number, string, None or tuple of those, and each value gets a graph of its own.
- Step the scheduler outside. Learning rates stay ordinary numbers in `param_groups`, and reach
  the graph before every replay. Dropout draws new numbers on every replay.
- To accumulate gradients, pass a flag such as `update=True`, give every parameter a zero `.grad`
  beforehand, and clear with `zero_grad(set_to_none=False)`.
- Call `reset()` after freezing, moving or replacing parameters, or to train in another mode.
  Evaluating between steps, and `load_state_dict` on the model or the optimizer, need nothing.
- Pass `enabled=False` under DistributedDataParallel, whose reducer keeps state in Python.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastmsa.errors import InputError

_SMALLEST_STEP = 16  # a tensor core's tile


def bucket(count: int, steps: int = 4) -> int:
    """Rounds `count` up to one of `steps` sizes per doubling, and to a multiple of 16.

    The default gives 896, 1024, 1280, 1536 and so on: at most a quarter is added to a count of
    64 or more, and random batches of one data set fall into three or four buckets.
    """
    below = 1 << max((count - 1).bit_length() - 1, 0)
    step = max(below // steps // _SMALLEST_STEP, 1) * _SMALLEST_STEP
    return max(-(-count // step), 1) * step


class _Graphs:
    """All use of CUDA: one side stream and one memory pool, shared by every bucket.

    Graphs that share a pool overwrite each other's intermediate results. They can still replay
    in any order, since inputs, parameters and optimizer state are allocated outside the pool and
    outputs are copied out at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], Any]) -> Any:
        """Runs eagerly on the stream that captures, for which cuBLAS keeps its own workspace."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                return function()
        finally:
            current.wait_stream(self.stream)

    def capture(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Records without running. Returns the replay and the outputs that it fills."""
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets a data loader's thread go on pinning memory meanwhile.
        with (
            torch.cuda.device(self.device),
            torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
        ):
            outputs = function()
        return graph.replay, outputs


def _graphs_for(device: torch.device) -> _Graphs | None:
    return _Graphs(device) if device.type == "cuda" else None


@dataclasses.dataclass
class _Bucket:
    inputs: dict[str, Any]
    warm: bool = False
    replay: Callable[[], None] | None = None
    outputs: Any = None


class CapturedStep:
    """Calls `step_function(**inputs)`, as a CUDA graph where it can. See the module's rules.

    Args:
        step_function: Takes keyword arguments. Returns None, a tensor, or a tuple, list or dict
            of tensors.
        optimizer: The optimizer that the function steps, if any. On a GPU it needs `fused=True`
            or `capturable=True`.
        padded: Names of tensor arguments whose axis 1 varies. It is filled with zeros up to a
            power of two, so name each sequence together with its mask.
        device: Where the function runs, and where tensor arguments are copied to. By default the
            optimizer's device, or else that of the first call's first tensor.
        max_buckets: Further buckets run eagerly, which bounds the memory held by buffers.
        enabled: If false, no graph is recorded, as on a CPU.
    """

    def __init__(
        self,
        step_function: Callable[..., Any],
        optimizer: torch.optim.Optimizer | None = None,
        *,
        padded: Collection[str] = (),
        device: torch.device | str | None = None,
        max_buckets: int = 64,
        enabled: bool = True,
    ) -> None:
        self.step_function = step_function
        self.optimizer = optimizer
        self.padded = frozenset(padded)
        if device is None and optimizer is not None:
            device = optimizer.param_groups[0]["params"][0].device
        self.device = None if device is None else torch.device(device)
        self.max_buckets = max_buckets
        self.enabled = enabled
        self.reset()

    def reset(self) -> None:
        """Frees every graph and buffer. The next calls warm up and record again."""
        self._buckets: dict[Hashable, _Bucket] = {}
        self._graphs: _Graphs | None = None
        self._rates: list[Tensor] = []
        self._settings: Any = None
        self._accumulates = False

    @property
    def buckets(self) -> int:
        """How many buckets hold static buffers."""
        return len(self._buckets)

    @property
    def graphs(self) -> int:
        """How many buckets are replayed as graphs."""
        return sum(entry.replay is not None for entry in self._buckets.values())

    def __call__(self, **inputs: Any) -> Any:
        """Runs one step. The outputs are detached copies, which later steps leave alone."""
        if self.device is None:
            tensors = (value for value in inputs.values() if isinstance(value, Tensor))
            self.device = next(tensors, torch.empty(0)).device
        if (settings := self._frozen_settings()) != self._settings:
            self._start(self.device, settings)
        entry = self._fill(inputs)
        if self._graphs is None:
            outputs = self.step_function(**entry.inputs)
        else:
            for rate, group in zip(self._rates, self._groups, strict=True):
                rate.fill_(group["lr"])
            if not entry.warm:
                outputs = self._graphs.warm_up(lambda: self._run(entry, capturing=False))
                entry.warm = True
            else:
                if entry.replay is None:
                    captured = self._graphs.capture(lambda: self._run(entry, capturing=True))
                    entry.replay, entry.outputs = captured
                entry.replay()
                outputs = entry.outputs
        return tree_map_only(Tensor, lambda output: output.detach().clone(), outputs)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def _frozen_settings(self) -> Any:
        """What a graph bakes in of the optimizer. `load_state_dict` replaces its state."""
        groups = [
            {
                name: id(value) if isinstance(value, Tensor) else value
                for name, value in group.items()
                if name not in ("params", "lr", "initial_lr")
            }
            for group in self._groups
        ]
        return id(self.optimizer and self.optimizer.state), groups

    def _start(self, device: torch.device, settings: Any) -> None:
        self.reset()
        self._graphs = _graphs_for(device) if self.enabled else None
        if self._graphs is not None:
            if not all(group.get("fused") or group.get("capturable") for group in self._groups):
                raise InputError(
                    "a CUDA graph needs an optimizer with fused=True or capturable=True"
                )
            self._rates = [
                torch.zeros((), dtype=torch.float32, device=device) for _ in self._groups
            ]
        # Held so that no later state can be given this one's id.
        self._state = self.optimizer and self.optimizer.state
        self._settings = settings

    def _shape(self, name: str, tensor: Tensor) -> tuple[int, ...]:
        if name not in self.padded:
            return tuple(tensor.shape)
        if tensor.ndim < 2:
            raise InputError(
                f"{name} cannot be padded on axis 1: its shape is {tuple(tensor.shape)}"
            )
        return (len(tensor), bucket(tensor.shape[1], steps=1), *tensor.shape[2:])

    def _fill(self, inputs: dict[str, Any]) -> _Bucket:
        """Copies the tensors into their bucket's static buffers."""
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        constants = {name: value for name, value in inputs.items() if name not in tensors}
        for name, value in constants.items():
            if not _is_constant(value):
                raise InputError(
                    f"{name} must be a tensor, or a number, string, None or tuple of those, "
                    f"got {type(value).__name__}"
                )
        layout = {name: (self._shape(name, value), value.dtype) for name, value in tensors.items()}
        key = frozenset(layout.items()), frozenset(constants.items())
        if (entry := self._buckets.get(key)) is None:
            buffers = {
                name: torch.empty(shape, dtype=dtype, device=self.device)
                for name, (shape, dtype) in layout.items()
            }
            entry = _Bucket(buffers | constants)
            if len(self._buckets) < self.max_buckets:
                self._buckets[key] = entry
        for name, tensor in tensors.items():
            buffer = entry.inputs[name]
            if buffer.shape != tensor.shape:
                buffer[:, tensor.shape[1] :].zero_()
                buffer = buffer[:, : tensor.shape[1]]
            buffer.copy_(tensor.detach(), non_blocking=not buffer.is_cpu)
        return entry

    def _run(self, entry: _Bucket, capturing: bool) -> Any:
        # Weights that an enclosing autocast has cached would be stale on replay.
        torch.clear_autocast_cache()
        with self._rates_on_device(capturing), self._static_gradients():
            outputs = self.step_function(**entry.inputs)
        torch.clear_autocast_cache()
        return tree_map_only(Tensor, Tensor.detach, outputs)

    @contextlib.contextmanager
    def _rates_on_device(self, capturing: bool) -> Iterator[None]:
        """Lends the optimizer learning rates that a graph reads from memory on each replay."""
        lent = []
        for rate, group in zip(self._rates, self._groups, strict=True):
            # A fused optimizer is safe to capture, but asks for the flag and warns of it elsewhere.
            loan = {"lr": rate} | ({"capturable": True} if capturing else {})
            lent.append((group, {name: group[name] for name in loan if name in group}))
            group.update({name: value for name, value in loan.items() if name in group})
        versions = [rate._version for rate in self._rates]
        try:
            yield
            for rate, version, group in zip(self._rates, versions, self._groups, strict=True):
                if group["lr"] is not rate or rate._version != version:
                    raise InputError(
                        "the step function changed a learning rate, which a CUDA graph would "
                        "freeze; step the scheduler outside it"
                    )
        finally:
            for group, own in lent:
                group.update(own)

    @contextlib.contextmanager
    def _static_gradients(self) -> Iterator[None]:
        """Refuses gradients that move between calls while they carry a sum."""
        if self.optimizer is None:
            yield
            return
        parameters = [parameter for group in self._groups for parameter in group["params"]]
        before = [parameter.grad for parameter in parameters]
        updates: list[None] = []
        with self.optimizer.register_step_post_hook(lambda *_: updates.append(None)):
            yield
        self._accumulates |= not updates
        moved = any(p.grad is not grad for p, grad in zip(parameters, before, strict=True))
        if self._accumulates and moved:
            raise InputError(
                "to accumulate gradients in a CUDA graph, give every parameter a zero .grad "
                "beforehand and clear it with zero_grad(set_to_none=False)"
            )


def _is_constant(value: Any) -> bool:
    """Other objects could change, or hide a tensor, behind a graph's back."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str | torch.dtype)
