import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fastmsa.data import load, prepare, stored_array
from fastmsa.data.unpickler import open_pickle
from fastmsa.errors import InputError
from tests.data.files import dump, mmsa

quick = settings(max_examples=150, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("pickles") / "data.pkl"


@quick
@given(st.data(), st.integers(0, 5))
def test_arrays_come_back_as_numpy_saved_them(path, data, protocol):
    dtypes = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.byte_string_dtypes()
    shapes = arrays.array_shapes(max_dims=3, min_side=0, max_side=9)
    array = data.draw(arrays.arrays(dtypes | st.just("U5") | st.just(bool), shapes))
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    with pytest.MonkeyPatch.context() as patch, open_pickle(dump(path, array, protocol)) as stored:
        patch.setattr(stored_array, "BLOCK_BYTES", 200)
        np.testing.assert_array_equal(np.asarray(stored), array, strict=protocol == 5)
        assert len(list(stored)) == len(array)
        for row, expected in zip(stored, array, strict=True):
            np.testing.assert_array_equal(row, expected)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_scalars_objects_and_long_text(path, protocol):
    objects = np.asfortranarray(np.array([["a", 1], [None, 2.5]], object))
    content = [np.float32(1.5), np.str_("é" * 300), np.str_(""), "é" * 300, objects]
    with open_pickle(dump(path, content, protocol)) as stored:
        assert stored[:4] == content[:4]
        assert np.asarray(stored[4]).tolist() == objects.tolist()


class Forged:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", range(6))
def test_code_is_refused_and_does_not_run(tmp_path, protocol):
    witness = tmp_path / "ran"
    code = Forged(exec, (f"open({str(witness)!r}, 'w')",))
    content = mmsa(extra=np.array([code], object))
    with pytest.raises(InputError, match=r"asks for '.*exec'"):
        load(dump(tmp_path / "data.pkl", content, protocol))
    assert not witness.exists()


def forged_array(shape, dtype, data):
    return Forged(*np.empty(0).__reduce__()[:2], (1, shape, dtype, False, data))


@pytest.mark.parametrize(
    "forged",
    [
        Forged(np.ndarray, ((1,), np.dtype(object), b"A" * 8)),
        forged_array((1,), np.dtype(object), b"A" * 8),
        forged_array((1000,), np.dtype(object), [1]),
        forged_array((1000,), np.dtype(float), b"A" * 8),
        forged_array((-1,), np.dtype(float), b"A" * 8),
        forged_array((10**12, 0), np.dtype(float), b""),
        forged_array((10**12,), np.dtype("S"), b""),
        Forged(np.float64(0).__reduce__()[0], (np.dtype(object), b"A" * 8)),
    ],
)
def test_forged_arrays_are_refused(path, forged):
    with pytest.raises(InputError, match="damaged"):
        load(dump(path, {"train": {"audio": forged}}))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_cut_anywhere_is_called_truncation(path, protocol):
    whole = pickle.dumps(mmsa(), protocol)
    for size in [*range(1, len(whole), 61), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="truncated"):
            load(path)


@quick
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_damage_never_gives_another_exception(path, changes):
    data = bytearray(pickle.dumps({"train": mmsa()["train"] | {"vision": None}}))
    for position, value in changes:
        data[position % len(data)] = value
    path.write_bytes(data)
    try:
        assert load(path).splits
    except InputError as error:
        assert len(str(error).splitlines()) == 1


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, list])
def test_preparing_holds_a_fraction_of_the_file(tmp_path, monkeypatch, protocol, form):
    monkeypatch.setattr(stored_array, "BLOCK_BYTES", 1 << 20)
    audio = np.random.default_rng(0).random((1500, 50, 40))
    source = dump(tmp_path / "data.pkl", {"train": {"audio": form(audio)}}, protocol)
    tracemalloc.start()
    try:
        dataset = prepare(source, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < audio.nbytes / 3
    expected = audio.reshape(-1, 40).astype(np.float32)
    np.testing.assert_array_equal(dataset.splits["train"].audio.values, expected)
