"""With the same weights, our networks equal the ones printed in the papers, in fp64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastmsa
from benchmarks import shapes
from benchmarks.plain.weights import plain_equal

DIMS = {"text": 6, "context": 6, "audio": 3, "vision": 4}
SMALL = {"width": 8, "heads": 2, "head_dim": 5}
VARIANTS = {
    "amte": (fastmsa.AMTE, {}),
    "amte to the letter": (fastmsa.AMTE, {"residual": False, "ratio": 0.5, "depth": 2}),
    "htrn": (fastmsa.HTRN, {}),
    "htrn cut short": (fastmsa.HTRN, {"max_frames": 7, "interval": 3, "tokens": 4}),
}


def build(kind, *dims, **settings):
    torch.manual_seed(0)
    network = kind(*dims, backend="reference", **settings).double()
    with torch.no_grad():  # weights that start at 0 or 1 would hide a mix-up
        for parameter in network.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter) * parameter.shape[-1] ** -0.5)
    return network


def run(network, inputs):
    inputs = {
        name: value.double().clone().requires_grad_() if value.is_floating_point() else value
        for name, value in inputs.items()
    }
    scores = network(**inputs)
    scores.backward(torch.linspace(1, 2, len(scores)).double())
    return scores, {name: value.grad for name, value in inputs.items() if value.requires_grad}


def assert_equal(network, inputs, sdpa):
    close = {"rtol": 1e-9, "atol": 1e-11}
    plain = plain_equal(network, sdpa)
    torch.testing.assert_close(run(network, inputs), run(plain, inputs), **close)

    # The mapping only moves weights about, so it moves our gradients to the plain layout too.
    gradients = copy.deepcopy(network)
    gradients.load_state_dict({name: value.grad for name, value in network.named_parameters()})
    expected = {name: value.grad for name, value in plain.named_parameters()}
    torch.testing.assert_close(dict(plain_equal(gradients).state_dict()), expected, **close)


def masked_inputs(network, masks):
    """Random frames with NaN under the padding."""
    inputs = {}
    for name, mask in masks.items():
        if name != "context" or network.uses_context:
            inputs[name] = torch.randn(*mask.shape, DIMS[name]).where(mask[..., None], torch.nan)
            inputs[f"{name}_mask"] = mask
    return inputs


@pytest.mark.parametrize("sdpa", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kind_of_padding(variant, sdpa):
    kind, settings = VARIANTS[variant]
    network = build(kind, 6, 3, 4, **SMALL, **settings)
    steps = torch.arange(70)
    clips = [steps >= 0, steps < 0, steps < 1, steps < 5, steps < 9, steps >= 58, steps % 7 > 0]
    clips = torch.stack([*clips, (steps > 20) & (steps < 36)])
    masks = {name: clips.roll(shift, 0) for shift, name in enumerate(DIMS)}
    masks = {name: torch.cat([mask, clips[1:2]]) for name, mask in masks.items()}  # nothing at all
    assert_equal(network, masked_inputs(network, masks), sdpa)


@pytest.mark.parametrize("kind", [fastmsa.AMTE, fastmsa.HTRN])
@given(
    batch=st.integers(1, 4),
    lengths=st.tuples(*[st.integers(0, 24)] * 4),
    density=st.floats(0, 1),
    seed=st.integers(0, 1000),
)
def test_any_mask(kind, batch, lengths, density, seed):
    network = build(kind, 6, 3, 4, **SMALL)
    torch.manual_seed(seed)
    masks = {
        name: torch.rand(batch, length) < density
        for name, length in zip(DIMS, lengths, strict=True)
    }
    assert_equal(network, masked_inputs(network, masks), sdpa=False)


@pytest.mark.parametrize("kind", [fastmsa.AMTE, fastmsa.HTRN])
def test_the_papers_sizes(kind):
    network = build(kind, 768, 5, 20)
    assert_equal(network, shapes.network_inputs("mosi", 3, network.uses_context), sdpa=False)


def test_plain_htrn_has_the_papers_size():
    """Its Table 6 says 2.51 M, which includes 0.03 M of learned positions."""
    plain = plain_equal(fastmsa.HTRN(768, 5, 20))
    assert round(sum(weight.numel() for weight in plain.parameters()) / 1e6, 2) == 2.47
