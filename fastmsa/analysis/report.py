"""`fastmsa.report`: a finished run as one self-contained page."""

import os
from importlib.util import find_spec
from pathlib import Path

from fastmsa.errors import InputError
from fastmsa.training import files
from fastmsa.training.sources import Data


def report(
    run: str | os.PathLike[str],
    data: Data | None = None,
    *,
    split: str | None = None,
    source: str | None = None,
    device: str = "auto",
) -> Path:
    """Write `run/report.html` and return its path. The arguments are `examine`'s.

    A joint run gets a part for each data set, unless `source` names one.
    """
    if missing := [name for name in ("captum", "matplotlib", "sklearn") if not find_spec(name)]:
        raise InputError(
            f"reports need {', '.join(missing)}: in fastmsa's clone, run pip install '.[report]'"
        )
    from fastmsa.analysis.findings import examine, finished_run
    from fastmsa.analysis.report_page import render

    folder = finished_run(run)
    every = [entry["name"] for entry in folder.record()["data"]]
    sources = every if source is None and data is None else [source]
    parts = [examine(run, data, split=split, source=name, device=device) for name in sources]
    page = folder.path / "report.html"
    files.write_text(page, render(parts))
    return page
