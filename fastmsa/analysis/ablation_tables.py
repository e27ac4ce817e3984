"""A study's results as CSV, Markdown and LaTeX."""

import csv
import io
import math
import re
from dataclasses import dataclass

from fastmsa.training.files import spreadsheet_text
from fastmsa.training.metrics import merit

_LATEX_WORDS = {"\\": "backslash", "^": "asciicircum", "~": "asciitilde", "|": "bar"}


@dataclass(frozen=True)
class StudyResults:
    """`means` and `deviations` map a variant, then a metric, to its value over the seeds."""

    split: str
    seeds: list[int]
    means: dict[str, dict[str, float]]
    deviations: dict[str, dict[str, float]]

    @property
    def metrics(self) -> list[str]:
        return list(next(iter(self.means.values())))

    @property
    def caption(self) -> str:
        return (
            f"Split: {self.split}. Mean and sample deviation over seeds "
            f"{', '.join(map(str, self.seeds))}; accuracy and F1 in per cent; "
            "epochs chosen on validation data."
        )

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        header = [spreadsheet_text(name + end) for name in self.metrics for end in ("", "_std")]
        writer.writerow(["variant", *header])
        for variant in self.means:
            sides = (self.means[variant], self.deviations[variant])
            values = [side[name] for name in self.metrics for side in sides]
            writer.writerow([variant, *("" if math.isnan(value) else value for value in values)])
        return text.getvalue()

    def markdown(self) -> str:
        header = [re.sub(r"[\\|*<>\[\]`&]", r"\\\g<0>", name) for name in self.metrics]
        rows = [["variant", *header], ["---", *["---:"] * len(header)]]
        rows += [[variant, *self._cells(variant, " ± ", "**{}**")] for variant in self.means]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{self.caption}\n"

    def latex(self) -> str:
        header = " & ".join(map(_escape_latex, ["variant", *self.metrics]))
        rows = [
            " & ".join([_escape_latex(name), *self._cells(name, r" $\pm$ ", r"\textbf{{{}}}")])
            for name in self.means
        ]
        lines = [f"% {self.caption}", rf"\begin{{tabular}}{{l{'r' * len(self.metrics)}}}"]
        lines += [r"\hline", rf"{header} \\", r"\hline", *(rf"{row} \\" for row in rows)]
        return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])

    def _cells(self, variant: str, plus_minus: str, bold: str) -> list[str]:
        """One row, with each column's best mean in bold."""
        cells = []
        for column in self.metrics:
            metric = column.rpartition("/")[2]
            mean, deviation = self.means[variant][column], self.deviations[variant][column]
            shown = [
                f"{value:.3f}" if metric in ("MAE", "Corr") else f"{100 * value:.1f}"
                for value in (mean, deviation)
                if not math.isnan(value)
            ]
            best = max(merit(metric, row[column]) for row in self.means.values())
            cell = plus_minus.join(shown) or "-"
            cells.append(bold.format(cell) if shown and merit(metric, mean) == best else cell)
        return cells


def _escape_latex(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        word = _LATEX_WORDS.get(match[0])
        return rf"\text{word}{{}}" if word else "\\" + match[0]

    return re.sub(r"[\\^~|&%$#_{}]", escape, text)
