"""Reads CSV files as spreadsheets save them: any separator, title rows, decimal commas."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from fastmsa.errors import InputError

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
# OpenFace tells its 3-D landmarks from its 2-D ones by case alone: X_0 and x_0.
_CASED = re.compile(r"(eye_lmk_)?[XYZ]_\d+")


@dataclass
class Table:
    """Stripped cells under lower-case column names, and each row's line in the file."""

    names: list[str]
    rows: list[list[str]]
    lines: list[int]

    def position(self, name: str) -> int:
        if self.names.count(name) != 1:
            problem = "occurs twice" if name in self.names else "is missing"
            raise InputError(f"column {name!r} {problem}")
        return self.names.index(name)

    def column(self, name: str) -> list[str]:
        position = self.position(name)
        return [row[position] for row in self.rows]

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64, NaN where it is empty."""
        cells = self.column(name)
        mark = "." if any("." in cell for cell in cells) else ","
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = float(cell.replace(mark, ".").replace("−", "-") or "nan")
            except ValueError:
                raise InputError(
                    f"line {self.lines[row]}: {name} {cell[:30]!r} is not a number"
                ) from None
        return values


def read_table(path: Path, required: str) -> Table:
    """The table whose header is the first line with a column named `required`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(file)
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save it as CSV UTF-8") from None
    start, separator = _find_header(lines, required)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    table, line = Table([], [], []), start + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        table.names = _names(header)
        line = start + reader.line_num + 1
        for cells in reader:
            row = [cell.strip() for cell in cells]
            if any(row) and row != header:  # joined files repeat their header
                if any(row[len(header) :]):
                    raise InputError(
                        f"line {line} has {len(row)} cells and the header {len(header)}; "
                        f"put quotes around text that holds {separator!r}"
                    )
                table.rows.append(row + [""] * (len(header) - len(row)))
                table.lines.append(line)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} has an unmatched quote ({error})") from None
    return table


def _names(header: Sequence[str]) -> list[str]:
    return [
        cell if _CASED.fullmatch(cell) else "_".join(cell.lower().replace("-", " ").split())
        for cell in header
    ]


def _find_header(lines: list[str], required: str) -> tuple[int, str]:
    for number, line in enumerate(islice(lines, _TITLE_LINES)):
        separator = max(_SEPARATORS, key=line.count)
        if required in _names([cell.strip().strip('"') for cell in line.split(separator)]):
            return number, separator
    raise InputError(f"no header line with a column named {required!r}")
