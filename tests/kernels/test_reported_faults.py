"""Faults that users of kernel libraries keep reporting."""

import pytest
import torch

from fastmsa import functional
from fastmsa.diagnosis import compare_backends, results_and_gradients
from tests.kernels.helpers import (
    DEVICE,
    assert_matches,
    case,
    every_operation,
    gpu_only,
    interpreter_only,
    normal,
)

SMALL = {"heads": 2, "length": 6, "other": 3, "width": 24}


def leaves(inputs):
    return [x.detach().requires_grad_() for x in inputs]


def gradients(y, inputs, **options):
    return torch.autograd.grad(y, inputs, allow_unused=True, materialize_grads=True, **options)


@every_operation
@pytest.mark.parametrize("layout", ["reversed", "gaps", "broadcast"])
def test_any_strides_in_inputs_and_gradients(name, layout):
    def restride(x):
        if layout == "reversed":
            axes = list(reversed(range(x.ndim)))
            return x.permute(axes).contiguous().permute(axes)
        if layout == "gaps":
            return torch.stack([torch.full_like(x, torch.nan), x], -1)[..., 1]
        return x[:1].expand_as(x)

    function, inputs = case(name, **SMALL)

    def strided(*tensors, backend):
        y = function(*map(restride, tensors), backend=backend)
        return y.mT.contiguous().mT if layout == "reversed" else y.sum((0, 1))

    assert_matches(strided, inputs)


@every_operation
def test_offsets_past_two_to_the_31(name, tmp_path):
    function, inputs = case(name, batch=3, **SMALL)
    inputs = [x.half() for x in inputs]
    size = 2**31 + 2**20
    if DEVICE == "cpu":  # a sparse file, so that only the pages in use exist
        storage = torch.from_file(str(tmp_path / "sparse"), True, size, dtype=torch.half)
    else:
        storage = torch.empty(size, dtype=torch.half, device=DEVICE)
    first = inputs[0]
    far = storage.as_strided(first.shape, (2**30 + 16, *first.stride()[1:])).copy_(first)
    expected = results_and_gradients(function, inputs, torch.half, "triton")
    found = results_and_gradients(function, [far, *inputs[1:]], torch.half, "triton")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@every_operation
def test_backward_repeats_exactly_and_writes_into_nothing(name):
    function, inputs = case(name, masked=True, **SMALL)
    given = leaves([x.clone() for x in inputs])
    y, upstream = function(*given, backend="triton"), normal(2, 6, 24)
    before = y.detach().clone(), upstream.clone()
    first = gradients(y, given, grad_outputs=upstream, retain_graph=True)
    second = gradients(y, given, grad_outputs=upstream)
    torch.testing.assert_close(
        (first, given, y, upstream), (second, inputs, *before), rtol=0, atol=0, equal_nan=True
    )


@every_operation
def test_a_second_derivative_is_refused(name):
    function, inputs = case(name, **SMALL)
    given = leaves(inputs)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradients(function(*given, backend="triton").sum(), given, create_graph=True)


@pytest.mark.parametrize("name", ["exchange_attention", "gated_dual_attention"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(name, dtype):
    function, inputs = case(name, **SMALL)

    def mixed(*tensors, backend):
        if tensors[0].dtype == torch.float64:
            return function(*tensors, backend=backend)
        with torch.autocast(DEVICE, dtype):
            y = function(tensors[0], *[x.float() for x in tensors[1:]], backend=backend)
        assert y.dtype == dtype
        return y

    assert_matches(mixed, inputs, dtype)


@every_operation
def test_an_empty_batch(name):
    assert_matches(*case(name, batch=0, **SMALL))


def test_tf32_only_when_asked_for():
    function, inputs = case("gated_dual_attention", **SMALL)

    def kernels_in_tf32(*tensors, backend):
        torch.set_float32_matmul_precision("high" if backend == "triton" else "highest")
        return function(*tensors, backend=backend)

    assert compare_backends(function, inputs, torch.float32) <= 1
    assert 10 < compare_backends(kernels_in_tf32, inputs, torch.float32) < 5000


def test_many_rows_are_summed_in_parts(monkeypatch):
    monkeypatch.setattr("fastmsa.kernels.reduction.ROWS_PER_PROGRAM", 32)
    assert_matches(*case("gated_dual_attention", batch=5, heads=1, length=15, width=20))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
@every_operation
def test_a_gpu_that_is_not_the_current_one(name):
    function, inputs = case(name, **SMALL)
    assert_matches(function, [x.to("cuda:1") for x in inputs])


@gpu_only
def test_a_replayed_graph_draws_new_dropout():
    q, offsets = normal(32, 2, 64), torch.tensor([0, 32], device=DEVICE)
    functional.packed_attention(q, q, q, offsets, 32, dropout=0.5, backend="triton")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = functional.packed_attention(q, q, q, offsets, 32, dropout=0.5, backend="triton")
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y)


@gpu_only
@every_operation
def test_the_host_never_waits(name):
    function, inputs = case(name, masked=True)
    given = leaves(inputs)
    function(*given, backend="triton").sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = function(*given, backend="triton")
        y.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.isfinite().all()


@interpreter_only
@pytest.mark.parametrize(
    ("fault", "message"), [(0, "out of bounds"), (1, "race with a write"), (2, "no barrier")]
)
def test_the_hardened_interpreter_notices(fault, message):
    from triton.runtime.errors import InterpreterError

    from tests.kernels.faulty import faulty_kernel

    with pytest.raises(InterpreterError, match=message):
        faulty_kernel[(2,)](torch.zeros(8)[:4], fault)
