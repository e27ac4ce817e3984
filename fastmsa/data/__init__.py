"""Data sets: every file layout in, one kind of data set out. Needs no torch."""

from fastmsa.data.dataset import Clips, Dataset
from fastmsa.data.frames import Frames
from fastmsa.data.loading import load, prepare
from fastmsa.data.media import extract_clip
from fastmsa.data.summary import format_summary, summarize

__all__ = [
    "Clips",
    "Dataset",
    "Frames",
    "extract_clip",
    "format_summary",
    "load",
    "prepare",
    "summarize",
]
