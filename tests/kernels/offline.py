"""A stand-in for the CUDA driver: launches on CPU tensors compile for a GPU and run nothing."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


class Resources(NamedTuple):
    kernel: str
    registers: int
    spilled: int
    shared: int
    multiplies: bool
    tensor_cores: bool
    atomics: bool


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return Resources(
        kernel.name,
        registers,
        stack,
        kernel.metadata.shared,
        "tt.dot" in kernel.asm["ttir"],
        bool(re.search(r"\b(wg)?mma\.", ptx)),
        bool(re.search(r"\b(atom|red)\.", ptx)),
    )


class StandInDriver:
    def __init__(self, capability):
        self.capability = capability
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_KB[capability] * 1024},
            load_binary=lambda *arguments: (object(), object(), 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


def compile_launches(capability, workload):
    """The distinct kernels that `workload` launches, compiled for that compute capability."""
    kernels, run = {}, triton.JITFunction.run

    def recording(*arguments, **options):
        kernel = run(*arguments, **options)
        kernels[kernel.hash] = kernel
        return kernel

    triton.runtime.driver.set_active(StandInDriver(capability))
    with (
        mock.patch.object(triton.JITFunction, "run", recording),
        mock.patch("fastmsa.functional.backend._obstacle", return_value=None),
    ):
        workload()
    return list(kernels.values())
