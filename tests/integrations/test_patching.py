"""What a user of a patched model can rely on."""

import copy
import io
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from examples.almt_stand_in import StandIn
from fastmsa.errors import InputError
from fastmsa.integrations import layers
from fastmsa.integrations.patching import patch, unpatch
from tests.integrations.helpers import (
    FirstRows,
    assert_same,
    frames,
    patched_copy,
    results,
    shaken,
    stack,
    stand_in,
    work,
)


@pytest.fixture
def models():
    plain = stand_in()
    return patched_copy(plain)[0], plain, plain.random_inputs(3)


def test_summary():
    summary = patch(stand_in())
    stacks = {"text.2", "audio.2", "vision.2", "fusion.stack"}
    assert set(summary.replaced) == {*stacks, "scales", "hyper.0", "hyper.1", "hyper.2"}
    assert set(summary.rows) == stacks
    assert summary.rows["fusion.stack"] == ["[:, 0]"]
    assert summary.left["head"] == "Linear is not one of ALMT's layers"
    assert summary.verified is None
    assert "cross-attention layers, rows [:, 0]" in str(summary)


@pytest.mark.parametrize("training", [True, False])
def test_outputs_and_gradients_stay_the_same(models, training):
    fast, plain, inputs = models
    assert_same(fast.train(training), plain.train(training), *inputs)
    assert all(weight.grad is not None for weight in fast.parameters())


@given(
    st.integers(1, 3), st.integers(1, 3), st.tuples(*[st.integers(0, 25)] * 3), st.integers(1, 3)
)
def test_any_sizes(heads, tokens, lengths, batch):
    torch.manual_seed(0)
    plain = shaken(StandIn((4, 3, 2), lengths, width=6, heads=heads, head_dim=5, tokens=tokens))
    fast, summary = patched_copy(plain)
    assert len(summary.replaced) == 8
    assert_same(fast, plain, *plain.random_inputs(batch))


def test_work_at_almts_sizes_falls_fifteenfold():
    with torch.device("meta"):
        model = StandIn()
        inputs = model.random_inputs(64)
    before = work(model, *inputs)
    patch(model)
    assert work(model, *inputs) * 15 < before


def test_parameters_and_checkpoints_are_unchanged():
    model, other = stand_in(), shaken(stand_in())
    before = [(name, id(weight)) for name, weight in model.named_parameters()]
    patch(model)
    assert [(name, id(weight)) for name, weight in model.named_parameters()] == before
    assert isinstance(model, StandIn)
    assert repr(model) == repr(other)
    model.load_state_dict(other.state_dict(), strict=True)
    assert_same(model, other, *model.random_inputs(2))
    other.load_state_dict(shaken(model).state_dict(), strict=True, assign=True)
    assert_same(model, other, *model.random_inputs(2))


def test_an_earlier_optimizer_keeps_training():
    fast, plain = stand_in(), stand_in()
    optimizers = [torch.optim.SGD(m.parameters(), 0.01, weight_decay=0.1) for m in (fast, plain)]
    patch(fast)
    inputs = plain.random_inputs(3)
    for model, optimizer in [*zip((fast, plain), optimizers, strict=True)] * 3:
        results(model, inputs)
        optimizer.step()
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert not torch.equal(fast.head.weight, stand_in().head.weight)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_are_patched_and_independent(models, duplicate):
    fast, plain, inputs = models
    twin = duplicate(fast)
    shaken(fast)
    assert_same(twin, plain, *inputs)
    assert work(twin, *inputs) == work(fast, *inputs) < work(plain, *inputs)


def test_patching_twice_and_undoing_it(models):
    fast, plain, inputs = models
    once = work(fast, *inputs)
    assert patch(fast, inputs).replaced == patched_copy(plain)[1].replaced
    assert work(fast, *inputs) == once
    assert_same(fast, plain, *inputs)
    unpatch(fast)
    assert list(map(type, fast.modules())) == list(map(type, plain.modules()))


@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16_keeps_dtypes_and_accuracy(models, autocast):
    fast, plain, _ = models
    inputs = plain.random_inputs(64)
    truth, dtype = plain(*inputs), torch.float32 if autocast else torch.bfloat16
    errors, dtypes = [], []
    for model in (fast.to(dtype), plain.to(dtype)):
        x = frames().to(dtype)
        with torch.autocast("cpu", enabled=autocast):
            score = model(*[x.to(dtype) for x in inputs])
            dtypes.append([y.dtype for y in (score, model.scales(x), model.hyper[0](x, x, x, x))])
        score.sum().backward()
        errors.append((score - truth).norm())
    assert dtypes[0] == dtypes[1]
    assert errors[0] < 2 * errors[1]
    assert all(weight.grad.isfinite().all() for weight in fast.parameters())


def test_activation_checkpointing(models):
    fast, plain, inputs = models
    checkpoint(fast, *inputs, use_reentrant=False).sum().backward()
    plain(*inputs).sum().backward()
    torch.testing.assert_close(*[[p.grad for p in m.parameters()] for m in (fast, plain)])


def test_compiles_to_one_graph(models):
    fast, plain, inputs = models
    graphs = []
    compiled = torch.compile(fast, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_same(compiled, plain, *inputs)
    assert "scaled_dot_product_attention" in graphs[0].code
    torch.testing.assert_close(torch.export.export(fast, inputs).module()(*inputs), plain(*inputs))


@pytest.mark.parametrize("form", [tuple, list, lambda x: {"x": x[0]}, lambda x: x[0]])
def test_example_inputs_change_nothing(form):
    model, x = FirstRows(nn.Sequential(nn.BatchNorm1d(40).double(), stack())), frames()
    model.encoder[1].eval()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert patch(model, form([x])).verified is True
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert model.training and not model.encoder[1].training
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_patching_works_in_any_mode(mode):
    model = stand_in().float()
    with mode():
        summary = patch(model, model.random_inputs(2))
    assert summary.verified and len(summary.replaced) == 8


@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda y: y * 1.1, "output differs"), (torch.detach, "the gradient of")]
)
def test_a_mismatch_on_the_example_leaves_the_model_untouched(monkeypatch, fault, reason):
    patch(stand_in())  # the trial is passed and remembered before the fault appears
    right = layers.hyper
    monkeypatch.setattr(layers, "hyper", lambda *arguments: fault(right(*arguments)))
    model = stand_in()
    before = list(map(type, model.modules()))
    summary = patch(model, model.random_inputs(2))
    assert summary.verified is False and not summary.replaced and not summary.rows
    assert reason in summary.left["hyper.0"]
    assert list(map(type, model.modules())) == before


def test_bad_arguments_leave_the_model_as_it_was():
    model = FirstRows(stack())
    patch(model)
    before = list(map(type, model.modules()))
    with pytest.raises(InputError, match="NaN"):
        patch(model, frames() * torch.nan)
    with pytest.raises(TypeError, match="positional"):
        patch(model, (frames(), frames()))
    with pytest.raises(InputError, match="backend"):
        patch(model, backend="cuda")
    with pytest.raises(TypeError, match="Module"):
        patch(model.state_dict())
    assert list(map(type, model.modules())) == before


def test_an_unrelated_model_is_reported():
    summary = patch(nn.TransformerEncoderLayer(8, 2, 8))
    assert not summary.replaced
    assert "(model)  TransformerEncoderLayer is not one of ALMT's layers" in str(summary)


ON_THE_KERNELS = """
from fastmsa.functional import fused
from tests.integrations.helpers import assert_same, patched_copy, stand_in

launched, launch = set(), fused._forward
fused._forward = lambda name, *arguments: launched.add(name) or launch(name, *arguments)
plain = stand_in()
assert_same(patched_copy(plain, backend="triton")[0], plain, *plain.random_inputs(2))
print(*sorted(launched))
"""


@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_the_kernels_give_the_same_outputs_and_gradients():
    run = subprocess.run(
        [sys.executable, "-c", ON_THE_KERNELS],
        env=os.environ | {"TRITON_INTERPRET": "1"},  # it must be set before Triton is imported
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert run.stdout.split() == ["attention", "feed_forward", "linears"], run.stderr
