"""Checking, timing and weighing several implementations of one job, side by side."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastmsa.training.captured import CapturedStep

Call = Callable[[], Sequence[Tensor]]

# Rounding that any implementation may add, as a share of a result's norm.
BAND = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 5e-2}
TYPICAL_SCORE = 0.25  # of an untrained network; a lone score near zero is no measure of scale
SLOW_SECONDS = 10  # rounds as long as this vary little, so two are enough
SAMPLE_SECONDS = 0.02  # quick calls are looped for this long, so that the clock's cost vanishes


@dataclass
class Contender:
    """One implementation.

    Attributes:
        run: Does the job `repeats` times and returns the tensors to check.
        precision: The number format it works in.
        check: Returns the tensors to check instead, where `run` draws dropout.
    """

    run: Call
    precision: str
    check: Call | None = None
    repeats: int = 1
    loops: int = 1
    peak_bytes: int = 0
    samples: list[float] = field(default_factory=list)

    def summary(self) -> dict[str, float]:
        median = statistics.median(self.samples)
        return {
            "ms": float(f"{median * 1e3:.4g}"),
            "spread": round((max(self.samples) - min(self.samples)) / median, 2),
            "peak_mb": float(f"{self.peak_bytes / 1e6:.4g}"),
        }


def graphed(contender: Contender, device: torch.device, repeats: int) -> Contender:
    """The same job replayed as a CUDA graph, which leaves only the device's time.

    A job of a few microseconds needs `repeats`, or launching the graph would be what is timed.
    """
    results: list[Tensor] = []

    def job() -> None:
        for _ in range(repeats):
            results[:] = contender.run()

    step = CapturedStep(job, device=device)

    def run() -> list[Tensor]:
        step()
        return results

    return Contender(run, contender.precision, contender.check, repeats)


def relative_error(results: Sequence[Tensor], truth: Sequence[Tensor], precision: str) -> float:
    """The worst of the results' errors, each as a share of its norm. NaN counts as infinite.

    In 16 bits, rounding flips near-ties in the exchange, which changes whole rows in any
    implementation. A limit wide enough for that would pass anything, so the median row counts.
    """
    errors = []
    for result, exact in zip(results, truth, strict=True):
        width = exact.shape[-1] if exact.ndim > 1 else 1
        shape = (1, -1) if precision == "fp32" else (-1, width)
        sizes = exact.double().reshape(shape).norm(dim=1)
        gaps = (result.double() - exact).reshape(shape).norm(dim=1)
        least = TYPICAL_SCORE if exact.numel() == 1 else 1e-30
        shares = (gaps / sizes.clamp_min(least))[(sizes > 0) | (gaps != 0)]  # padding aside
        errors.append(shares.median().nan_to_num(math.inf).item() if len(shares) else 0.0)
    return max(errors)


def warm_up(contender: Contender, device: torch.device) -> list[Tensor]:
    """Runs twice and returns what to check. The second run, a graph's capture, is weighed."""
    checked = contender.check() if contender.check else None
    contender.run()
    results: list[Tensor] = []
    contender.peak_bytes = peak_bytes(lambda: results.extend(contender.run()), device)
    if not all(result.isfinite().all() for result in results):
        raise AssertionError("a result is not finite")
    return [result.detach().clone() for result in checked or results]


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most memory that tensors hold during the call, beyond what they held before it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([0] + [event.nbytes() for event in events]).cumsum(0).max())


def time_interleaved(
    contenders: Sequence[Contender], device: torch.device, seconds: float, rounds: int
) -> None:
    """Times the contenders in turn, so that a change in the machine's load hits all alike."""

    def sample(contender: Contender) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(contender.loops):
            contender.run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / contender.loops

    start, done = time.perf_counter(), 0
    while done < rounds or time.perf_counter() - start < seconds:
        for contender in contenders:
            duration = sample(contender)
            if not done and duration < SAMPLE_SECONDS:
                contender.loops = math.ceil(SAMPLE_SECONDS / duration)
                duration = sample(contender)
            contender.samples.append(duration / contender.repeats)
        done += 1
        if done == 1 and time.perf_counter() - start > SLOW_SECONDS:
            rounds = min(rounds, 2)
