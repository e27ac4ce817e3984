"""The kernels inside both full models, text encoder included."""

import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import fastmsa
from fastmsa.diagnosis import error_ratio
from tests.kernels.helpers import DEVICE, holes, launches, normal, poison
from tests.kernels.workloads import DIMS, network_inputs

both_models = pytest.mark.parametrize("name", ["AMTE", "HTRN"])
KERNELS = {
    f"{name}_kernel"
    for name in (
        *("projection", "reduction", "arrange_forward", "arrange_backward"),
        *("attention_forward", "attention_backward", "add_norm", "add_norm_backward"),
    )
}


@pytest.fixture(scope="module")
def encoder_folder(tmp_path_factory):
    """A BERT with random weights: a machine with a GPU may have no network."""
    folder = tmp_path_factory.mktemp("encoder")
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes, **no_dropout)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def full_model(name, folder, backend, **settings):
    torch.manual_seed(0)
    network = getattr(fastmsa, name)(64, 5, 20, backend=backend, **settings)
    for parameter in network.parameters():  # zeros and ones would hide faults
        parameter.data += 0.02 * torch.randn_like(parameter)
    return fastmsa.SentimentModel(network, fastmsa.TextEncoder(folder, backend=backend)).to(DEVICE)


def clips(name, batch=2):
    inputs = {}
    for key in ("text", "context") if name == "AMTE" else ("text",):
        inputs[key] = torch.randint(1, 50, (batch, 12), device=DEVICE)
        inputs[f"{key}_mask"] = holes(batch, 12)
    for key, length, width in (("audio", 20, 5), ("vision", 9, 20)):
        inputs[f"{key}_mask"] = holes(batch, length)
        inputs[key] = poison(normal(batch, length, width), inputs[f"{key}_mask"])
    return inputs, normal(batch)


def scores_and_gradients(model, inputs, labels, dtype):
    if dtype == torch.float64:
        model = copy.deepcopy(model).double()
        inputs = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
        scores = model(**inputs)
    names, parameters = zip(*model.named_parameters(), strict=True)
    grads = torch.autograd.grad((scores - labels).square().mean(), parameters)
    return {"scores": scores.detach(), **dict(zip(names, grads, strict=True))}


@both_models
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_every_parameters_gradient(name, dtype, encoder_folder):
    # In bf16 rounding flips near-ties, so values are compared with nothing exchanged.
    settings = {"ratio": 0.0} if (name, dtype) == ("AMTE", torch.bfloat16) else {}
    kernels, reference = [
        full_model(name, encoder_folder, b, **settings) for b in ("triton", "reference")
    ]
    batch = clips(name)
    with launches() as names:
        usual = scores_and_gradients(reference, *batch, dtype)
        exact = scores_and_gradients(reference, *batch, torch.float64)
        assert not names
        found = scores_and_gradients(kernels, *batch, dtype)
    assert set(names) >= KERNELS
    for key, value in exact.items():
        # Scaled, so that small gradients are not lost in the band. A key's bias has none at all.
        scale = 1 if key.endswith("key.bias") else value.abs().max().clamp(min=1e-30)
        triple = found[key] / scale, usual[key] / scale, value / scale
        assert error_ratio(*triple, dtype) <= 1, key


@both_models
def test_loss_curves_agree(name, encoder_folder):
    inputs, labels = clips(name)
    curves = []
    for backend in ("triton", "reference"):
        model = full_model(name, encoder_folder, backend, width=32, heads=2, head_dim=16)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-4), []
        for _ in range(4):
            losses.append((model(**inputs) - labels).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append(torch.stack(losses).detach())
    torch.testing.assert_close(*curves, rtol=1e-4, atol=1e-6)
    assert curves[0][-1] < 0.95 * curves[0][0]


class TorchLaunches(TorchDispatchMode):
    """Lists torch's own operations that run a kernel: all but views and bare allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.__name__
        if not function.is_view and "empty" not in name and "_unsafe_view" not in name:
            self.names.append(name)
        return function(*arguments, **(options or {}))


@both_models
def test_a_step_takes_at_most_150_launches(name):
    network = getattr(fastmsa, name)(*DIMS["mosi"], backend="triton", device=DEVICE)
    inputs, labels = network_inputs(name, DIMS["mosi"], 64, (50, 375, 500), DEVICE), normal(64)
    for _ in range(2):  # the first step also builds the table of positions
        network.zero_grad()
        for x in inputs.values():
            x.grad = None
        with launches(run=False) as ours, TorchLaunches() as theirs:
            with torch.autocast(DEVICE, torch.bfloat16):
                scores = network(**inputs)
            torch.nn.functional.mse_loss(scores, labels).backward()
    print(f"{name}: {len(ours)} Triton launches and {len(theirs.names)} of torch's")
    assert len(ours) + len(theirs.names) <= 150
    assert not [name for name in theirs.names if name.startswith(("sort", "nonzero", "_local"))]
