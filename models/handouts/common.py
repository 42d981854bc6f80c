"""Parts that several reports share."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import pplkit as pk
from pplkit.report import figures
from pplkit.report.page import Block, Code, Figure, Heading, Prose, Table, Text

from ..data import Array

_LISTED = 12
QUIET: dict[str, Any] = {"random_seed": 1, "progressbar": False}


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 7) -> Table:
    return Table(pd.DataFrame(list(rows), columns=list(header)), digits)


def listed(y: Array) -> str:
    """The data in words: each value if they are few."""
    if y.size > _LISTED:
        return f"{y.size:,} values from {y.min():.4g} to {y.max():.4g}"
    return ", ".join(f"{value:g}" for value in y)


def model_code(factory: Callable[..., Any], **settings: float) -> Code:
    """The factory's own source, without its checks of the input."""
    body = textwrap.dedent(inspect.getsource(factory).rpartition('"""\n')[2]).splitlines()
    kept = [line for line in body if not line.startswith(("y = ", "require_", "return "))]
    values = [f"{name} = {value:g}" for name, value in settings.items()]
    return Code("\n".join([*values, *kept]), "python")


def prior_and_posterior(panels: Mapping[str, tuple[Any, Any]], caption: str) -> Figure:
    """For each label, the prior as SciPy gives it and the posterior."""
    figure, axes = figures.panels(len(panels), 2.6)
    for ax, (label, (prior, posterior)) in zip(axes, panels.items(), strict=True):
        ends = [*figures.span(prior, 0.01), *figures.span(posterior)]
        x = figures.grid(min(ends), max(ends), discrete=False)
        ax.fill_between(x, posterior.pdf(x), color="0.85", linewidth=0, label="posterior")
        ax.plot(x, prior.pdf(x), "--", color="0.3", label="prior")
        ax.set(xlabel=label, ylim=(0, None))
    axes[0].set_ylabel("density")
    figures.legend(figure)
    return Figure(figure, caption)


def appendix(
    comparison: pk.Comparison,
    scales: tuple[str, str],
    title: str = "Appendix: every method against the closed form",
    diagnostics: bool = False,
) -> list[Block]:
    """A comparison's report. `scales` name the unconstrained scale and the natural one."""
    names = {"laplace": f"Laplace ({scales[0]})", "laplace_natural": f"Laplace ({scales[1]})"}
    rows = comparison.table
    if scales[0] == scales[1]:  # they are then one method
        rows = rows[rows.method != "laplace_natural"]
    fits = {names.get(k, k): fit for k, fit in comparison.fits.items() if k in set(rows.method)}
    named = replace(comparison, table=rows.assign(method=rows.method.replace(names)), fits=fits)
    nested = [
        replace(block, level=block.level + 1) if isinstance(block, Heading) else block
        for block in named.blocks(diagnostics)
    ]
    return [Heading(title), Text(named.conclusion), *nested]


def printed(rows: Iterable[Sequence[str]]) -> list[Block]:
    """Rows of (quantity, printed value, right value, cause)."""
    return [
        Heading("Where the printed solution differs"),
        Prose("If you hold this page against the worked solution, expect these differences."),
        table(["Quantity", "Printed", "Right", "Cause"], rows),
    ]


def peak_of(fit: pk.Fit | None) -> tuple[float, float]:
    """The mode and the information of a one-dimensional Laplace fit; NaN if there is no mode."""
    if not (fit and fit.gaussian):
        return np.nan, np.nan
    return float(fit.gaussian.mean[0]), float(fit.gaussian.precision[0, 0])
