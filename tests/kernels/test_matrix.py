"""A slice of the compile matrix that reaches every GPU."""

import pytest

from tests.kernels.helpers import interpreter_only

pytestmark = interpreter_only  # with a GPU, the other tests compile what they run
matrix = pytest.importorskip("tests.kernels.matrix")


def test_the_models_launches_fit_and_use_tensor_cores_without_spilling():
    cells = [("amte", 90, "bf16"), ("htrn", 86, "bf16"), ("operations-10x128", 89, "fp32")]
    cells += [("htrn-sims-1024", 120, "bf16"), *[("encoder", gpu, "bf16") for gpu in (80, 89, 120)]]
    results = matrix.build(cells, matrix.FOLDER / "slice")
    print(*matrix.table(results), sep="\n")
    assert all(any(row.multiplies for row in rows) for rows in results.values())
    assert not list(matrix.faults(results))


def test_a_new_length_compiles_nothing():
    names = "operations-10x16", "short-lengths", "operations-4096x64", "long-lengths"
    results = matrix.build([(name, 90, "bf16") for name in names], matrix.FOLDER / "lengths")
    one_short, many_short, one_long, many_long = map(len, results.values())
    assert (many_short, many_long) == (one_short, one_long)
