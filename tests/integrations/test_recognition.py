"""A layer that only looks like ALMT's is left alone, before and after patching."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from examples.almt_stand_in import CrossStack, Heads, HyperHeads, Stack
from fastmsa.integrations.patching import patch
from tests.integrations.helpers import (
    WIDTH,
    FirstRows,
    assert_same,
    frames,
    patched_copy,
    stack,
    stand_in,
    work,
)


class Rescaled(Heads):
    def forward(self, q, k, v):
        return super().forward(q * 1.001, k, v)


class ScaledInTraining(Heads):
    def forward(self, q, k, v):
        return super().forward(q, k, v * 2 if self.training else v)


class GradientStopped(Heads):
    def forward(self, q, k, v):
        return super().forward(q, k.detach(), v)


class Clamped(Heads):
    def forward(self, q, k, v):
        return super().forward(q, k, v).clamp(-1000, 1000)


class Windowed(Heads):
    def forward(self, q, k, v):
        return super().forward(q, k[:, :30], v[:, :30])


class CoolerWhenLong(Heads):
    def forward(self, q, k, v):
        return super().forward(self.cool(q), k, v)

    def cool(self, q):
        heads = q.shape[1]  # a local with a setting's name
        return q / 2 if heads > 30 else q


class CappedTemperature(Heads):
    def forward(self, q, k, v):
        return super().forward(q * min(1, 30 / k.shape[1]), k, v)


class RarelySkipped(Heads):
    def forward(self, q, k, v):
        return super().forward(q, k, v) * (random.random() > 1e-9)


class Recording(Heads):
    def forward(self, q, k, v):
        self.last_shape = tuple(q.shape)
        return super().forward(q, k, v)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class AlwaysDropping(nn.Dropout):
    def forward(self, x):
        return nn.functional.dropout(x, self.p, training=True)


class PostNorm(Stack):
    def forward(self, x):
        for attention, mlp in self.layers:
            x = x + attention(x, x, x)
            x = mlp.norm(x + mlp.fn(x))
        return x


class Masked(Stack):
    def forward(self, x, mask=None):
        for attention, mlp in self.layers:
            x = x + attention(x, x, x if mask is None else x * mask)
            x = x + mlp(x)
        return x


class Swapped(CrossStack):
    def forward(self, x, source):
        for attention, mlp in self.layers:
            x = x + attention(x, source, source)
            x = x + mlp(x)
        return x


def becomes(path, cls):
    return lambda encoder: setattr(encoder.get_submodule(path), "__class__", cls)


def assign(path, name, value):
    return lambda encoder: setattr(encoder.get_submodule(path), name, copy.deepcopy(value))


HEADS, MLP = "layers.0.0.fn", "layers.0.1.fn"
CHANGES = {
    "scale": (becomes(HEADS, Rescaled), "something else in evaluation"),
    "training": (becomes(HEADS, ScaledInTraining), "something else in training"),
    "gradient": (becomes(HEADS, GradientStopped), "gradient"),
    "clamp": (becomes(HEADS, Clamped), "uses clamp"),
    "window": (becomes(HEADS, Windowed), "uses __getitem__"),
    "branch": (becomes(HEADS, CoolerWhenLong), "branch that depends on heads"),
    "cap": (becomes(HEADS, CappedTemperature), "uses min"),
    "chance": (becomes(HEADS, RarelySkipped), "uses random"),
    "side effect": (becomes(HEADS, Recording), "stores a value"),
    "linear subclass": (becomes(f"{HEADS}.to_v", Doubled), "to_v is not a plain Linear"),
    "wrapped linear": (
        lambda encoder: encoder.get_submodule(HEADS).add_module(
            "to_q", nn.Sequential(encoder.get_submodule(HEADS).to_q, nn.Tanh())
        ),
        "to_q is not a plain Linear",
    ),
    "dropout in evaluation": (assign(f"{HEADS}.to_out", "1", AlwaysDropping()), "in evaluation"),
    "one module twice": (lambda e: e.get_submodule(MLP).append(e.get_submodule(MLP)[1]), "else"),
    "relu": (assign(MLP, "1", nn.ReLU()), "something else"),
    "tanh gelu": (assign(f"{MLP}.1", "approximate", "tanh"), "something else"),
    "eps": (assign("layers.0.0.norm_k", "eps", 0.1), "eps"),
    "bias": (assign(f"{HEADS}.to_q", "bias", nn.Parameter(torch.ones(12).double())), "has a bias"),
    "no output map": (assign(HEADS, "to_out", nn.AdaptiveAvgPool1d(WIDTH)), "not laid out"),
    "hook": (
        lambda encoder: encoder.get_submodule(MLP).register_forward_hook(lambda m, x, y: -y),
        "has a hook",
    ),
    "instance forward": (assign(f"{MLP}.1", "forward", torch.tanh), "replaced forward"),
    "pruning": (
        lambda encoder: prune.l1_unstructured(encoder.get_submodule(f"{MLP}.0"), "weight", 0.5),
        "has a hook",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_lookalike_is_left_with_a_reason(name):
    change, reason = CHANGES[name]
    model = FirstRows(stack())
    change(model.encoder)
    summary = patch(model)
    assert not summary.replaced
    assert reason in summary.left["encoder"]
    assert (type(model), type(model.encoder)) == (FirstRows, Stack)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching_takes_effect(name):
    plain = FirstRows(stack())
    fast, _ = patched_copy(plain)
    for model in (fast, plain):
        CHANGES[name][0](model.encoder)
    x = frames()
    assert_same(fast, plain, x)
    assert work(fast, x) == work(plain, x)


@pytest.mark.parametrize("cls", [PostNorm, Swapped])
def test_another_wiring_is_left(cls):
    assert "something else" in patch(stack(cls)).left[""]


class RawResidual(nn.Module):
    def forward(self, text, audio, vision, state):
        shifted = self.fn(self.norm1(text), self.norm2(audio), self.norm3(vision), state)
        return shifted + 0 * self.norm4(state)


def test_one_odd_layer_leaves_the_others_patched():
    plain = stand_in()
    plain.hyper[1].__class__ = RawResidual
    fast, summary = patched_copy(plain)
    assert "something else" in summary.left["hyper.1"]
    assert len(summary.replaced) == 7
    assert_same(fast, plain, *plain.random_inputs(2))


def test_code_replaced_after_patching_takes_effect(monkeypatch):
    plain = stand_in()
    fast, _ = patched_copy(plain)
    monkeypatch.setattr(HyperHeads, "forward", lambda self, text, audio, vision, state: audio)
    assert_same(fast, plain, *plain.random_inputs(2))
    assert_same(copy.deepcopy(fast), plain, *plain.random_inputs(2))


def test_active_dropout_draws_the_same_numbers():
    plain, x = FirstRows(stack()), frames()
    plain.encoder.get_submodule(HEADS).to_out[1].p = 0.5
    fast, summary = patched_copy(plain)
    assert "in evaluation only" in summary.replaced["encoder"]
    assert_same(fast, plain, x)
    assert_same(fast.eval(), plain.eval(), x)
    assert work(fast, x) < work(plain, x) / 4


def test_calls_that_were_not_tried_run_the_original_code():
    plain, x = stack(Masked), frames()
    fast, summary = patched_copy(plain)
    assert summary.replaced
    assert_same(fast, plain, x, frames())
    assert fast(x[:0]).shape == (0, 40, WIDTH)
    with pytest.raises(TypeError, match="unknown"):
        fast(x, unknown=1)
    plain = stack(CrossStack)
    assert_same(patched_copy(plain)[0], plain, frames(batch=1), frames(3))  # it broadcasts


def test_keywords_and_every_layers_result():
    plain, x = stack(depth=2), frames()
    fast, _ = patched_copy(plain)
    torch.testing.assert_close(fast(every_layer=True, x=x), plain(x, True))


def test_global_hooks_see_every_module():
    plain, x = FirstRows(stack()), frames()
    fast, _ = patched_copy(plain)
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: y + 1):
        assert_same(fast, plain, x)
