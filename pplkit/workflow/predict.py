"""Predictive distributions, and the groups of `idata` that ArviZ's model checks need."""

import dataclasses
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pplkit.checks.accuracy import independent_noise, noise_check
from pplkit.checks.verdict import Check
from pplkit.density.bambi import is_bambi
from pplkit.density.bambi_rows import at_new_rows
from pplkit.density.model import Density
from pplkit.density.predictions import before_masking, prediction
from pplkit.density.prior import improper, prior_draws
from pplkit.density.simulate import parameters, simulate, whole
from pplkit.density.variable import family_of
from pplkit.errors import DataError, InputError, NotApplicableError, PplkitError, TooLargeError
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.graph.lowering.tensor import Tensor, broadcast
from pplkit.graph.ops.draws import is_random
from pplkit.methods.drawing import until_passed
from pplkit.methods.registry import METHODS
from pplkit.methods.run import DEFAULT_DRAWS, MAX_STORED, Run, Seed, generator, with_fallback
from pplkit.numerics.arrays import Array, affordable
from pplkit.numerics.laws import Law
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit
from pplkit.results.marginal import Marginal
from pplkit.results.naming import as_index
from pplkit.results.posterior import Posterior
from pplkit.results.quantity import Quantity
from pplkit.structure.factors import named_parameters
from pplkit.structure.lengthening import (
    Plan,
    lengthened,
    of_each_group,
    time_axis,
    unseen_groups,
    with_parents,
)
from pplkit.structure.predictive import FAMILIES, compound
from pplkit.workflow.fit import run_fit
from pplkit.workflow.new_data import labelled, new_data, new_shape, source_of

# The most numbers in draws from a prior.
_ROOM, _REMEDY = 2e7, "give the widest priors lighter tails"
_LAST_DIGITS = 1e-10
# The observed variables that a report replicates, and the limits on the replicates of each.
_REPLICATED, _REPLICATES = 3, (20, 400)
# A multivariate outcome with up to this many columns is checked a column at a time.
_COLUMNS = 4


def predictive(
    fit: Fit,
    name: str | None = None,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    new_levels: bool = False,
    *,
    random_seed: Seed = 0,
) -> Marginal:
    """The posterior predictive distribution of an observed variable.

    It is analytic for an exact fit of a conjugate model: negative binomial, beta-binomial, normal,
    Student t or Lomax, or a mixture of them. Otherwise it is known through draws.

    Parameters
    ----------
    fit : Fit
    name : str, optional
        An observed variable or a Deterministic. It may be left out if only one is observed.
    data : dict or DataFrame, optional
        New values for `pm.Data`, by name, with any number of rows. The model's are not touched.
        For a Bambi model, rows like those of its own data.
    coords : dict, optional
        Labels for the new rows, by dim. By default, the index of a pandas object in `data`.
    new_levels : bool
        Whether an index past the fitted groups is a new group. Each is drawn once from their
        population, and its rows share that draw.
    random_seed : int or Generator, optional

    Returns
    -------
    Marginal
        With one element for each observation, or for each new row. A new row of a censored
        outcome is censored only by bounds that are in `data`, or are the same for all rows.

    References
    ----------
    Gelman et al. (2013). Bayesian Data Analysis, section 1.3.
    """
    source = source_of(fit)
    data = {} if data is None else data
    if random_seed != 0:
        source = dataclasses.replace(source, seed=int(generator(random_seed).integers(2**63)))
    density = source.density
    rv = _predicted(density, name, len(data) > 0 if isinstance(data, Sized) else True)
    shape = density.observed[rv].shape if rv in density.observed else source.naming.shapes[rv.name]
    axes = source.naming.axes(rv.name, shape)
    if (unmasked := before_masking(density, rv)) is not None:
        rv = unmasked
    new: dict[Any, Any]
    if is_bambi(source.model) and len(data):
        new, rows = at_new_rows(source.model, density, rv, data, new_levels)
        shape = (rows, *shape[1:])
    else:
        new = new_data(source, data)
        shape = new_shape(density, rv, shape, new)
        new = _with_new_groups(density, rv, new, new_levels)
    if new and time_axis(whole(rv)) is not None:
        raise InputError(
            f"{rv.name} is a series, which new data would start afresh. To continue it, use "
            "pk.forecast."
        )
    try:
        found = _marginal(source, rv, new, shape)
    except (ValueError, IndexError) as error:
        if isinstance(error, InputError):
            raise
        given = ", ".join(
            f"{v.name} of shape {x.shape}" for v, x in new.items() if v in density.graphs.data
        )
        raise DataError(
            f"{rv.name} cannot be predicted{f' from {given}' if given else ''}: a value is "
            f"impossible, or a length is tied to that of a parameter ({error})."
        ) from error
    return labelled(found, _new_axes(axes, found.shape, data), coords)


def _with_new_groups(
    density: Density, rv: Any, new: dict[Any, Any], new_levels: bool
) -> dict[Any, Any]:
    plan: Plan = {}
    for unseen in unseen_groups(density, rv, new):
        count = unseen.table.shape[unseen.axis]
        found = list(of_each_group(density, unseen.table, unseen.axis))
        if any(time_axis(v.rv) == axis for v, axis in found):
            raise DataError(f"The new {unseen.data} goes past the series' end. Use pk.forecast.")
        if not (new_levels and found):
            raise DataError(
                f"The new {unseen.data} holds {count + unseen.count - 1}, but only {count} groups "
                "were fitted, from 0. "
                + (
                    "Pass new_levels=True to draw new ones."
                    if found
                    else "New ones cannot be drawn, since no effect belongs to one group alone. "
                    "For effects that sum to zero, use pm.ZeroSumNormal."
                )
            )
        _require_room(DEFAULT_DRAWS, unseen.count)
        plan |= {v: (axis, max(unseen.count, plan.get(v, (0, 0))[1])) for v, axis in found}
    return lengthened(density, with_parents(density, plan), new)


def _new_axes(old: list[pd.Index], shape: tuple[int, ...], data: Any) -> list[pd.Index]:
    """New rows have the index of the pandas objects that gave them, and not the old labels."""
    axes = [
        axis if len(axis) == size and (i or not len(data)) else pd.RangeIndex(size, name=axis.name)
        for i, (axis, size) in enumerate(zip(old, shape, strict=True))
    ]
    for _, given in data.items():
        if isinstance(given, pd.Series | pd.DataFrame) and shape[:1] == (len(given),):
            is_reordered = set(given.index) == set(old[0]) and old[0].inferred_type == "string"
            axes[0] = old[0] if is_reordered else as_index(given.index, old[0].name)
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
        As for `predictive`.

    Returns
    -------
    Marginal
    """
    return predictive(prior_fit(Run.of(model, random_seed)), name, data, random_seed=random_seed)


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
        return [noise_check(independent_noise(found.promised(), None, columns), columns, _REMEDY)]

    most = _ROOM / density.target.dim
    sample, checks = until_passed(
        lambda n: draws(n) if n > len(first) else first, judge, len(first), most
    )
    posterior = run.posterior(counts, draws, make_sample=lambda: sample, make_more=draws)
    return run.finish("forward sampling", posterior, checks)


def extend(
    fit: Fit,
    *,
    log_likelihood: bool = True,
    posterior_predictive: bool = True,
    log_prior: bool = True,
    random_seed: Seed = 0,
) -> Fit:
    """The same fit, with what `az.loo`, `az.compare` and predictive plots need in its `idata`.

    Parameters
    ----------
    fit : Fit
    log_likelihood : bool
        Add the log likelihood of each observation at each draw.
    posterior_predictive : bool
        Add a replicate of the data for each draw.
    log_prior : bool
        Add the log prior of each free variable at each draw, for `az.psense_summary`.
    random_seed : int or Generator, optional

    Returns
    -------
    Fit
    """
    source, rng = source_of(fit), generator(random_seed)
    density, draws = source.density, source.draws.require_all("extend")
    if not density.observed:
        raise InputError("The model has no observed variable.")
    _require_room(len(draws), sum(value.size for value in density.observed.values()))
    lead, groups = (draws.chains, len(draws) // draws.chains), dict(source.groups)

    def of_terms(rvs: Any) -> dict[str, Array]:
        terms = [term for term in density.terms if term.rv in rvs]
        found = density.program([(term.rows.node, term.rows.size) for term in terms])(*draws.free)
        return {t.name: x.reshape(lead + t.rows.shape) for t, x in zip(terms, found, strict=True)}

    if log_likelihood:
        groups["log_likelihood"] = of_terms(density.observed)
    if log_prior:
        found = of_terms(density.graphs.free)
        groups["log_prior"] = {name: untied(x, rng) for name, x in found.items()}
    if posterior_predictive:
        groups["posterior_predictive"] = {
            rv.name: replicates(density, rv, draws.free, rng)
            .reshape(lead + value.shape)
            .astype(rv.dtype)
            for rv, value in density.observed.items()
        }
    return dataclasses.replace(fit, source=dataclasses.replace(source, groups=groups))


def untied(log_prior: Array, rng: np.random.Generator) -> Array:
    """ArviZ cannot smooth equal weights, so a flat prior gets noise in its last digits."""
    is_flat = np.ptp(log_prior, axis=(0, 1)) == 0
    return log_prior + is_flat * _LAST_DIGITS * rng.standard_normal(log_prior.shape)


def replicates(density: Density, rv: Any, values: list[Array], rng: np.random.Generator) -> Array:
    """New data of the observed shape, one row for each row of `values`."""
    try:
        return simulate(density, rv, density.observed[rv].shape, values, rng)
    except ValueError as error:
        raise NotApplicableError(
            f"{rv.name} cannot be simulated at some draws, which lie outside the model's support "
            f"({error}). Use a fit on the unconstrained scale."
        ) from error


def replicated_data(fit: Fit) -> dict[str, tuple[Array, Array]]:
    """Some observed variables, flat, each with rows of replicates."""
    source, rng, found = fit.source, np.random.default_rng(0), {}
    for rv, value in list(source.density.observed.items())[:_REPLICATED]:
        with suppress(PplkitError):  # a likelihood with no sampler has no predictive check
            free = source.draws.require_all("A predictive check").free
            rows = rng.choice(len(free[0]), affordable(_ROOM / 2, value.size, *_REPLICATES))
            drawn = replicates(source.density, rv, [v[rows] for v in free], rng)
            count = value.shape[-1] if rv.owner.op.ndim_supp and value.ndim > 1 else 1
            for i in range(count if count <= _COLUMNS else 1):  # each has a scale of its own
                own = slice(i, None, count) if 1 < count <= _COLUMNS else slice(None)
                found[rv.name + f"[:, {i}]" * bool(own.step)] = value.ravel()[own], drawn[:, own]
    return {name: pair for name, pair in found.items() if pair[0].size}


def _require_room(rows: int, size: int) -> None:
    if rows * size > MAX_STORED:
        raise TooLargeError(
            f"{rows:,} draws of {size:,} observations are past the limit of {MAX_STORED:,} stored "
            "numbers. Use fewer draws or rows."
        )


def _predicted(density: Density, name: str | None, has_new_data: bool) -> Any:
    known = {v.name: v for v in (*density.observed, *density.graphs.deterministics)}
    if name is None and len(density.observed) == 1:
        (only,) = density.observed
        whole_outcome = known.get(only.name.removesuffix("_observed"), only)
        return whole_outcome if has_new_data else only
    if not isinstance(name, str) or name not in known:
        raise InputError(
            f"name must be an observed variable or a Deterministic ({', '.join(known)}); got "
            f"{name!r:.60}."
        )
    return known[name]


def _marginal(
    source: Posterior, variable: Any, new: dict[Any, Any], shape: tuple[int, ...]
) -> Marginal:
    density, law = source.density, None
    is_plain = not any(isinstance(value, Tensor) for value in new.values())
    if variable in density.graphs.deterministics:
        value = density.lowering(new)(density.graphs.stable[variable] if is_plain else variable)
        shape = shape if is_plain else value.shape
        node = broadcast(value, shape)
    else:
        node = prediction(density, variable, shape, new, np.arange(np.prod(shape, dtype=int)))
        law = _analytic(source, variable, new, shape) if is_plain else None
    if law is None:
        draws = source.sample.require_all("Prediction")
        if is_random(node):
            _require_room(min(len(draws), DEFAULT_DRAWS), node.size)
    return source.marginal_of(Quantity(variable.name, Tensor(node, shape), variable.dtype), law)


def _analytic(
    source: Posterior, rv: Any, new: dict[Any, Array], shape: tuple[int, ...]
) -> Law | None:
    solution, family = source.solution, family_of(whole(rv))
    if solution is None or family not in FAMILIES:
        return None
    size = int(np.prod(shape, dtype=int))
    given = named_parameters(family, parameters(source.density, whole(rv), new), shape)
    found = compound(solution.collapsed, family, given, size)
    if found is None:
        return None
    if found.build is None:
        law = solution.normal_law(found.nodes[0], found.nodes[1], size)
    else:
        law = solution.mixture([(node, size) for node in found.nodes], found.build)
    if law and np.isnan(law.cdf(np.zeros(size), np.arange(size))).any():
        raise ValueError("its parameters are out of range")
    return law
