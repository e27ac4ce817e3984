"""Which backend this machine gets, and whether the kernels agree with the reference on it."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from fastmsa import __version__, functional, nn
from fastmsa.errors import InputError
from fastmsa.models.bert_layers import run_layers
from fastmsa.training.hardware import Hardware

type Function = Callable[..., Tensor]  # of tensors and `backend`


def results_and_gradients(
    function: Function, inputs: Sequence[Tensor], dtype: torch.dtype, backend: str
) -> list[Tensor]:
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    y = function(*leaves, backend=backend)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(y)
    grads = torch.autograd.grad(y, leaves, upstream, allow_unused=True, materialize_grads=True)
    return [y.detach(), *grads]


def error_ratio(found: Tensor, usual: Tensor, exact: Tensor, dtype: torch.dtype) -> float:
    """The error of `found`, as a share of what is allowed. NaN if it holds any.

    The rule is FlashAttention's: twice the error of PyTorch's result in the same dtype, `usual`,
    plus a rounding band.
    """
    if exact.numel() == 0:
        return 0.0
    band = (
        torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 32) * exact.abs().max().clamp(min=1)
    )
    return float((found - exact).abs().max() / (2 * (usual - exact).abs().max() + band))


def compare_backends(function: Function, inputs: Sequence[Tensor], dtype: torch.dtype) -> float:
    """The kernels' worst `error_ratio` over the result and every gradient; up to 1 is right."""
    inputs = [x.to(dtype) for x in inputs]
    runs = (dtype, "triton"), (dtype, "reference"), (torch.float64, "reference")
    results = [results_and_gradients(function, inputs, *run) for run in runs]
    ratios = [error_ratio(*triple, dtype) for triple in zip(*results, strict=True)]  # type: ignore[call-arg]
    return float(torch.tensor(ratios).max())


def _built(make: Callable[[], torch.nn.Module], like: Tensor) -> Any:
    """The module with the same weights each time, which every dtype holds exactly."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return make().bfloat16().to(like).eval()


def _through(make: Callable[..., torch.nn.Module], x: Tensor, backend: str) -> Tensor:
    return _built(partial(make, backend=backend), x)(x)


def through_bert_layer(x: Tensor, backend: str) -> Tensor:
    """Takes two packed texts, (30, 128), through a small BERT layer."""
    from transformers import BertConfig, BertModel

    sizes: dict[str, Any] = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 64}
    config = BertConfig(vocab_size=1, num_hidden_layers=1, initializer_range=0.1, **sizes)
    layers = _built(partial(BertModel, config), x).encoder.layer
    return run_layers(layers, x, torch.tensor([0, 7, 30], device=x.device), 23, backend)


def _cases(device: torch.device) -> Iterator[tuple[str, Function, list[Tensor]]]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def projected(operation: Function, *tensors: Tensor, backend: str) -> Tensor:
        *rest, weight, residual = tensors
        return operation(*rest, out_weight=weight, residual=residual, backend=backend)

    x, out = normal(2, 10, 128), [normal(128, 128) / 11, normal(2, 10, 128)]
    heads, gates = list(normal(5, 2, 8, 10, 16)), list(normal(2, 2, 10))
    yield "exchange_add", functional.exchange_add, [x, gates[0], out[1]]
    exchange = partial(projected, functional.exchange_attention)
    yield "exchange_attention", exchange, [*heads[:3], x, *out]
    dual = partial(projected, functional.gated_dual_attention)
    yield "gated_dual_attention", dual, [*heads, *gates, *out]
    offsets = torch.tensor([0, 7, 30], device=device)
    packed = partial(functional.packed_attention, offsets=offsets, max_length=23)
    yield "packed_attention", packed, list(normal(3, 30, 4, 64))
    yield "TransformerLayer", partial(_through, nn.TransformerLayer), [x]
    yield "TokenEmbedding", partial(_through, partial(nn.TokenEmbedding, 128)), [x]
    yield "TextEncoder's layer", through_bert_layer, [normal(30, 128)]


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    device: str
    backend: str
    reason: str
    checks: dict[str, str]  # "ok", or what went wrong; empty where the kernels cannot run

    @property
    def ok(self) -> bool:
        return all(outcome == "ok" for outcome in self.checks.values())

    def __str__(self) -> str:
        lines = [", ".join(f"{name} {version}" for name, version in self.versions.items())]
        lines += [f"Device: {self.device}", f"Backend: {self.backend} ({self.reason})"]
        lines += [f"  {name}: {outcome}" for name, outcome in self.checks.items()]
        if not self.checks:
            lines.append("The kernels do not run here, so they were not checked.")
            if "triton" in self.versions:
                lines.append("To check them on the CPU: TRITON_INTERPRET=1 fastmsa doctor")
        elif self.ok:
            lines.append("The kernels agree with the reference, forward and backward.")
        else:
            lines.append("The kernels are wrong here. Use the backend 'reference'.")
        return "\n".join(lines)


def _check(function: Function, inputs: list[Tensor], dtype: torch.dtype) -> str:
    try:
        ratio = compare_backends(function, inputs, dtype)
    except Exception as error:  # a broken tool chain is what this command is there to report
        return f"FAILED with {type(error).__name__}: {str(error).strip()[:300]}"
    return "ok" if ratio <= 1 else f"FAILED, with {ratio:.3g} times the error allowed"


def doctor(device: str = "auto") -> Diagnosis:
    """Says which backend `device` gets and why, and checks the kernels there if they can run."""
    hardware = Hardware.choose(device, "fp32")
    versions: dict[str, Any] = {"fastmsa": __version__, "Python": platform.python_version()}
    for name in ("torch", "triton", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    try:
        functional.resolve_backend("triton", hardware.device)
        dtypes = [torch.float32, torch.float16, *[torch.bfloat16] * hardware.is_gpu]
    except InputError:
        dtypes = []
    checks = {
        f"{name}, {str(dtype).removeprefix('torch.')}": _check(function, inputs, dtype)
        for dtype in dtypes
        for name, function, inputs in _cases(hardware.device)
    }
    backend, reason = functional.resolve_backend("auto", hardware.device)
    return Diagnosis(versions, f"{hardware.device} ({hardware.name})", backend, reason, checks)
