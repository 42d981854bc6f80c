"""Predictive distributions, before and after the data."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pplkit.checks.accuracy import independent_noise, noise_check
from pplkit.checks.verdict import Check
from pplkit.density.bambi import bambi_of
from pplkit.density.model import Density
from pplkit.density.prior import improper, prior_draws
from pplkit.errors import InputError, NotApplicableError
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.methods.drawing import until_passed
from pplkit.methods.registry import METHODS
from pplkit.methods.run import DEFAULT_DRAWS, Run, Seed, generator, with_fallback
from pplkit.prediction.bambi import formulas_of
from pplkit.prediction.conditional import predicted, replicated
from pplkit.prediction.gaps import gaps_of
from pplkit.prediction.generative import generative_of
from pplkit.prediction.request import Plan, Request
from pplkit.prediction.rows import Labels, at_rows, prior_settings
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit
from pplkit.results.marginal import Marginal
from pplkit.results.naming import as_index
from pplkit.workflow.fit import run_fit
from pplkit.workflow.new_data import (
    by_position,
    explained,
    few_draws,
    labelled,
    marginal_of,
    new_data,
    source_of,
)

# The most numbers in draws from a prior.
_ROOM = 2e7


def predictive(
    fit: Fit,
    name: str | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    new_levels: bool = False,
    *,
    same_rows: bool | None = None,
    random_seed: Seed = 0,
) -> Marginal:
    """The posterior predictive distribution of an observed variable.

    New rows are added to the model after the fitted ones, and this is their law given the data. So
    a statistic such as `x.mean()` keeps its fitted value, a Gaussian process is conditioned on the
    fitted rows, and a latent or observed variable with a value for each row is drawn anew. With no
    `data`, it is a replicate of the fitted rows.

    It is analytic for an exact fit of a conjugate model: negative binomial, beta-binomial, normal,
    Student t or Lomax, or a mixture of them. Otherwise it is known through draws.

    Parameters
    ----------
    fit : Fit
    name : str, optional
        An observed variable or a Deterministic; or, with `data`, a free variable. It may be left
        out if only one variable is observed.
    data : dict or DataFrame, optional
        New values for `pm.Data`, by name, with any number of rows. The model's are not touched.
        An observed variable that the outcome depends on may be given too. For a Bambi model, these
        are rows like those of its own data.
    coords : dict, optional
        Labels for the new rows, by dim. By default, the index of a pandas object in `data`.
    new_levels : bool
        Whether an index past the fitted groups is a new group. Each is drawn once from their
        population, and every prediction from the fit shares that draw.
    same_rows : bool, optional
        Whether `data` are other values for the fitted rows themselves, which then keep their latent
        values. By default they are if they have the fitted rows' labels, or are one for each step
        of a series or for each of some named units.
    random_seed : int or Generator, optional

    Returns
    -------
    Marginal
        With one element for each observation, or for each new row. A new row of a censored
        outcome is censored only by bounds that are in `data`, or are the same for all rows.

    Raises
    ------
    NotApplicableError
        If new rows would change what was fitted, depend on each other's order, or need new values
        of a variable whose prior cannot be drawn from.

    References
    ----------
    Gelman et al. (2013). Bayesian Data Analysis, section 1.3.
    """
    source = source_of(fit)
    if random_seed != 0:
        source = dataclasses.replace(source, seed=int(generator(random_seed).integers(2**63)))
    columns = data.columns if isinstance(data, pd.DataFrame) else data
    has_data = data is not None and not (isinstance(columns, Sized) and len(columns) == 0)
    variable = _predicted(source.density, name, has_data)
    if data is None or not has_data:
        with explained(variable.name, {}):
            request, found = replicated(source.density, variable)
            marginal = marginal_of(source, variable, request, found)
        return labelled(marginal, source.naming.axes(variable.name, marginal.shape), coords)
    if bambi := bambi_of(source.model):
        formulas = formulas_of(source.density, bambi.design)
        graph, same_rows = formulas.graph, bool(same_rows)
        given = formulas.given(graph.plain[variable], data, new_levels)
    else:
        graph = generative_of(source.density)
        given = new_data(graph, source.naming, data)
    target = graph.plain[variable]
    with explained(variable.name, given):
        axes = source.naming.axes(variable.name, graph.shape(target))
        labels = Labels(axes, by_position(variable.name, axes, coords))
        request = at_rows(Plan(graph, target, given), labels, new_levels, same_rows)
        marginal = marginal_of(source, variable, request, predicted(request, few_draws(source)))
    return labelled(marginal, _row_labels(request, axes), coords)


def _predicted(density: Density, name: str | None, has_data: bool) -> Any:
    """Return the variable of that name. At new rows, an outcome with gaps is taken whole."""
    graphs = density.graphs
    known = {v.name: v for v in (*density.observed, *graphs.deterministics)}
    known |= {v.name: v for v in graphs.free if has_data and v in generative_of(density).plain}
    if name is None and len(density.observed) == 1:
        (name,) = (rv.name for rv in density.observed)
    if not isinstance(name, str) or name not in known:
        raise InputError(
            f"name must be an observed variable or a Deterministic ({', '.join(known)}); got "
            f"{name!r:.60}."
        )
    gaps = gaps_of(density).get(known[name])
    return gaps.joined if gaps and has_data else known[name]


def _row_labels(request: Request, fitted: list[pd.Index]) -> list[pd.Index]:
    """New rows have the index of the pandas objects that gave them, and not the old labels."""
    extension, axes = request.extension, []
    for axis, old in zip(extension.layout(request.target), fitted, strict=True):
        if axis in request.labels and (axis in request.rows or isinstance(old, pd.RangeIndex)):
            axes.append(as_index(request.labels[axis], old.name or request.labels[axis].name))
        elif axis in request.rows:
            axes.append(pd.RangeIndex(len(request.rows[axis]), name=old.name))
        elif axis in extension.added:
            axes.append(pd.RangeIndex(len(old) + extension.added[axis], name=old.name))
        else:
            axes.append(old)
    return axes


def prior_predictive(
    model: pm.Model | None = None,
    name: str | None = None,
    data: Mapping[str, Any] | None = None,
    *,
    random_seed: Seed = 0,
) -> Marginal:
    """The distribution of an observed variable before any data are seen.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block. Its priors must be proper.
    name, data, random_seed
        As for `predictive`. Here `data` may also set a prior.

    Returns
    -------
    Marginal
    """
    run = Run.of(model, random_seed)
    if data is not None and not bambi_of(run.model):
        full, graph = run.density, generative_of(run.density)
        if settings := prior_settings(graph, new_data(graph, run.naming, data)):
            run = Run.of(run.model, run.rng, density=Density(full.graphs, full.data | settings))
    return predictive(prior_fit(run), name, data, random_seed=random_seed)


def prior_fit(run: Run) -> Fit:
    """The prior of a run's model: in closed form if it can be, else from forward draws."""
    full = run.density
    if flat := improper(full):
        raise NotApplicableError(
            f"{flat[0].name} has an improper prior, so there is no prior distribution to show."
        )
    density = Density(full.graphs, full.data, dict.fromkeys(full.observed, 0))
    run = Run.of(run.model, run.rng, run.draws, run.var_names if run.chosen else None, density)
    try:
        if (found := METHODS["exact"](run)).trusted:
            return found
    except NotApplicableError:
        pass
    try:
        return with_fallback(_forward_fit, run)
    except NotApplicableError:
        return run_fit(run)


def _forward_fit(run: Run) -> Fit:
    density, seed = run.density, run.seed()

    def draws(count: int, rng: np.random.Generator | None = None) -> Draws:
        return Draws.of(density, prior_draws(density, count, rng or generator([seed, count])))

    counts = without_poles(density, count_moments(density), (first := draws(DEFAULT_DRAWS)).free)
    columns = run.columns(counts)

    def judge(found: Draws) -> list[Check]:
        noise = independent_noise(found.promised(), None, columns)
        return [noise_check(noise, columns, "give the widest priors lighter tails")]

    most = _ROOM / density.target.dim
    sample, checks = until_passed(
        lambda n: draws(n) if n > len(first) else first, judge, len(first), most
    )
    posterior = run.posterior(counts, draws, make_sample=lambda: sample, make_more=draws)
    return run.finish("forward sampling", posterior, checks)
