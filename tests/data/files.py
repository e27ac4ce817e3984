"""Small files in the layouts that fastmsa reads."""

import pickle
import wave

import numpy as np

SPLITS = ("train", "valid", "test")


def dump(path, content, protocol=4):
    path.write_bytes(pickle.dumps(content, protocol))
    return path


def sequences(lengths, width, seed=0):
    random = np.random.default_rng(seed)
    return [random.uniform(1, 2, (length, width)).astype(np.float32) for length in lengths]


def padded(clips, size, *, front=False, filler=0.0):
    result = np.zeros((len(clips), size, clips[0].shape[1])) + filler
    for row, clip in zip(result, clips, strict=True):
        start = size - len(clip) if front else 0
        row[start : start + len(clip)] = clip
    return result


def mmsa_split(**changes):
    return {
        "id": np.array(["-a_1$_$11", "-a_1$_$2", "7$_$0001"]),
        "raw_text": ["GOOD FILM", "bad", "还行"],
        "audio": padded(sequences([4, 1, 6], 5), 6),
        "vision": padded(sequences([2, 3, 9], 7), 9),
        "regression_labels": np.array([2.5, -1.0, 0.0]),
    } | changes


def mmsa(**changes):
    return {split: mmsa_split(**changes) for split in SPLITS}


def assert_frames(frames, expected):
    assert frames.values.dtype == np.float32
    assert frames.lengths.tolist() == [len(clip) for clip in expected]
    np.testing.assert_array_equal(frames.values, np.concatenate(expected))


def write_tone(path, hertz=440.0, seconds=0.5, rate=16000):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = 12000 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return path
