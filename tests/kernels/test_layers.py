"""The layers' kernels against float64: results, and the gradients of inputs and parameters."""

from functools import partial

import pytest
import torch

from fastmsa import nn
from tests.kernels.helpers import DEVICE, assert_matches, every_dtype, holes, normal, poison

pytestmark = pytest.mark.usefixtures("gpu_tiles")


def assert_module_matches(make, inputs, dtype, **options):
    modules = {name: make(backend=name, device=DEVICE) for name in ("triton", "reference")}
    weights = {k: v + 0.1 * normal(*v.shape) for k, v in modules["triton"].state_dict().items()}

    def function(*tensors, backend):
        state = dict(zip(weights, tensors[len(inputs) :], strict=True))
        return torch.func.functional_call(modules[backend], state, tensors[: len(inputs)], options)

    assert_matches(function, [*inputs, *weights.values()], dtype)


@every_dtype
def test_transformer_layer(dtype):
    mask = holes(3, 7)
    make = partial(nn.TransformerLayer, 24, 3, 20, 150)
    assert_module_matches(make, [poison(normal(3, 7, 24), mask)], dtype, mask=mask)


def test_branches_and_a_wide_norm():
    make = partial(nn.TransformerLayer, 150, 1, 8, 8, branches=2)
    assert_module_matches(make, [normal(2, 2, 3, 150)], torch.float32)


def test_many_rows_take_larger_tiles(monkeypatch):
    monkeypatch.setattr("fastmsa.kernels.projection.MANY_ROWS", 1)
    make = partial(nn.TransformerLayer, 16, 1, 16)
    assert_module_matches(make, [normal(5, 15, 16)], torch.bfloat16)


def test_cross_transformer():
    mask = holes(2, 5)
    make = partial(nn.CrossTransformer, 16, 2, 1, head_dim=8)
    inputs = [normal(2, 3, 16), poison(normal(2, 5, 16), mask)]
    assert_module_matches(make, inputs, torch.float32, source_mask=mask)


@every_dtype
def test_token_embedding(dtype):
    mask = holes(3, 70)
    make = partial(nn.TokenEmbedding, 5, 24, 3, 6, head_dim=8)
    assert_module_matches(make, [poison(normal(3, 70, 5), mask)], dtype, mask=mask)


@pytest.mark.parametrize("insertion", ["interval", "front", "end", "none"])
def test_shuffle_insert_fusion(insertion):
    mask = holes(3, 30)
    mask[1, 4:] = False
    make = partial(nn.ShuffleInsertFusion, 7, 16, 2, 6, 3, 15, insertion, head_dim=8)
    assert_module_matches(make, [poison(normal(3, 30, 7), mask)], torch.float32, mask=mask)


@pytest.mark.parametrize(("width", "frames"), [(136, 4), (8, 0), (8, 530)])
def test_embedding_at_its_limits(width, frames):
    make = partial(nn.TokenEmbedding, 3, width, 1, 2, head_dim=8, mlp_dim=8)
    assert_module_matches(make, [normal(1, frames, 3)], torch.float32)


@every_dtype
def test_alignment(dtype):
    mask = holes(2, 5)
    make = partial(nn.TextGuidedAlignment, 32, 2, 2)
    inputs = [normal(2, 5, 32), poison(normal(2, 5, 32), mask), normal(2, 5, 32)]
    assert_module_matches(make, inputs, dtype, audio_mask=mask)


def test_exchange_layers_as_branches():
    mask = holes(4, 7).view(2, 2, 7)
    make = partial(nn.ExchangeLayer, 32, 2, 0.4, branches=2)
    inputs = [normal(2, 2, 7, 32), normal(2, 2, 3, 32)]
    assert_module_matches(make, inputs, torch.float32, mask=mask)


def test_dropout_takes_the_unfused_path():
    layer = nn.TransformerLayer(16, 1, 16, dropout=1.0, backend="triton", device=DEVICE)
    x = normal(2, 3, 16)
    torch.testing.assert_close(layer(x), x)
    assert not torch.allclose(layer.eval()(x), x)
