"""The operations' kernels against float64: results and every gradient, with a GPU's tiles."""

from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastmsa import functional
from tests.kernels.helpers import (
    DEVICE,
    OPERATIONS,
    assert_matches,
    case,
    every_dtype,
    every_operation,
    gpu_only,
    interpreter_only,
    launches,
    normal,
)

pytestmark = pytest.mark.usefixtures("gpu_tiles")


@every_operation
@every_dtype
@pytest.mark.parametrize("masked", [False, True])
def test_the_models_sizes(name, dtype, masked):
    assert_matches(*case(name, batch=2 + masked, masked=masked), dtype)


@every_operation
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, {"heads": 3, "length": 37, "size": 5, "other": 70, "width": 19}),
        (torch.bfloat16, {"heads": 2, "length": 70, "size": 128, "other": 33, "width": None}),
        (torch.float16, {"heads": 1, "length": 130, "size": 24, "other": 3, "width": 140}),
        (torch.bfloat16, {"heads": 5, "length": 16, "size": 40, "other": 50, "width": 200}),
        (torch.float32, {"heads": 2, "length": 3, "size": 128, "other": 90, "width": 8}),
        (torch.float16, {"heads": 3, "length": 1, "size": 7, "other": 1, "width": None}),
    ],
)
def test_odd_sizes_and_several_tiles(name, dtype, shape):
    assert_matches(*case(name, masked=True, **shape), dtype)


@gpu_only
@every_operation
@every_dtype
@pytest.mark.parametrize("size", [5, 128])
def test_the_longest_length(name, dtype, size):
    # At this length near-ties are certain, so the attention is compared with nothing exchanged.
    ratio = 0.3 if name == "exchange_add" else 0
    shape = {"batch": 1, "heads": 2, "length": 4096, "other": 4096, "size": size}
    assert_matches(*case(name, masked=True, ratio=ratio, **shape), dtype)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(OPERATIONS),
    heads=st.integers(1, 3),
    length=st.integers(0, 20),
    size=st.integers(1, 20),
    other=st.integers(0, 20),
    width=st.none() | st.integers(1, 20),
    masked=st.booleans(),
    ratio=st.floats(0, 1),
)
def test_any_shape(name, heads, length, size, other, width, masked, ratio):
    torch.manual_seed(0)
    assert_matches(*case(name, 3, heads, length, size, other, width, masked, ratio))


@pytest.mark.parametrize(
    ("ratio", "length", "exchanged"), [(0.14, 52, 7), (0, 9, 0), (1, 9, 7), (1e-15, 9, 1)]
)
def test_the_count_is_exact(ratio, length, exchanged):
    x, donor = torch.zeros(1, length, 1, device=DEVICE), torch.ones(1, 1, 1, device=DEVICE)
    scores = torch.randperm(length, device=DEVICE)[None].float()
    assert functional.exchange_add(x, scores, donor, ratio, backend="triton").sum() == exchanged


@every_dtype
@pytest.mark.parametrize("length", [10, 40])
def test_equal_keys_exchange_nothing(dtype, length):
    q, v = normal(2, 2, 4, length, 16).to(dtype)
    k = normal(2, 4, 1, 16).to(dtype).expand_as(q)
    attend = partial(functional.exchange_attention, q, k, v, normal(2, 3, 64).to(dtype))
    assert torch.equal(attend(0.9, backend="triton"), attend(0.0, backend="triton"))


@pytest.mark.parametrize("gates", [0, 1])
def test_a_missing_gate_weighs_one(gates):
    inputs = [*normal(5, 2, 2, 9, 16), *normal(gates, 2, 9)]
    assert_matches(functional.gated_dual_attention, inputs)


def test_large_logits_do_not_overflow():
    function, inputs = case("gated_dual_attention", heads=2)
    assert_matches(function, [inputs[0] * 30, *inputs[1:5], inputs[5] * 200, *inputs[6:]])


@interpreter_only
@every_operation
def test_gradcheck(name):
    function, inputs = case(name, batch=1, heads=2, length=5, size=3, other=2, width=4)
    if name == "exchange_add":
        inputs[1] = normal(1, 5)  # nudging a tie would change the selection
    leaves = [x.double().requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(partial(function, backend="triton"), leaves, fast_mode=True)


@every_operation
@pytest.mark.parametrize("masked", [False, True])
def test_one_launch_forward_and_one_backward(name, masked):
    function, inputs = case(name, batch=64, length=11, masked=masked)
    with launches(run=False) as names:
        y = function(*[x.requires_grad_() for x in inputs], backend="triton")
        assert len(names) == 1
        y.sum().backward()
    assert len([name for name in names if name != "reduction_kernel"]) == 2
    assert len(names) <= 3


@every_dtype
@pytest.mark.parametrize("longest", [20, 200])
def test_packed_attention(dtype, longest):
    offsets = torch.tensor([0, 0, 17, 18, 18, 38], device=DEVICE)
    inputs = normal(3, 41, 3, 64)
    inputs[:, 38:] = torch.nan
    function = partial(functional.packed_attention, offsets=offsets, max_length=longest)
    assert_matches(function, list(inputs), dtype)


def test_packed_dropout_is_the_same_forward_and_backward():
    offsets, p = torch.tensor([0, 32], device=DEVICE), 0.25
    q, k = normal(2, 32, 2, 32)

    def attend(q, k, v, dropout=p, seed=1, backend="triton"):
        torch.manual_seed(seed)
        return functional.packed_attention(q, k, v, offsets, 32, dropout=dropout, backend=backend)

    identity = torch.eye(32, device=DEVICE)[:, None].repeat(1, 2, 1)  # the result is the weights
    kept = attend(q, k, identity) != 0
    assert kept.float().mean().item() == pytest.approx(1 - p, abs=0.04)
    assert not torch.equal(kept[:, 0], kept[:, 1])
    assert not torch.equal(kept, attend(q, k, identity, seed=2) != 0)

    def function(q, k, v, backend):
        if backend == "triton":
            return attend(q, k, v)
        weights = attend(q, k, identity.to(q), 0.0, backend=backend) * kept / (1 - p)
        return torch.einsum("nhm,mhe->nhe", weights, v)

    assert_matches(function, [q, k, normal(32, 2, 32)])
