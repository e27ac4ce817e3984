"""`torch.compile` and `torch.export`, on both backends, with masks and dynamic lengths."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.export import Dim

from fastmsa.diagnosis import through_bert_layer
from fastmsa.functional import fused
from tests.kernels.helpers import DEVICE, case, every_operation
from tests.nn.modules import MODULES, build, inputs, result_and_gradients

both_backends = pytest.mark.parametrize("backend", ["reference", "triton"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@every_operation
@both_backends
def test_operations_compile(name, backend):
    for length in (6, 19):
        function, tensors = case(name, heads=2, length=length, size=4, width=6, masked=True)
        leaves = [x.requires_grad_() for x in tensors]
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        results = []
        for call in (function, compiled):
            y = call(*leaves, backend=backend)
            results.append(
                (y, torch.autograd.grad(y.square().sum(), leaves, materialize_grads=True))
            )
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", MODULES)
@both_backends
def test_modules_compile_once_for_all_lengths(name, backend):
    module = build(name, backend=backend, device=DEVICE)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(**inputs(name, 2, 9, 7, device=DEVICE))
    given = inputs(name, 3, 21, 4, device=DEVICE)
    with torch.compiler.set_stance("fail_on_recompile"):
        found = result_and_gradients(module, compiled, given)
    torch.testing.assert_close(
        found, result_and_gradients(module, module, given), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("name", ["AMTE", "HTRN"])
@both_backends
def test_networks_compile_at_fixed_sizes_without_masks(name, backend):
    module = build(name, backend=backend, device=DEVICE)
    given = {key: x for key, x in inputs(name, device=DEVICE).items() if "mask" not in key}
    compiled = torch.compile(module, fullgraph=True, dynamic=False, backend="eager")
    torch.testing.assert_close(compiled(**given), module(**given))


@both_backends
def test_inductor(backend):
    module, given = (
        build("ExchangeLayer", backend=backend, device=DEVICE),
        inputs("ExchangeLayer", device=DEVICE),
    )
    found = result_and_gradients(module, torch.compile(module, fullgraph=True), given)
    torch.testing.assert_close(
        found, result_and_gradients(module, module, given), rtol=1e-4, atol=1e-4
    )


def export(name, backend):
    module = build(name, backend=backend, device=DEVICE)
    sizes = {"N": Dim("n", max=4096), "M": Dim("m", max=4096)}

    def axes(length):
        if isinstance(length, list):
            return [axes(item) for item in length]
        return {0: Dim("batch"), 1: sizes.get(length)}

    shapes = {key: axes(length) for key, length in MODULES[name][1].items()}
    return module, torch.export.export(
        module, (), inputs(name, device=DEVICE), dynamic_shapes=shapes
    )


@pytest.mark.parametrize("name", [name for name in MODULES if name not in ("AMTE", "HTRN")])
@both_backends
def test_modules_export(name, backend):
    (module, program), given = export(name, backend), inputs(name, 3, 21, 4, device=DEVICE)
    torch.testing.assert_close(program.module()(**given), module(**given))


def test_exported_networks_predict_the_same_in_a_fresh_process(tmp_path):
    for name in ("AMTE", "HTRN"):
        for backend in ("reference", "triton"):
            (module, program), given = export(name, backend), inputs(name, 3, 21, 4, device=DEVICE)
            torch.export.save(program, tmp_path / f"{name}-{backend}.pt2")
            torch.save((given, module(**given)), tmp_path / f"{name}-{backend}.pt")
    script = """
import pathlib, sys, torch
for backend in ("reference", "triton"):
    if backend == "triton":
        import fastmsa.functional
    for path in pathlib.Path(sys.argv[1]).glob(f"*-{backend}.pt2"):
        given, expected = torch.load(path.with_suffix(".pt"))
        torch.testing.assert_close(torch.export.load(path).module()(**given), expected)
        print("same")
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.split() == ["same"] * 4


def test_opcheck():
    calls, apply = {}, fused.FusedFunction.apply

    def record(name, ints, floats, *tensors):
        copies = [
            None if x is None else x.detach().requires_grad_(x.requires_grad) for x in tensors
        ]
        calls[name] = fused._filled(copies), ints, floats
        return apply(name, ints, floats, *tensors)

    with mock.patch.object(fused.FusedFunction, "apply", record):
        for name in ("TokenEmbedding", "ExchangeLayer"):
            build(name, backend="triton", device=DEVICE)(**inputs(name, device=DEVICE))
        function, tensors = case("exchange_add", width=6, masked=True)
        function(*[x.nan_to_num().requires_grad_() for x in tensors], backend="triton")
        through_bert_layer(torch.randn(30, 128, device=DEVICE, requires_grad=True), "triton")
    assert set(calls) == set(fused.OPERATORS)
    for name, arguments in calls.items():
        torch.library.opcheck(getattr(torch.ops.fastmsa, name).default, arguments)
