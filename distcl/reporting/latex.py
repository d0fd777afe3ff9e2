"""A table for a paper. It needs the booktabs and graphicx packages."""

import html
from collections.abc import Collection

from tabulate import LATEX_ESCAPE_RULES, tabulate

GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
"""pdfLaTeX has these in formulas only, under the names that HTML has for them."""
ESCAPES = str.maketrans(
    LATEX_ESCAPE_RULES
    | {"±": r"$\pm$", "–": "--", "[": "{[}", "*": "{*}", "|": r"\textbar{}", "\n": " "}
    | {html.unescape(f"&{name};"): rf"$\{name}$" for name in GREEK.split()}
)
WIDEST = 80
"""Characters in a row. A wider table is shrunk to the line."""


def table(caption: str, headings: list[str], rows: list[list[str]], bold: Collection[tuple[int, int]]) -> str:
    """`bold`: cells, by row and column."""

    def cell(row: int, column: int) -> str:
        text = rows[row][column].translate(ESCAPES)
        text = text.replace("-", "$-$") if column and text[1:2].isdigit() else text
        return rf"\textbf{{{text}}}" if (row, column) in bold else text

    cells = [[cell(row, column) for column in range(len(headings))] for row in range(len(rows))]
    sides = ["left"] + ["right"] * (len(headings) - 1)
    _, _, head, _, *body, _, _ = tabulate(cells, headings, "latex_raw", disable_numparse=True, colalign=sides).split(
        "\n"
    )
    layout = "".join(side[0] for side in sides)
    lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    if sum(2 + max(map(len, column)) for column in zip(headings, *rows)) > WIDEST:
        lines = [r"\resizebox{\linewidth}{!}{%", *lines[:-1], lines[-1] + "}"]
    title = rf"\caption{{{caption.translate(ESCAPES)}}}"
    return "\n".join([r"\begin{table}", r"\centering", title, *lines, r"\end{table}", ""])
