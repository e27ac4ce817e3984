"""The choice between the Triton kernels and the PyTorch reference."""

import os
import shutil
from importlib.util import find_spec

import torch
from torch import Tensor

from fastmsa.errors import InputError

BACKENDS = ("auto", "triton", "reference")
MAX_HEAD_DIM = 128
MAX_NORM_WIDTH = 1024

# Looked up once: torch.compile cannot trace either search.
try:
    _HAS_TRITON = find_spec("triton") is not None
except ImportError:
    _HAS_TRITON = False
_HAS_COMPILER = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {BACKENDS}, got {backend!r}")
    return backend


def _obstacle(device: torch.device, dtype: torch.dtype, may_interpret: bool) -> str | None:
    """Why the kernels cannot run, or None if they can."""
    if not _HAS_TRITON:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None if may_interpret else "Triton's interpreter (TRITON_INTERPRET=1) is for tests"
    if device.type != "cuda" or torch.version.hip:
        return f"the kernels need an NVIDIA GPU (or TRITON_INTERPRET=1), not {device.type}"
    if torch.cuda.get_device_properties(device).major < 8:
        return "the kernels need compute capability 8.0 or later"
    if dtype == torch.float64:
        return "on a GPU the kernels take float32, bfloat16 or float16, not float64"
    if not _HAS_COMPILER:
        return "Triton needs a C compiler (gcc or clang) to build its launcher"
    return None


def resolve_backend(
    backend: str,
    device: torch.device | str,
    dtype: torch.dtype = torch.float32,
    *,
    head_dim: int = 0,
    norm_width: int = 0,
) -> tuple[str, str]:
    """The backend that will run, `"triton"` or `"reference"`, and why.

    Raises `InputError` if `backend` is `"triton"` and the kernels cannot run.
    """
    if check_backend(backend) == "reference":
        return "reference", "asked for"
    obstacle = _obstacle(torch.device(device), dtype, may_interpret=backend == "triton")
    if obstacle is None and head_dim > MAX_HEAD_DIM:
        obstacle = f"the kernels take head sizes up to {MAX_HEAD_DIM}, got {head_dim}"
    if obstacle is None and norm_width > MAX_NORM_WIDTH:
        obstacle = f"the kernels normalise widths up to {MAX_NORM_WIDTH}, got {norm_width}"
    if obstacle is None:
        return "triton", "asked for" if backend == "triton" else "the GPU supports the kernels"
    if backend == "triton":
        raise InputError(f"backend 'triton' cannot run: {obstacle}")
    return "reference", obstacle


def use_triton(backend: str, x: Tensor, *, head_dim: int = 0, norm_width: int = 0) -> bool:
    name, _ = resolve_backend(backend, x.device, x.dtype, head_dim=head_dim, norm_width=norm_width)
    return name == "triton"


def autocasting(x: Tensor) -> bool:
    """Whether autocast applies to `x`; it leaves float64 alone."""
    return not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a matrix product of `x` runs in."""
    return torch.get_autocast_dtype(x.device.type) if autocasting(x) else x.dtype


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are kept in: float32 at least."""
    return dtype if dtype == torch.float64 else torch.float32


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
