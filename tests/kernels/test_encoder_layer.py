"""The fused BERT layer against Hugging Face's own modules."""

import copy

import pytest
import torch
import transformers
from torch import nn

from fastmsa.diagnosis import error_ratio
from fastmsa.models.bert_layers import run_layers
from tests.kernels.helpers import DEVICE, every_dtype, launches, normal

pytestmark = pytest.mark.usefixtures("gpu_tiles")
OFFSETS, ROWS, WIDTH = [0, 3, 3, 21], 41, 24  # an empty text, and spare rows past the last


def make_layers(count=2, **settings):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "intermediate_size": 40}
    config = transformers.BertConfig(vocab_size=2, num_hidden_layers=count, **sizes, **settings)
    layers = transformers.BertModel(config).encoder.layer
    for parameter in layers.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return layers.to(DEVICE).eval()


def real_rows(layers, x, backend):
    offsets = torch.tensor(OFFSETS, device=DEVICE)
    return run_layers(layers, x, offsets, 18, backend)[: OFFSETS[-1]]


def results(layers, x, upstream, backend, dtype, autocast):
    stored = torch.float32 if autocast else dtype
    layers, x = copy.deepcopy(layers).to(stored), x.to(stored).requires_grad_()
    with torch.autocast(DEVICE, dtype if autocast else torch.bfloat16, enabled=autocast):
        y = real_rows(layers, x, backend)
    leaves = [x, *[p for p in layers.parameters() if p.requires_grad]]
    return [y, *torch.autograd.grad(y, leaves, upstream.to(y))]


def assert_layers_match(layers, dtype, autocast):
    given = layers, normal(ROWS, WIDTH), normal(OFFSETS[-1], WIDTH)
    with launches() as names:
        found = results(*given, "triton", dtype, autocast)
    usual = results(*given, "reference", dtype, autocast)
    exact = results(*given, "reference", torch.float64, False)
    for triple in zip(found, usual, exact, strict=True):
        assert triple[0].dtype == triple[1].dtype
        assert error_ratio(*[t.detach() for t in triple], dtype) <= 1
    return "add_norm_kernel" in names


@every_dtype
def test_results_and_gradients(dtype):
    assert assert_layers_match(make_layers(), dtype, autocast=dtype != torch.float32)


def test_weights_in_bfloat16():
    assert assert_layers_match(make_layers(1).bfloat16(), torch.bfloat16, autocast=False)


def test_a_frozen_layer_passes_gradients_on():
    layers = make_layers()
    layers[0].requires_grad_(False)
    layers[1].output.dense.requires_grad_(False)
    assert assert_layers_match(layers, torch.float32, autocast=False)


def test_backward_drops_what_forward_dropped():
    layers = make_layers(1, hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3).train()
    x, direction, upstream = normal(ROWS, WIDTH), normal(ROWS, WIDTH), normal(OFFSETS[-1], WIDTH)

    def loss(x, seed=0):
        torch.manual_seed(seed)
        return (real_rows(layers, x, "triton").double() * upstream).sum()

    (grad,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    slope = (loss(x + 1e-3 * direction) - loss(x - 1e-3 * direction)) / 2e-3
    assert slope.item() == pytest.approx((grad * direction).sum().item(), rel=2e-3, abs=1e-2)
    assert loss(x) != loss(x, seed=1)


@pytest.mark.parametrize("rate", [0.25, 1.0])
def test_dropout_keeps_its_rate_and_the_mean(rate):
    from fastmsa.kernels.add_norm import AddNorm

    ones = torch.ones(40, 500, device=DEVICE)
    total, y, narrow = torch.empty(3, *ones.shape, device=DEVICE)
    seed = torch.tensor([7], device=DEVICE)
    AddNorm(ones[0], ones[0], 1e-5, rate, seed, total).forward(ones, ones * 0, y, narrow)
    kept = total != 0
    assert kept.float().mean().item() == pytest.approx(1 - rate, abs=0.01)
    torch.testing.assert_close(total * (1 - rate), kept.float())
    for neighbours in (kept[1:] & kept[:-1], kept[:, 1:] & kept[:, :-1]):
        assert neighbours.float().mean().item() == pytest.approx((1 - rate) ** 2, abs=0.02)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("change", ["hook", "subclass", "wrapper", "no bias", "relu", "gelu_new"])
def test_a_changed_layer_runs_through_its_modules(change):
    layers = make_layers(1, hidden_act=change if change in ("relu", "gelu_new") else "gelu")
    attention = layers[0].attention.self
    if change == "hook":
        attention.value.register_forward_hook(lambda module, inputs, y: 2 * y)
    elif change == "subclass":
        attention.value.__class__ = Doubled
    elif change == "wrapper":
        attention.value = nn.Sequential(attention.value, nn.Linear(WIDTH, WIDTH, device=DEVICE))
    elif change == "no bias":
        attention.value.bias = None
    assert not assert_layers_match(layers, torch.float32, autocast=False)


def test_it_compiles_as_one_graph():
    layers, x = make_layers(1), normal(ROWS, WIDTH).requires_grad_()
    compiled = torch.compile(real_rows, backend="aot_eager", fullgraph=True)
    found, expected = [
        torch.autograd.grad(run(layers, x, "triton").square().sum(), [x, *layers.parameters()])
        for run in (compiled, real_rows)
    ]
    torch.testing.assert_close(found, expected)
