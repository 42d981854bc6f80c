"""Parts that several reports share."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

import pplkit as pk
from pplkit.report.page import Block, Heading, Prose, Table, Text

QUIET: dict[str, Any] = {"random_seed": 1, "progressbar": False}


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 7) -> Table:
    return Table(pd.DataFrame(list(rows), columns=list(header)), digits)


def every_method(
    comparison: pk.Comparison,
    title: str = "Every method against the closed form",
    diagnostics: bool = False,
) -> list[Block]:
    """A comparison's report as one section of a longer page."""
    blocks = comparison.blocks(diagnostics)
    nested = [
        dataclasses.replace(b, level=b.level + 1) if isinstance(b, Heading) else b for b in blocks
    ]
    return [Heading(title), Text(comparison.conclusion), *nested]


def printed(rows: Iterable[Sequence[str]]) -> list[Block]:
    """Rows of (quantity, printed value, right value, cause)."""
    return [
        Heading("Where the printed solution differs"),
        Prose("If you hold this page against the worked solution, expect these differences."),
        table(["Quantity", "Printed", "Right", "Cause"], rows),
    ]


def peak_of(fit: pk.Fit) -> tuple[float, float]:
    """The mode and the information of a one-dimensional Laplace fit."""
    assert fit.gaussian
    return float(fit.gaussian.mean[0]), float(fit.gaussian.precision[0, 0])
