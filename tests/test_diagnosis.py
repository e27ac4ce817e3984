import pytest
import torch

from fastmsa import cli, diagnosis


def test_doctor_says_why_it_takes_the_reference(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert cli.main(["doctor", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "Backend: reference (the kernels need an NVIDIA GPU" in output
    assert "not checked" in output


@pytest.mark.parametrize("error", [1e-3, torch.nan])
def test_doctor_fails_on_a_wrong_kernel(monkeypatch, capsys, error):
    def wrong(x, backend):
        return x + (error if backend == "triton" else 0)

    monkeypatch.setattr(diagnosis, "_cases", lambda device: [("wrong", wrong, [torch.ones(3)])])
    assert cli.main(["doctor"]) == 1
    assert "wrong, float32: FAILED" in capsys.readouterr().out
