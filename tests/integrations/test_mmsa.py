from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmsa.data.padding import clean_clip, nonzero_span
from fastmsa.errors import InputError
from fastmsa.integrations.mmsa import AMTE, HTRN, real_frames

ARGS = {
    "feature_dims": [768, 5, 20],
    "use_bert": True,
    "use_finetune": True,
    "pretrained": "google/bert_uncased_L-2_H-128_A-2",
    "train_mode": "regression",
    "fastmsa": {"width": 16, "heads": 2, "head_dim": 8},
}


def batch():
    """As MMSA's loader gives it: float32 throughout, padded with zeros."""
    torch.manual_seed(0)
    ids = torch.tensor([[101, 2204, 3185, 102, 0, 0], [101, 2919, 102, 0, 0, 0]])
    text = torch.stack([ids, ids > 0, torch.zeros_like(ids)], 1).float()
    audio, video = torch.randn(2, 9, 5), torch.randn(2, 7, 20)
    audio[1, 4:], video[1, :2] = 0, 0
    return text, audio, video


@pytest.mark.parametrize("cls", [AMTE, HTRN])
def test_padding_and_bad_values_do_not_reach_scores_or_gradients(cls):
    model, (text, audio, video) = cls(ARGS).eval(), batch()
    audio[0, 2, 0], video[0, 1, 3] = torch.nan, torch.inf
    scores = model(text, audio, video)
    assert scores.shape == (2, 1)
    alone = model(text[1:, :, :3], audio[1:, :4], video[1:, 2:])
    torch.testing.assert_close(scores[1:], alone)
    scores.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_a_frozen_encoder_and_a_namespace():
    model = HTRN(SimpleNamespace(**ARGS | {"use_finetune": False}), cross_depth=1)
    assert all(name.startswith("network.") for name in model.model.trainable())
    assert len(model.model.network.cross.layers) == 1


def test_text_features_need_no_encoder():
    model, (_, audio, video) = AMTE(ARGS | {"use_bert": False}).eval(), batch()
    text = torch.randn(2, 6, 768)
    expected = model.model.network(text[:1], audio[:1], video[:1])
    torch.testing.assert_close(model(text, audio, video)[0], expected)


def test_wrong_text_is_refused():
    model, (text, audio, video) = HTRN(ARGS), batch()
    with pytest.raises(InputError, match=r"text_bert, \(B, 3, L\)"):
        model(torch.randn(2, 6, 768), audio, video)
    text[:, 0, 0] = 0  # RoBERTa's first token
    with pytest.raises(InputError, match="not made by the tokenizer"):
        model(text, audio, video)


@pytest.mark.parametrize(
    "change", [{"feature_dims": [768]}, {"pretrained": None}, {"train_mode": "classification"}]
)
def test_wrong_args_are_named(change):
    with pytest.raises(InputError, match=f"args.{next(iter(change))}"):
        HTRN(ARGS | change)


@given(st.lists(st.sampled_from([0.0, 1.0, np.nan, -np.inf]), max_size=8))
def test_real_frames_are_those_that_the_file_readers_keep(values):
    clip = np.array(values, np.float32).reshape(-1, 1)
    cleaned, _ = clean_clip(clip)
    frames, mask = real_frames(torch.from_numpy(clip)[None])
    np.testing.assert_array_equal(frames[mask], cleaned[nonzero_span(cleaned)])
