"""The figure and the page of one fit's results."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pplkit.checks.verdict import PROMISE
from pplkit.density.bambi import bambi_of
from pplkit.density.distribution import time_axis
from pplkit.density.formulas import formulas
from pplkit.density.model import Density
from pplkit.density.prior import cut_by_transform, improper, prior_draws
from pplkit.density.variable import Variable
from pplkit.errors import InputError, NotApplicableError
from pplkit.graph.evaluators.program import Program
from pplkit.graph.ops.moves import restrict
from pplkit.numerics.arrays import Array
from pplkit.report import figures
from pplkit.report.page import Block, Code, Figure, Heading, Page, Table, Text, checked_path
from pplkit.report.results import Curve, calibration_figure, results_figure
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit
from pplkit.results.quantity import Quantity
from pplkit.workflow.extend import replicated_data
from pplkit.workflow.sensitivity import THRESHOLD, sensitivity

# A variable with up to this many elements gets a panel for each, unless they are labelled groups.
_FEW = 3
# The most panels and vectors in a figure by default, and the most rows in a table.
_PANELS, _VECTORS, _ROWS = 12, 4, 30
_PRIOR_DRAWS = 4000
# With more decimal places than this, numbers get an exponent.
_PLACES = 7


def plot(fit: Fit, var_names: Sequence[str] | str | None) -> Any:
    names = [var_names] if isinstance(var_names, str) else var_names or _worth_showing(fit)
    if not names:
        raise InputError("The model has no free variables, so there is nothing to plot.")
    density = fit.source.density
    of_prior = cache(partial(_of_prior, density))
    singles, vectors = {}, []
    for name in names:
        marginal = fit[name].quick()
        if marginal.elements.size > _FEW or any(axis.name for axis in marginal.axes):
            vectors.append((marginal, _is_series(density, name, marginal.axes)))
            continue
        for i, label in enumerate(fit.naming.labels(name) if name in fit else [name]):
            prior = _prior(density, name, i, of_prior) if name in fit else None
            singles[label] = marginal.ravel()[i], prior
    if var_names is None:
        singles, vectors = dict(list(singles.items())[:_PANELS]), vectors[:_VECTORS]
    return results_figure(singles, vectors)


def _worth_showing(fit: Fit) -> list[str]:
    """Shortest first, and without the standard normals behind non-centred effects."""
    density, sizes = fit.source.density, fit.naming.size
    quantities = {name: density.quantities[name] for name in fit}

    def is_helper(v: Variable) -> bool:
        return v.size > _FEW and any(
            name != v.name and x.shape == v.shape and v.node in x.node.sources
            for name, x in quantities.items()
            if _is_root(density, v) and v.family == "Normal"
        )

    helpers = {v.name for v in density.variables if is_helper(v)}
    for rv in density.observed:  # PyMC's own, for missing values and for ordinal outcomes
        helpers |= {rv.name.removesuffix("_observed") + end for end in ("_unobserved", "_probs")}
    return sorted([name for name in fit if name not in helpers] or fit, key=sizes)


def _is_root(density: Density, v: Variable) -> bool:
    """Whether its prior has fixed parameters."""
    return all(t.rows.node.sources <= {v.node} for t in density.terms if t.rv is v.rv)


def _is_series(density: Density, name: str, axes: list[pd.Index]) -> bool:
    if len(axes) != 1:
        return False
    sources = density.quantities[name.partition("[")[0]].node.sources
    walks = (v for v in density.variables if v.node in sources and time_axis(v.rv) is not None)
    is_dated = isinstance(axes[0], pd.DatetimeIndex | pd.PeriodIndex)
    return is_dated or any(v.size == len(axes[0]) for v in walks)


def _of_prior(density: Density) -> Draws | None:
    with suppress(NotApplicableError):
        return Draws.of(density, prior_draws(density, _PRIOR_DRAWS, np.random.default_rng(0)))
    return None


def _prior(density: Density, name: str, i: int, of_prior: Any) -> Curve | None:
    """An element's density: the model's own if it stands alone, and else that of draws."""
    v = next((v for v in density.variables if v.name == name), None)
    term = v and next(t for t in density.terms if t.rv is v.rv)
    if (
        v
        and term
        and term.rows.shape == v.shape
        and not getattr(v.distribution.owner.op, "ndim_supp", 1)
    ):
        tilted = any(t.rv is None and t.rows.node.sources == {v.node} for t in density.terms)
        if tilted or v in (*improper(density), *cut_by_transform(density)):
            return None
        if _is_root(density, v):
            program = Program([v.node], [(restrict(term.rows.node, np.array([i])), 1)])
            return partial(_own_density, density, v, program)
    if (draws := of_prior()) is None:
        return None
    law = draws.law(Quantity.of(density, name))
    return lambda x: law.density(x, np.full(x.size, i))


def _own_density(density: Density, v: Variable, program: Program, x: Array) -> Array:
    """The term takes the support for granted, so the transform must vouch for each value."""
    values = np.repeat(x[:, None], v.size, axis=1)
    (free,) = Program([v.node], [(v.forward, v.free.size)])(values)
    heights = np.exp(program(values, rows=x.size)[0][:, 0])
    return np.where(np.isfinite(free).all(axis=1), heights, 0.0)


def report(fit: Fit, path: str | os.PathLike[str], title: str) -> Path:
    target, source = checked_path(path), fit.source
    bambi = bambi_of(source.model)
    model = bambi.description if bambi else "\n".join(formulas(source.model, source.density))
    blocks: list[Block] = [Heading("The model"), Text(_about_the_data(fit)), Code(model)]
    if fit.var_names:
        blocks += _estimates(fit)
    blocks += _predictive_check(fit)
    if fit.var_names and source.density.observed and source.draws.has_all:
        blocks += _sensitivity(fit)
    checks = [(check.name, check.status, check.message) for check in fit.checks]
    blocks += [
        Heading("Appendix: checks on the computation"),
        Text(f"The method was {fit.method}, in {sum(fit.seconds.values()):.2g} seconds."),
        Table(pd.DataFrame(checks, columns=["Check", "Result", "Finding"])),
    ]
    lead = (
        f"The computation can be trusted: {PROMISE}. Whether the model suits the data is a "
        "separate matter, which is checked below."
        if fit.trusted
        else f"Do not rely on these numbers. The computation is {fit.verdict}."
    )
    return Page(title, lead, blocks).write(target)


def _about_the_data(fit: Fit) -> str:
    counts = [f"{x.size:,} of {rv.name}" for rv, x in fit.source.density.observed.items()]
    return f"Observations: {', '.join(counts)}." if counts else "It has no observed variable."


def _tabled(fit: Fit) -> list[str]:
    """The variables that a table has room for; the figure shows the longer ones."""
    names = _worth_showing(fit)
    count = np.count_nonzero(np.cumsum([fit.naming.size(name) for name in names]) <= _ROWS)
    return names[: max(int(count), 1)]


def _rounded(row: pd.Series) -> pd.Series:
    """To the digits that its spread makes meaningful."""
    spread = row["95%"] - row["5%"]
    places = 2 - int(np.floor(np.log10(spread))) if 0 < spread < np.inf else np.inf
    style = f",.{max(places, 0)}f" if abs(places) <= _PLACES else ".6g"
    return row.map(lambda x: "" if np.isnan(x) else format(x, f"z{style}").replace("inf", "∞"))


def _elements(fit: Fit) -> dict[str, tuple[str, int]]:
    """Those that the tables show, by label."""
    places = [(name, i) for name in _tabled(fit) for i in range(fit.naming.size(name))]
    return {fit.naming.label(*place): place for place in places[:_ROWS]}


def _estimates(fit: Fit) -> list[Block]:
    table = fit.summary_of(_tabled(fit), _ROWS).apply(_rounded, axis=1)
    hidden = sum(map(fit.naming.size, fit)) - len(table)
    note = "Each quantity lies between its 5% and 95% columns with probability 0.9."
    caption = (
        "What was believed before the data, where that can be drawn, and what is believed now."
    )
    return [
        Heading("Estimates"),
        Text(note + f" Another {hidden:,} elements are left out of the table." * (hidden > 0)),
        Table(table.rename_axis("quantity").reset_index()),
        Figure(plot(fit, None), caption),
    ]


def _predictive_check(fit: Fit) -> list[Block]:
    blocks: list[Block] = []
    for name, (observed, replicated) in replicated_data(fit).items():
        if np.isin(replicated, (0, 1)).all() and np.isin(observed, (0, 1)).all():
            figure = calibration_figure(name, observed, replicated)
            caption = f"Rows of {name}, grouped by their predicted chance."
        else:
            figure = figures.predictive_figure({name: (observed, replicated)})
            caption = f"The values of {name} among those of data sets simulated from the fit."
        advice = "If the model suits them, the data stay mostly inside the blue range."
        blocks.append(Figure(figure, f"{caption} {advice}"))
    return [Heading("Does the model suit the data?"), *blocks] if blocks else []


def _sensitivity(fit: Fit) -> list[Block]:
    draws = fit.source.draws
    columns = {label: draws.get(name, np.array([i])) for label, (name, i) in _elements(fit).items()}
    columns = {label: x for label, x in columns.items() if np.isfinite(x).all() and np.ptp(x) > 0}
    if not columns:
        return []
    table = sensitivity(draws, columns)
    moved = table[table.prior >= THRESHOLD].sort_values("prior", ascending=False)
    method = (
        "The prior and the likelihood were each made slightly stronger and weaker, to see how far "
        f"each estimate moves. Under {THRESHOLD} is negligible."
    )
    heading = Heading("How much does the prior matter?")
    if moved.empty:
        finding = f"Little: the largest sensitivity to it is {table.prior.max():.2g}."
        return [heading, Text(f"{finding} {method}")]
    reading = np.where(
        moved.likelihood >= THRESHOLD,
        "both matter, and they may disagree",
        "the data say little, so it rests on the prior",
    )
    shown = moved.assign(reading=reading).rename_axis("quantity").reset_index()
    finding = f"It matters to {len(moved)} of the {len(table)} estimates in the table above."
    return [heading, Text(f"{finding} {method}"), Table(shown, 2)]
