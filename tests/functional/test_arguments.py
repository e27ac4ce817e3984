import subprocess
import sys

import pytest
import torch

from fastmsa import functional
from fastmsa.errors import InputError

HEADS, ROWS = torch.zeros(2, 4, 6, 8), torch.zeros(2, 6, 32)
VALID = {
    "exchange_add": {"x": ROWS, "scores": ROWS[..., 0], "donor": ROWS},
    "exchange_attention": {"q": HEADS, "k": HEADS, "v": HEADS, "donor": ROWS},
    "gated_dual_attention": dict.fromkeys(("q", "k_a", "v_a", "k_v", "v_v"), HEADS),
}


@pytest.mark.parametrize(
    ("operation", "name", "value", "expected"),
    [
        ("exchange_add", "x", ROWS[0], r"shape \(B, N, D\)"),
        ("exchange_add", "x", ROWS.long(), "floating-point"),
        ("exchange_add", "scores", ROWS[:, :5, 0], r"shape \(B=2, N=6\), got \(2, 5\)"),
        ("exchange_add", "donor", ROWS[..., :3], "D=32"),
        ("exchange_add", "donor", ROWS.half(), "torch.float32"),
        ("exchange_add", "donor", ROWS.to("meta"), "device"),
        ("exchange_add", "mask", torch.ones(2, 7), "N=6"),
        ("exchange_add", "backend", "cuda", "one of"),
        *[("exchange_add", "ratio", r, "0 to 1") for r in (-0.1, 20, torch.nan, "0.2", None)],
        ("exchange_attention", "ratio", 1.5, "0 to 1"),
        ("exchange_attention", "k", HEADS[:, :2], "H=4"),
        ("exchange_attention", "out_weight", torch.zeros(32, 16), r"H\*E=32"),
        ("exchange_attention", "out_bias", torch.zeros(32), "out_weight"),
        ("exchange_attention", "residual", ROWS[:1], "B=2"),
        ("exchange_attention", "donor_mask", torch.ones(2, 1), "M=6"),
        ("gated_dual_attention", "v_v", HEADS[:, :, :2], "V=6"),
        ("gated_dual_attention", "gate_a", ROWS, "N=6"),
        ("gated_dual_attention", "mask_v", torch.ones(2, 1, 6), "V=6"),
    ],
)
def test_an_error_names_the_argument(operation, name, value, expected):
    with pytest.raises(InputError, match=f"^{name} .*{expected}"):
        getattr(functional, operation)(**VALID[operation] | {name: value})


def test_triton_never_falls_back(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert functional.resolve_backend("auto", "cpu")[0] == "reference"
    with pytest.raises(InputError, match="NVIDIA GPU"):
        functional.exchange_add(**VALID["exchange_add"], backend="triton")


@pytest.mark.parametrize(
    ("major", "options", "backend"),
    [
        (9, {}, "triton"),
        (7, {}, "reference"),
        (9, {"dtype": torch.float64}, "reference"),
        (9, {"head_dim": 129}, "reference"),
        (9, {"norm_width": 1025}, "reference"),
    ],
)
def test_auto_avoids_what_the_kernels_cannot_do(monkeypatch, major, options, backend):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    properties = type("Properties", (), {"major": major})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert functional.resolve_backend("auto", "cuda", **options)[0] == backend


def test_import_is_light_and_works_without_triton():
    script = """
import sys
import fastmsa
assert not {"torch", "triton", "transformers"} & set(sys.modules)
sys.modules["triton"] = None
import torch
for network in fastmsa.AMTE(4, 3), fastmsa.HTRN(4, 3):
    network(torch.ones(1, 2, 4), torch.ones(1, 2, 3)).backward()
assert "transformers" not in sys.modules
print(fastmsa.functional.resolve_backend("auto", "cuda"))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "('reference', 'Triton is not installed')" in output
