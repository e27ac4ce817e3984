"""The reference operations against the definitions, written out sample by sample."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastmsa import functional
from fastmsa.functional.exchange import QUOTA_UNIT, _quota


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def exchange(x, scores, donor, ratio, mask, donor_mask):
    y = torch.where(mask[:, None], x, 0)
    candidates = [i for i in range(1, len(x)) if mask[i]]
    if candidates and donor_mask.any():
        threshold = np.quantile(scores[candidates].numpy(), ratio)
        for i in candidates:
            if scores[i] < threshold:
                y[i] += donor[donor_mask].mean(0)
    return y


def attend(q, k, v, mask):
    """The joined heads, and the weights with zeros at padding."""
    weights = q.new_zeros(*q.shape[:2], len(mask))
    weights[..., mask] = (q @ k[:, mask].mT / q.shape[-1] ** 0.5).softmax(-1)
    return (weights[..., mask] @ v[:, mask]).transpose(0, 1).flatten(1), weights


shapes = {"length": st.integers(1, 30), "other": st.integers(0, 6), "seed": st.integers(0, 999)}
ratios = st.sampled_from([0, 0.125, 0.25, 0.5, 0.875, 1])  # exact in numpy's floats too


def masks(seed, length, other):
    torch.manual_seed(seed)
    return torch.rand(3, length) < 0.8, torch.rand(3, other) < 0.6


@given(**shapes, ratio=ratios)
def test_exchange_add_is_numpys_quantile(length, other, seed, ratio):
    mask, donor_mask = masks(seed, length, other)
    x, scores, donor = normal(3, length, 4), normal(3, length).mul(3).round(), normal(3, other, 4)
    x[~mask], scores[~mask], donor[~donor_mask] = math.nan, math.nan, math.nan
    y = functional.exchange_add(x, scores, donor, ratio, mask=mask.int(), donor_mask=donor_mask)
    for i in range(3):
        expected = exchange(x[i], scores[i], donor[i], ratio, mask[i], donor_mask[i])
        torch.testing.assert_close(y[i], expected)


@given(**shapes, ratio=ratios)
def test_exchange_attention(length, other, seed, ratio):
    mask, donor_mask = masks(seed, length, other)
    mask[:, 0] = True
    (q, k, v), donor = normal(3, 3, 2, length, 5), normal(3, other, 7)
    weight, bias, residual = normal(7, 10), normal(7), normal(3, length, 7)
    options = {"out_weight": weight, "out_bias": bias, "residual": residual}
    y = functional.exchange_attention(
        q, k, v, donor, ratio, mask=mask, donor_mask=donor_mask, **options
    )
    for i in range(3):
        joined, weights = attend(q[i], k[i], v[i], mask[i])
        x, scores = joined @ weight.T + bias + residual[i], weights.mean(0)[0]
        torch.testing.assert_close(
            y[i], exchange(x, scores, donor[i], ratio, mask[i], donor_mask[i])
        )


@given(**shapes)
def test_gated_dual_attention(length, other, seed):
    mask_a, mask_v = masks(seed, length, other)
    q, audio, vision = normal(3, 2, 4, 5), normal(2, 3, 2, length, 5), normal(2, 3, 2, other, 5)
    gate = normal(3, 4, 1)
    y = functional.gated_dual_attention(q, *audio, *vision, gate, mask_a=mask_a, mask_v=mask_v)
    for i in range(3):
        from_audio, _ = attend(q[i], *audio[:, i], mask_a[i])
        from_vision, _ = attend(q[i], *vision[:, i], mask_v[i])
        torch.testing.assert_close(y[i], gate[i].sigmoid() * from_audio + from_vision)


@given(lengths=st.lists(st.integers(0, 90), min_size=1, max_size=12), spare=st.integers(0, 3))
def test_packed_attention(lengths, spare):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    qkv = normal(3, sum(lengths) + spare, 2, 4)
    qkv[:, sum(lengths) :] = math.nan
    y = functional.packed_attention(*qkv, offsets, max(lengths))
    assert (y[sum(lengths) :] == 0).all()
    for start, length in zip(offsets, lengths, strict=False):
        heads = qkv[:, start : start + length].transpose(1, 2)
        expected, _ = attend(*heads, torch.ones(length, dtype=torch.bool))
        torch.testing.assert_close(y[start : start + length].flatten(1), expected)


@settings(max_examples=500)
@given(ratio=st.fractions(0, 1, max_denominator=10_000), gaps=st.integers(0, 5000))
def test_the_quota_is_exact(ratio, gaps):
    for count in (gaps, ratio.denominator):  # the second is where a float product goes wrong
        found = math.ceil(Fraction(_quota(float(ratio)) * count, QUOTA_UNIT))
        assert found == math.ceil(ratio * count)


def test_padding_at_token_0_exchanges_nothing():
    q, mask = normal(1, 2, 6, 4), torch.arange(6)[None] > 0
    q[:, :, 0] = math.nan
    results = [
        functional.exchange_attention(q, q, q, normal(1, 2, 8), r, mask=mask) for r in (0, 0.9)
    ]
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_stream_of_padding_adds_zero_in_half_precision(dtype):
    q, nothing = normal(1, 2, 3, 4).mul(30).to(dtype), torch.zeros(1, 3)
    y = functional.gated_dual_attention(q, q, q, q, q, mask_a=nothing, mask_v=nothing)
    assert (y == 0).all()


def test_a_large_batch_exchanges_as_its_samples_do():
    tensors = [*normal(3, 9, 2, 6, 4), normal(9, 3, 8)]
    alone = [functional.exchange_attention(*[x[i : i + 1] for x in tensors]) for i in range(9)]
    torch.testing.assert_close(functional.exchange_attention(*tensors), torch.cat(alone))


@pytest.mark.parametrize("gates", [0, 1, 2])
def test_a_large_batch_of_short_sequences_equals_its_samples(gates):
    tensors = [*normal(5, 9, 2, 6, 4), *normal(gates, 9, 6)]
    alone = [functional.gated_dual_attention(*[x[i : i + 1] for x in tensors]) for i in range(9)]
    torch.testing.assert_close(functional.gated_dual_attention(*tensors), torch.cat(alone))
