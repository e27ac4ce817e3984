from contextlib import nullcontext

import pytest
import torch

from tests.kernels.helpers import INTERPRETED

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def strict_kernels():
    """Hardens the interpreter, and fills fresh buffers with NaN so that unwritten output shows."""
    from tests.kernels.interpreter import hardened

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with hardened() if INTERPRETED else nullcontext():
        yield
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def gpu_tiles(monkeypatch):
    monkeypatch.setattr("fastmsa.kernels.launch.WIDE_TILES", False)
