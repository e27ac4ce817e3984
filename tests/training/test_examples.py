import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastmsa.data import Dataset
from fastmsa.training import standardize
from fastmsa.training.hardware import Hardware
from fastmsa.training.standardize import LIMIT, Standardizer
from tests.training.helpers import dataset, splits, trainer


@given(st.integers(2, 60), st.integers(1, 40), st.sampled_from([0, 1e6]))
def test_statistics_do_not_depend_on_the_chunks(count, chunk, offset):
    values = np.random.default_rng(count).normal(offset, 5, (count, 3)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(standardize, "CHUNK_VALUES", chunk)
        fitted = Standardizer.fit(values)
    np.testing.assert_allclose(fitted.mean, values.mean(0, np.float64), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(fitted.deviation, values.std(0, np.float64), rtol=1e-8)


def test_constant_columns_and_outliers_stay_bounded():
    fitted = Standardizer.fit(np.array([[0.1, 1e-30, 3e38], [0.1, 0, -3e38]] * 99, np.float32))
    assert fitted(np.array([[3e38, -3e38, 3e38]], np.float32)).tolist() == [[0, -LIMIT, 1]]


def test_statistics_of_a_mapped_file_take_bounded_memory(tmp_path):
    values = np.memmap(tmp_path / "values", np.float32, "w+", shape=(400_000, 64))
    tracemalloc.start()
    Standardizer.fit(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 3


def test_a_batch_holds_standardised_frames_and_the_earlier_clips_text(encoder):
    data = dataset()
    subject = trainer("amte", data, text_encoder=encoder)
    inputs = subject.splits["test"]["data"].batch(np.array([3, 4])).inputs
    train, frames = data.splits["train"].audio.values, data.splits["test"].audio[4]
    expected = torch.from_numpy((frames - train.mean(0)) / train.std(0))
    torch.testing.assert_close(inputs["audio"][1][inputs["audio_mask"][1]], expected)
    assert not inputs["context_mask"][0].any()
    assert inputs["context"][1].tolist() == inputs["text"][0].tolist()


def test_data_kept_on_the_device_give_the_same_batches(encoder, monkeypatch):
    def batch():
        subject = trainer("amte", dataset(), text_encoder=encoder)
        examples = subject.splits["train"]["data"]
        return examples.streams["audio"][0].resident, examples.batch(np.array([20, 0, 7])).inputs

    nothing, streamed = batch()
    monkeypatch.setattr(Hardware, "has_room_for", lambda *_: True)
    resident, gathered = batch()
    assert nothing is None and resident is not None
    torch.testing.assert_close(gathered, streamed, rtol=0, atol=0)


def test_static_batches_have_one_shape_and_room_for_their_tokens(encoder):
    subject = trainer("amte", dataset(), text_encoder=encoder)
    examples = replace(subject.splits["train"]["data"], static=True)
    batches = [examples.batch(np.array([row])) for row in range(21)]
    assert len({tuple(value.shape for value in one.inputs.values()) for one in batches}) == 1
    for one in batches:
        assert one.capacity >= one.inputs["text_mask"].sum() + one.inputs["context_mask"].sum()


def test_evaluation_encodes_each_distinct_text_once(encoder):
    content = splits()
    content["test"]["texts"] = ["good film", "bad", "GOOD FILM"] * 3
    subject = trainer("amte", Dataset.from_arrays(**content), text_encoder=encoder)
    rows = []
    subject.model.encoder.register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0])))
    scores = subject.predict("test")["data"]
    assert sum(rows) == 2
    whole = subject.model(**subject.splits["test"]["data"].batch(np.arange(9)).inputs)
    torch.testing.assert_close(torch.from_numpy(scores), whole)


def test_a_frozen_encoder_never_runs_after_the_start(encoder):
    subject = trainer("amte", dataset(), text_encoder=encoder, freeze_encoder=True)
    fine_tuned = trainer("amte", dataset(), text_encoder=encoder)
    subject.model.encoder.register_forward_pre_hook(lambda *_: pytest.fail("encoded again"))
    np.testing.assert_allclose(subject.predict("test")["data"], fine_tuned.predict("test")["data"])
    assert np.isfinite(subject.train_epoch(1))
