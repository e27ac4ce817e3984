"""One case's comparison: which implementations run, and what is kept of them.

Contenders' names are built from these words, and the report reads them:

- `plain`: the printed code, eager, in fp32. It is also what the others are checked against.
- `sdpa`, `softmax`: that code at our precision, with either kind of attention.
- `reference`: our own PyTorch backend.
- `fastmsa`: ours as users get it.
- `compiled`, `graph`: under `torch.compile`, and replayed as a CUDA graph.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from benchmarks import measure, results, turns
from benchmarks.measure import Contender
from fastmsa.training.hardware import Hardware

PASSES = ("forward", "backward")  # "backward" includes forward


def cases(*axes: Iterable[Any], cpu: Iterable[tuple] = (), gpu: Iterable[tuple] = ()) -> list[Any]:
    """Parameters for every combination of `axes`. `cpu` and `gpu` list those of `--targets`."""
    chosen = {"cpu": list(cpu), "gpu": list(gpu)}
    every = dict.fromkeys([*chosen["gpu"], *chosen["cpu"], *itertools.product(*axes)])
    return [
        pytest.param(
            *case, marks=[pytest.mark.target(name) for name in chosen if case in chosen[name]]
        )
        for case in every
    ]


@dataclass
class Bench:
    """The settings of a run, and the pytest-benchmark fixture of the current case."""

    benchmark: Any
    hardware: Hardware
    compiler: str | None
    graphs: bool
    tiny: bool
    seconds: float
    rounds: int
    folder: Path | None
    finished: dict[str, dict[str, Any]]

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    def batch(self, size: int) -> int:
        return min(size, 3) if self.tiny else size

    def needs_gpu_memory(self, too_large: bool) -> None:
        if too_large and not self.hardware.is_gpu and not self.tiny:
            pytest.skip("the plain baseline needs tens of gigabytes at this size")

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, backend=self.compiler, dynamic=False)

    def functions(
        self,
        plain: Callable[[bool], Callable[..., Tensor]],
        ours: Callable[[str], Callable[..., Tensor]],
        inputs: dict[str, Tensor],
        passes: str,
        *,
        operation: bool = False,
    ) -> dict[str, Contender]:
        """Contenders from `plain(sdpa)` and `ours(backend)`, which give functions of `inputs`.

        Modules run under autocast. An `operation` gets its inputs in our precision instead.
        """

        def contender(function: Any, precision: str, compiled: bool = False) -> Contender:
            hardware = Hardware(self.device, precision)
            given = {}
            for name, value in inputs.items():
                given[name] = value.detach().to(self.device)
                if value.requires_grad:
                    # Rounded for all alike, so that a near-tie is the same one for all.
                    rounded = given[name].to(self.hardware.dtype)
                    given[name] = rounded.to(hardware.dtype if operation else torch.float32)
                    given[name].requires_grad_()
            parameters = []
            if isinstance(function, nn.Module):
                parameters = list(function.to(self.device).parameters())
            autocast = Hardware(self.device, "fp32") if operation else hardware
            call = self.compile(function) if compiled else function
            return Contender(job(call, given, parameters, passes, autocast), precision)

        precision = self.hardware.precision
        contenders = {
            "plain": contender(plain(False), "fp32"),
            "sdpa": contender(plain(True), precision),
            "fastmsa": contender(ours("auto"), precision),
        }
        if self.compiler:
            contenders["sdpa compiled"] = contender(plain(True), precision, True)
            contenders["reference compiled"] = contender(ours("reference"), precision, True)
            if operation:  # at ten tokens, a compiled softmax can beat SDPA
                contenders["softmax compiled"] = contender(plain(False), precision, True)
        return self.with_graphs(contenders, repeats=10 if operation and not self.tiny else 1)

    def with_graphs(self, contenders: dict[str, Contender], repeats: int) -> dict[str, Contender]:
        return contenders | {
            f"{name} graph": measure.graphed(contender, self.device, repeats)
            for name, contender in contenders.items()
            if self.graphs and name != "plain"
        }

    def compare(
        self, group: str, subject: str, shape: str, batch: int, passes: str, contenders: dict
    ) -> None:
        """Checks, times and saves. A failed contender fails the case, once the rest are saved."""
        failures = dict(self._failures(contenders))
        passed = {name: value for name, value in contenders.items() if name not in failures}
        if self.benchmark.enabled and "fastmsa" in passed:
            name = f"{group}/{subject}/{shape}/{batch}/{passes}/{self.hardware.precision}"
            case = results.provenance() | {"backend": self.hardware.backend("auto")[0]}
            with turns.alone():
                measure.time_interleaved([*passed.values()], self.device, self.seconds, self.rounds)
                case |= {
                    "rounds": len(passed["plain"].samples),
                    "timings": {name: contender.summary() for name, contender in passed.items()},
                    **({"failed": failures} if failures else {}),
                }
                if self.folder:
                    results.save(self.folder, self._machine(), self.device.type, name, case)
            self.finished[name] = case
            self._publish(name, batch, passed)
        self.benchmark._mode = "interleaved"  # or it warns that it was not used
        assert not failures, failures

    def _failures(self, contenders: dict[str, Contender]) -> Iterator[tuple[str, str]]:
        """FlashAttention's rule: at most twice PyTorch's error at that precision, plus a band."""
        try:
            truth = measure.warm_up(contenders["plain"], self.device)
        except torch.OutOfMemoryError:
            pytest.skip("the plain baseline does not fit in memory")
        usual: dict[str, float] = {}
        # Ours go last: another process may be compiling their kernels.
        for name in sorted(list(contenders)[1:], key=lambda name: name.startswith("fastmsa")):
            contender = contenders[name]
            try:
                checked = measure.warm_up(contender, self.device)
                error = measure.relative_error(checked, truth, contender.precision)
            except Exception as failure:  # a baseline that cannot compile must not cost the others
                yield name, f"{type(failure).__name__}: {str(failure).strip()[:300]}"
                continue
            if name == "sdpa" and contender.precision != "fp32":
                usual[contender.precision] = error
            limit = 2 * usual.get(contender.precision, 0) + measure.BAND[contender.precision]
            if not error <= limit < 1:
                yield (
                    name,
                    f"differs from plain by {error:.3g} of its norm; the limit is {limit:.3g}",
                )

    def _machine(self) -> str:
        if self.hardware.is_gpu:
            return self.hardware.name
        # A virtual machine gives every generation of a processor the same name.
        kind = " with bf16" * (Hardware.choose("cpu", "auto").precision == "bf16")
        threads = torch.get_num_threads()
        return f"{self.hardware.name}{kind}, {threads} thread{'s' * (threads > 1)}"

    def _publish(self, case: str, batch: int, contenders: dict[str, Contender]) -> None:
        """Gives pytest-benchmark a row per contender. Its public calls time just one function."""
        for name, contender in contenders.items():
            row = copy.copy(self.benchmark)
            row.group, row.name, row.fullname = case, name, f"{row.fullname}[{name}]"
            summary = contender.summary()
            row.extra_info = summary | {"samples_per_second": batch * 1e3 / summary["ms"]}
            statistics = row._make_stats(1)
            for sample in contender.samples:
                statistics.update(sample)


def job(
    function: Callable[..., Tensor],
    inputs: dict[str, Tensor],
    parameters: list[nn.Parameter],
    passes: str,
    hardware: Hardware,
) -> measure.Call:
    """Computes the output and every gradient. Returns the output and the inputs' gradients."""
    leaves = [value for value in inputs.values() if value.requires_grad]
    upstream: list[Tensor] = []

    def run() -> list[Tensor]:
        with torch.set_grad_enabled(passes == "backward"), hardware.autocast():
            output = function(**inputs)
        if passes == "forward":
            return [output]
        if not upstream:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            upstream.append(noise.to(output))
        gradients = torch.autograd.grad(output, leaves + parameters, upstream)
        return [output.detach(), *gradients[: len(leaves)]]

    return run
