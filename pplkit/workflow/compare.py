"""Run several methods on one model, and measure each against the best reference."""

import html
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm

from pplkit.checks.survey import finite_moments
from pplkit.clock import check_time, progress
from pplkit.density.node import Array
from pplkit.errors import InputError, NotApplicableError, NoTrustedFitError, PplkitError
from pplkit.methods.run import Names, Run, Seed
from pplkit.results.fit import Fit
from pplkit.workflow.check import run_check
from pplkit.workflow.measure import error_table
from pplkit.workflow.methods import METHODS, method_named
from pplkit.workflow.predict import replicates

if TYPE_CHECKING:
    from pplkit.report.page import Block


@dataclass(frozen=True, repr=False)
class Comparison:
    """Several methods' answers for one model.

    Attributes
    ----------
    table : DataFrame
        One row for each method and element. `mean_error`, `q05_error`, `q95_error` and `mcse`
        are in the reference's sds; `distance` is the greatest gap between the two cdfs. A method
        that does not apply has one row, with its reason as the verdict.
    fits : dict
        The fits, by method.
    refusals : dict
        The reasons of the methods that do not apply.
    reference : dict
        The distribution that each variable was measured against.
    reference_name : str
    conclusion : str
        The result in a sentence.
    """

    table: pd.DataFrame
    fits: dict[str, Fit]
    refusals: dict[str, str]
    reference: dict[str, Any]
    reference_name: str
    log_evidence: float | None = None

    @cached_property
    def worst(self) -> pd.DataFrame:
        """For each method, the row of the element that it gets most wrong."""
        ranked = self.table.assign(error=self.errors).sort_values(
            "error", ascending=False, kind="stable"
        )
        return ranked.drop_duplicates("method").set_index("method").loc[self.table.method.unique()]

    @property
    def errors(self) -> pd.Series:
        """For each row, the larger of the mean's error in sds and the sd's relative error."""
        both = np.fmax(self.table.mean_error.abs(), (self.table.sd_ratio - 1).abs())
        return both.fillna(self.table.distance)

    @property
    def conclusion(self) -> str:
        trusted = [name for name, fit in self.fits.items() if fit.trusted]
        others = self.worst.loc[[name for name in self.fits if name not in trusted]]
        if not self.fits:
            return "None of these methods applies to this model."
        if others.empty:
            return f"Every fit here can be trusted: {_listed(trusted)}."
        name = others.error.idxmax()
        row = others.loc[name]
        if np.isnan(row.sd_ratio):
            fault = f"cdf for {row.variable} is off by {row.distance:.2g}"
        elif abs(row.mean_error) > abs(row.sd_ratio - 1):
            fault = f"mean of {row.variable} is off by {abs(row.mean_error):.2g} sd"
        else:
            fault = f"sd of {row.variable} is {row.sd_ratio:.2g} times the right one"
        worst = f"{name}, whose {fault}, measured against {self.reference_name}"
        if not trusted:
            return f"None of these methods can be trusted here; the worst is {worst}."
        rest = "but not" if len(others) == 1 else f"but not the other {len(others)}; the worst is"
        return f"Here you can trust {_listed(trusted)}, {rest} {worst}."

    def plot(self, var_names: Sequence[str] | str | None = None) -> Any:
        """A matplotlib figure of densities over the reference; by default, the six worst."""
        from pplkit.report.comparison import densities

        return densities(self, [var_names] if isinstance(var_names, str) else var_names)

    def blocks(self, diagnostics: bool = True) -> "list[Block]":
        """The sections of the report, for use in a page of one's own."""
        from pplkit.report.comparison import comparison_blocks

        return comparison_blocks(self, self._replicates(), diagnostics)

    def report(
        self, path: str | os.PathLike[str], title: str = "How wrong is each method?"
    ) -> Path:
        """Write one self-contained HTML file, or Markdown with PNGs if `path` ends in ".md".

        An existing report is replaced only once the new one is whole. Returns the path.
        """
        from pplkit.report.page import Page, checked_path

        target = checked_path(path)
        return Page(title, self.conclusion, self.blocks()).write(target)

    def _replicates(self) -> tuple[str, dict[str, tuple[Array, Array]]]:
        """The best fit's name, and up to three observed variables with 200 replicates of each."""
        usable = [
            name
            for name in sorted(self.fits, key=lambda n: not self.fits[n].trusted)
            if name != "laplace_natural"
        ]
        if not usable:
            return "", {}
        source, rng, found = self.fits[usable[0]].source, np.random.default_rng(0), {}
        for rv, value in list(source.density.observed.items())[:3]:
            try:
                free = source.draws.require_all("A predictive check").free
                rows = rng.choice(len(free[0]), int(np.clip(1e7 / max(value.size, 1), 20, 200)))
                found[rv.name] = (
                    value.ravel(),
                    replicates(source.density, rv, [v[rows] for v in free], rng),
                )
            except PplkitError:  # a likelihood with no sampler has no predictive check
                continue
        return usable[0], {name: pair for name, pair in found.items() if pair[0].size}

    def _overview(self) -> pd.DataFrame:
        return self.worst[["trusted", "variable", "mean_error", "sd_ratio", "distance", "seconds"]]

    def __repr__(self) -> str:
        table = self._overview().loc[list(self.fits)].to_string(float_format="{:.3f}".format)
        return "\n".join(
            [self.conclusion, table, *(f"{name}: {why}" for name, why in self.refusals.items())]
        )

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            table = (
                self._overview()
                .assign(verdict=self.worst.verdict)
                .to_html(float_format="{:.3f}".format, na_rep="")
            )
        return f"<p><strong>{html.escape(self.conclusion)}</strong></p>{table}"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def compare(
    model: pm.Model | None = None,
    methods: Sequence[str] | Mapping[str, Any] | str | None = None,
    reference: Mapping[str, Any] | Fit | str | None = None,
    *,
    tails: Mapping[str, float | Sequence[float]] | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    var_names: Names = None,
) -> Comparison:
    """Fit a model by several methods and measure how wrong each is.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    methods : list of str, or dict, optional
        From "exact", "laplace", "laplace_natural", "advi", "advi_fullrank", "cavi", "gibbs" and
        "nuts"; by default all. A dict maps labels to such names, to finished fits, or to anything
        that `check` takes.
    reference : dict, Fit or str, optional
        A closed form as frozen SciPy distributions by variable, a fit, or a method. For other
        variables, and by default, it is `exact`, else NUTS, else whatever `fit` trusts.
    tails : dict, optional
        Thresholds by variable, such as ``{"lam": 2}``, whose upper tail probabilities are compared.
    random_seed, progressbar, draws, var_names
        As for `laplace`.

    Returns
    -------
    Comparison

    Raises
    ------
    ImproperPosteriorError, DataError
        If there is no posterior to compare with.
    """
    run = Run(model, random_seed, draws, var_names)
    wanted = _wanted(methods)
    thresholds = _thresholds(run, tails or {})
    given = _given(run, reference)
    fits: dict[str, Fit] = {}
    refusals: dict[str, str] = {}

    def solve(method: Any) -> Fit:
        own = Run(run.model, run.rng, draws, density=run.density)
        return (
            method_named(method)(own)
            if _is_name(method)
            else method
            if isinstance(method, Fit)
            else run_check(own, method)
        )

    with progress("compare", progressbar):
        finite_moments(run.density)
        for label, method in wanted.items():
            check_time((len(fits) + len(refusals)) / len(wanted))
            try:
                fits[label] = solve(method)
            except (NotApplicableError, NoTrustedFitError) as error:
                refusals[label] = str(error)
        names = list(dict.fromkeys([*run.var_names, *thresholds]))
        titles, best = ["the closed form"] * bool(given), None
        if not set(names) <= set(given):
            title, best = _best(reference, wanted, fits, refusals, solve)
            titles.append(title)
        laws = {name: best[name] if best and name not in given else given[name] for name in names}
        table = error_table(run, wanted, fits, refusals, laws, thresholds)
    exact = best.log_evidence if best and best.method == "exact" else None
    return Comparison(
        table, fits, refusals, laws, " and ".join(titles), getattr(reference, "log_evidence", exact)
    )


def _is_name(method: Any) -> bool:
    return (isinstance(method, str) and not method.endswith(".nc")) or inspect.isfunction(method)


def _wanted(methods: Any) -> dict[str, Any]:
    if methods is None:
        methods = list(METHODS)
    if not isinstance(methods, Mapping):
        listed = [methods] if isinstance(methods, str) else methods
        methods = {m.method if isinstance(m, Fit) else getattr(m, "__name__", m): m for m in listed}
    if not methods:
        raise InputError("methods is empty.")
    for method in filter(_is_name, methods.values()):
        method_named(method)
    return dict(methods)


def _require_known(run: Run, what: str, names: Any) -> None:
    if unknown := [name for name in names if name not in run.density.watch]:
        raise InputError(
            f"{what} names {unknown[0]!r}, which is not among the model's variables: "
            f"{', '.join(run.density.watch)}."
        )


def _thresholds(run: Run, tails: Mapping[str, Any]) -> dict[str, list[float]]:
    _require_known(run, "tails", tails)
    try:
        return {name: [float(x) for x in np.atleast_1d(values)] for name, values in tails.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"tails must map variables to numbers: {error}") from error


def _given(run: Run, reference: Any) -> dict[str, Any]:
    if reference is None or isinstance(reference, Fit):
        return {}
    if isinstance(reference, str):
        method_named(reference)
        return {}
    if not isinstance(reference, Mapping):
        raise InputError(
            "reference must be a Fit, a method's name, or a dict of SciPy distributions by "
            "variable."
        )
    _require_known(run, "reference", reference)
    for name, law in reference.items():
        if not all(hasattr(law, method) for method in ("mean", "std", "cdf", "ppf")):
            raise InputError(
                f"The reference for {name} must be a frozen SciPy distribution; got {law!r}."
            )
        if np.shape(law.ppf(0.5)) not in ((), run.naming.shapes[name]):
            raise InputError(
                f"{name} has shape {run.naming.shapes[name]}, but its reference has "
                f"{np.shape(law.ppf(0.5))}."
            )
    return dict(reference)


def _best(
    reference: Any,
    wanted: dict[str, Any],
    fits: dict[str, Fit],
    refusals: dict[str, str],
    solve: Any,
) -> tuple[str, Fit]:
    candidates = [reference] if isinstance(reference, Fit | str) else ["exact", "nuts", "fit"]
    found: list[Fit] = []
    for method in candidates:
        label = next((k for k, m in wanted.items() if isinstance(m, str) and m == method), None)
        try:
            found += [] if label in refusals else [fits[label] if label in fits else solve(method)]
        except NotApplicableError:
            if len(candidates) == 1:
                raise
        except NoTrustedFitError as error:
            found += [error.best] * bool(error.best)
        if found and found[-1].trusted:
            method = found[-1].method
            return {"exact": "the exact posterior", "importance": "importance sampling"}.get(
                method, method
            ), found[-1]
    if not found:
        raise NotApplicableError(
            f"No method gave a reference to compare with: {' '.join(refusals.values())}"
        )
    return f"{found[0].method} (itself not trusted)", found[0]
