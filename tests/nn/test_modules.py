"""The modules behave as torch's own do."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastmsa import nn
from fastmsa.errors import InputError
from tests.nn.modules import MODULES, build, inputs, result_and_gradients

every_module = pytest.mark.parametrize("name", MODULES)


def test_every_public_module_is_covered():
    assert set(nn.__all__) <= set(MODULES)


@every_module
def test_copies_state_dicts_and_checkpointing(name):
    module, given = build(name), inputs(name)
    expected = result_and_gradients(module, module, given)  # fails on an unused parameter
    loaded = build(name, device="meta").to_empty(device="cpu")
    loaded.load_state_dict(module.state_dict())
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loaded):
        torch.testing.assert_close(result_and_gradients(other, other, given), expected)
    recomputed = partial(checkpoint, module, use_reentrant=False)
    torch.testing.assert_close(result_and_gradients(module, recomputed, given), expected)


@every_module
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtypes(name, dtype):
    for module in (build(name, dtype=dtype), build(name).to(dtype)):
        assert {parameter.dtype for parameter in module.parameters()} == {dtype}
        y, grads = result_and_gradients(module, module, inputs(name, dtype=dtype))
        assert y.dtype == dtype
        assert all(t.isfinite().all() for t in (y, *grads))


@every_module
def test_autocast(name):
    module, given = build(name), inputs(name)
    for part in module.modules():
        if isinstance(part, nn.ExchangeAttention):
            part.ratio = 0.0  # rounding may flip a near-tie
    with torch.autocast("cpu", torch.bfloat16):
        y = module(**given)
    y.sum().backward()
    torch.testing.assert_close(y.float(), module(**given), atol=0.08, rtol=0.02)
    assert all(parameter.grad.dtype == torch.float32 for parameter in module.parameters())


@every_module
def test_meta_tensors_and_inference_mode(name):
    with torch.inference_mode():
        shape = build(name)(**inputs(name)).shape
    assert build(name, device="meta")(**inputs(name, device="meta")).shape == shape


@every_module
@pytest.mark.parametrize(("batch", "n", "m"), [(0, 9, 5), (2, 0, 0), (1, 1, 1)])
def test_empty_and_single_inputs(name, batch, n, m):
    module = build(name)
    y, grads = result_and_gradients(module, module, inputs(name, batch, n, m))
    assert len(y) == batch
    assert all(t.isfinite().all() for t in (y, *grads))


@pytest.mark.parametrize("name", ["AMTE", "HTRN"])
def test_hooks_see_every_layer(name):
    network, seen = build(name), set()
    layers = [m for m in network.modules() if type(m).__name__ in nn.__all__]
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: seen.add(module) or None)
    network(**inputs(name))
    assert seen == set(layers)


@every_module
def test_repr_names_the_sizes(name):
    assert "heads=3" in repr(build(name))


@pytest.mark.parametrize("bias", [True, False])
def test_exchange_attention_is_multihead_attention_at_ratio_0(bias):
    theirs = torch.nn.MultiheadAttention(12, 3, bias=bias, batch_first=True)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours = nn.ExchangeAttention(12, 3, ratio=0, bias=bias)
    ours.load_state_dict(theirs.state_dict())
    x, mask = torch.randn(2, 7, 12), torch.arange(7) < torch.tensor([[7], [4]])
    expected, weights = theirs(x, x, x, key_padding_mask=~mask)
    found = ours(x, torch.randn(2, 3, 12), mask, need_weights=True)
    torch.testing.assert_close(found.output[mask], expected[mask])
    torch.testing.assert_close(found.weights[mask], weights[mask])
    assert not found.exchanged.any()


def test_the_mean_leaves_padding_out():
    module, x = build("ExchangeLayer"), torch.randn(1, 9, 12)
    padded = module(x, x, torch.arange(9)[None] < 6, mean=True)
    torch.testing.assert_close(padded, module(x[:, :6], x, mean=True))


def test_the_exchanged_tokens_are_the_ones_that_changed():
    module, x, donor = nn.ExchangeAttention(12, 3, 0.4), torch.randn(2, 9, 12), torch.ones(2, 1, 12)
    output, _, exchanged = module(x, donor, need_weights=True)
    torch.testing.assert_close(
        output - module(x, 0 * donor), exchanged[..., None].expand_as(x).float()
    )
    assert exchanged.sum(1).tolist() == [3, 3]


def test_the_cross_transformers_token_ignores_the_other_queries():
    module, given = build("CrossTransformer"), inputs("CrossTransformer")
    torch.testing.assert_close(
        module(**given)[:, :1], module(None, given["source"], given["source_mask"])
    )
    torch.testing.assert_close(
        module(given["x"], given["source"])[:, :1], module(None, given["source"])
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.ExchangeAttention(10, 3), "multiple of heads"),
        (lambda: nn.ExchangeLayer(ratio=2), "ratio"),
        (lambda: nn.TransformerLayer(heads=0), "heads"),
        (lambda: nn.ShuffleInsertFusion(5, insertion="middle"), "insertion"),
        (lambda: nn.TextGuidedAlignment(scales=[4]), "scales"),
        (lambda: nn.TokenEmbedding(5)(torch.zeros(1, 2, 6)), r"frames_dim=5\), got \(1, 2, 6\)"),
    ],
)
def test_errors(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(
    "name", ["ExchangeAttention", "ExchangeLayer", "CrossModalExchange", "HyperModalExchange"]
)
@pytest.mark.parametrize("batch", [2, 40])
def test_the_mean_is_the_mean_of_the_rows(name, batch):
    module, given = build(name, dtype=torch.float64), inputs(name, batch, dtype=torch.float64)
    given = {key: x for key, x in given.items() if "mask" not in key}
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    torch.testing.assert_close(
        result_and_gradients(module, partial(module, mean=True), given),
        result_and_gradients(module, lambda **x: module(**x).mean(1, keepdim=True), given),
    )
