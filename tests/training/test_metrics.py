import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastmsa.errors import InputError
from fastmsa.training.metrics import compute_metrics, summarise


def test_mosi_scale_gives_mmsa_values():
    scores = compute_metrics(
        [-3, -1.5, -0.5, 0, 0, 0.5, 1.5, 2.5, 1, -1],
        [-3.5, -2.4, 0, 0, -0.1, 0.4, 2.5, 1.6, 0, 0.3],
    )
    expected = {"Has0_acc_2": 0.7, "Has0_F1_score": 0.6901, "Non0_acc_2": 0.75}
    expected |= {"Non0_F1_score": 0.75, "Mult_acc_5": 0.8, "Mult_acc_7": 0.8}
    assert scores == pytest.approx(expected | {"MAE": 0.63, "Corr": 0.8865}, abs=5e-5)


def test_sims_scale_gives_mmsa_values():
    scores = compute_metrics(
        [-1, -0.8, -0.6, -0.2, 0, 0, 0.2, 0.6, 0.8, 1],
        [-1.3, -0.7, -0.7, -0.1, 0, 0.1, 0.1, 0.7, 0.7, 1.2],
        "sims",
    )
    expected = {"Mult_acc_2": 0.9, "Mult_acc_3": 0.9, "Mult_acc_5": 0.7, "F1_score": 0.901}
    assert scores == pytest.approx(expected | {"MAE": 0.07, "Corr": 0.9915}, abs=5e-5)
    assert compute_metrics([0, -0.8, 1], [0.1, -0.7, 0.9], "sims")["Mult_acc_5"] == 1


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3)), min_size=1, max_size=30))
def test_f1_is_weighted_by_the_true_classes(pairs):
    f1_score = pytest.importorskip("sklearn.metrics").f1_score
    labels, predictions = np.array(pairs).T
    expected = f1_score(labels >= 0, predictions >= 0, average="weighted", zero_division=0)
    assert compute_metrics(labels, predictions)["Has0_F1_score"] == pytest.approx(expected)


def test_a_nan_prediction_is_an_error_and_an_undefined_metric_is_nan():
    with pytest.raises(InputError, match="1 of the predictions"):
        compute_metrics([1, 2], [1, math.nan])
    scores = compute_metrics([0, 0], [1, 1])
    assert math.isnan(scores["Corr"]) and math.isnan(scores["Non0_acc_2"])


def test_seeds_are_summarised_with_the_sample_deviation():
    runs = [{"test": {"MAE": value}} for value in (1, 2, 3)]
    assert summarise(runs) == ({"test": {"MAE": 2}}, {"test": {"MAE": 1}})
