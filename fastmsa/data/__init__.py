"""Data sets: every file layout in, one kind of data set out. Needs NumPy only."""

from fastmsa.data.dataset import Clips, Dataset
from fastmsa.data.frames import Frames
from fastmsa.data.loading import load

__all__ = ["Clips", "Dataset", "Frames", "load"]
