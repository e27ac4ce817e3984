"""Opens data of any kind."""

from os import PathLike
from pathlib import Path

from fastmsa.data.columns import located
from fastmsa.data.dataset import Dataset
from fastmsa.data.frames import scratch_file
from fastmsa.data.layouts import read_pickle
from fastmsa.data.prepared import open_prepared


def load(path: str | PathLike[str]) -> Dataset:
    path = Path(path)
    with located(path):
        if path.is_dir():
            return open_prepared(path)
        return read_pickle(path, lambda *_: scratch_file())
