"""Where a model runs, and in which number format."""

import os
from dataclasses import dataclass

import numpy as np
import torch

from fastmsa.errors import InputError
from fastmsa.functional import resolve_backend
from fastmsa.training.settings import check_names

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str | torch.device = "auto", precision: str = "auto") -> "Hardware":
        check_names("precision", [precision], ["auto", *DTYPES])
        chosen = _choose_device(device)
        return cls(chosen, _fastest_precision(chosen) if precision == "auto" else precision)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.device)
        return str(torch.cpu.get_capabilities().get("cpu_name", "CPU"))

    def backend(self, asked: str) -> tuple[str, str]:
        """The backend that `asked` comes to here, and why."""
        return resolve_backend(asked, self.device, self.dtype)

    def autocast(self) -> torch.autocast:
        # A CUDA graph cannot use autocast's cache of weights.
        mixed = self.precision != "fp32"
        dtype = self.dtype if mixed else None
        return torch.autocast(self.device.type, dtype, enabled=mixed, cache_enabled=False)

    def send(self, array: np.ndarray) -> torch.Tensor:
        """Copy to the device without waiting for it."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.is_gpu else tensor

    def has_room_for(self, size: int) -> bool:
        """Whether `size` bytes of data should live on the GPU; most of it is left to the model."""
        return self.is_gpu and size < torch.cuda.mem_get_info(self.device)[0] // 3


def _choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(f"no device cuda:{index}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    # Emulated bf16 is many times slower than fp32.
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"
