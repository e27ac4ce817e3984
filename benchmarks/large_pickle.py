"""Measures preparing and opening a generated pickle with the shapes of MOSEI's unaligned one.

    python -m benchmarks.large_pickle FOLDER [--gigabytes 13.7]

FOLDER needs room for the pickle and half as much again. Each step runs in a process of its own,
so that its peak resident memory, mapped pages included, is its own. Needs Linux or macOS.
"""

import argparse
import json
import math
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import fastmsa.data

CLIPS = {"train": 16326, "valid": 1871, "test": 4659}
# Padded length, width, type, and the median real length: about 7 s at 20 and at 15 frames a second.
COLUMNS = {
    "text": (50, 768, "float32", 22),
    "audio": (500, 74, "float64", 135),
    "vision": (500, 35, "float64", 100),
}
STEPS = ("prepare", "open", "epoch", "load")


@dataclass
class Column:
    """Pickles as an array whose data is `marker`, which `generate` replaces with the clips."""

    marker: bytes
    name: str
    lengths: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        frames, width, dtype, _ = COLUMNS[self.name]
        state = (1, (len(self.lengths), frames, width), np.dtype(dtype), False, self.marker)
        return (*np.empty(0).__reduce__()[:2], state)

    def clips(self, random: np.random.Generator) -> Iterator[np.ndarray]:
        frames, width, dtype, _ = COLUMNS[self.name]
        for length in self.lengths:
            clip = np.zeros((frames, width), dtype)
            filled = frames if self.name == "text" else length  # BERT's padded rows are not zero
            clip[:filled] = random.random((filled, width), np.float32) + 0.01
            yield clip


def clip_bytes(name: str) -> int:
    frames, width, dtype, _ = COLUMNS[name]
    return frames * width * np.dtype(dtype).itemsize


def generate(path: Path, gigabytes: float) -> None:
    """Write an ordinary protocol 4 pickle in MMSA's layout, holding one clip at a time."""
    random = np.random.default_rng(0)
    scale = gigabytes * 1e9 / sum(map(clip_bytes, COLUMNS)) / sum(CLIPS.values())
    content, columns = {}, []
    for split, full_count in CLIPS.items():
        count = math.ceil(full_count * scale)
        content[split] = entry = {
            "id": [f"{split}{row // 7}$_${row % 7}" for row in range(count)],
            "regression_labels": random.uniform(-3, 3, count),
        }
        for name, (frames, _, _, median) in COLUMNS.items():
            lengths = random.lognormal(math.log(median), 0.55, count).clip(3, frames).astype(int)
            entry[name] = Column(f"<{split} {name}>".encode(), name, lengths)
            columns.append(entry[name])
            if name == "text":
                entry["raw_text"] = [" ".join(["word"] * (length - 2)) for length in lengths]
                mask = (np.arange(frames) < lengths[:, None]).astype(np.int64)
                entry["text_bert"] = np.stack([mask, mask, 0 * mask], axis=1)
            else:
                entry[f"{name}_lengths"] = lengths.tolist()

    # Protocol 3 has no frames, whose sizes the splicing would falsify, and 4 extends it.
    rest = pickle.PROTO + b"\x04" + pickle.dumps(content, protocol=3)[2:]
    with path.open("wb") as file:
        for column in columns:
            marker = pickle.SHORT_BINBYTES + bytes([len(column.marker)]) + column.marker
            before, rest = rest.split(marker)
            size = len(column.lengths) * clip_bytes(column.name)
            file.write(before + pickle.BINBYTES8 + size.to_bytes(8, "little"))
            file.writelines(clip.tobytes() for clip in column.clips(random))
        file.write(rest)


def measure(step: str, folder: Path) -> dict[str, float]:
    source, prepared = folder / "data.pkl", folder / "prepared"
    start = time.perf_counter()
    if step == "prepare":
        fastmsa.data.prepare(source, prepared)
    else:
        dataset = fastmsa.data.load(source if step == "load" else prepared)
    if step == "epoch":  # every frame of every modality, in random order
        for clips in dataset.splits.values():
            for row in np.random.default_rng(0).permutation(len(clips)):
                for frames in clips.modalities.values():
                    frames[row].copy()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": round(seconds, 3), "peak_resident_gb": round(peak * unit / 1e9, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the files lie while it runs")
    parser.add_argument("--gigabytes", type=float, default=13.7)
    parser.add_argument("--keep", action="store_true", help="keep the files, to train on them")
    parser.add_argument("--step", choices=("generate", *STEPS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step == "generate":
        generate(options.folder / "data.pkl", options.gigabytes)
        return
    if options.step:
        print(json.dumps(measure(options.step, options.folder)))
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder, delete=not options.keep) as folder:
        command = [sys.executable, "-m", "benchmarks.large_pickle", folder, "--step"]
        subprocess.run([*command, "generate", "--gigabytes", str(options.gigabytes)], check=True)
        results: dict[str, Any] = {"pickle_gb": Path(folder, "data.pkl").stat().st_size / 1e9}
        for step in STEPS:
            results[step] = json.loads(subprocess.check_output([*command, step]))
        sizes = (path.stat().st_size for path in Path(folder, "prepared").iterdir())
        results["prepared_gb"] = sum(sizes) / 1e9
    print(json.dumps(results | ({"folder": folder} if options.keep else {}), indent=2))


if __name__ == "__main__":
    main()
