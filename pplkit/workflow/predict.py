"""Predictive distributions, and the groups of `idata` that ArviZ's model checks need."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pymc as pm

from pplkit.density.model import Density
from pplkit.density.prior import improper, prior_draws
from pplkit.density.simulate import parameters, simulate, whole
from pplkit.density.variable import family_of
from pplkit.errors import DataError, InputError, NotApplicableError, TooLargeError
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.graph.lowering.tensor import Tensor, broadcast
from pplkit.methods.approximation import draws_check
from pplkit.methods.registry import METHODS
from pplkit.methods.run import DEFAULT_DRAWS, MAX_STORED, Run, Seed, generator, with_fallback
from pplkit.numerics.arrays import Array
from pplkit.numerics.laws import Law
from pplkit.numerics.sampled import Sampled
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit
from pplkit.results.marginal import Marginal
from pplkit.results.posterior import Posterior
from pplkit.structure.factors import named_parameters
from pplkit.structure.predictive import FAMILIES, compound
from pplkit.workflow.fit import run_fit
from pplkit.workflow.new_data import new_data, new_shape

# Predictive draws are repeated over the posterior's until there are about this many, room allowing.
_PREDICTIVE_DRAWS, _ROOM = 16_000, 4_000_000


def predictive(
    fit: Fit,
    name: str | None = None,
    data: Mapping[str, Any] | None = None,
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
    random_seed : int or Generator, optional

    Returns
    -------
    Marginal
        With one element for each observation, or for each new row.

    References
    ----------
    Gelman et al. (2013). Bayesian Data Analysis, section 1.3.
    """
    source = _source(fit)
    density = source.density
    rv = _predicted(density, name)
    new = new_data(source, {} if data is None else data)
    old_shape = (
        density.observed[rv].shape if rv in density.observed else source.naming.shapes[rv.name]
    )
    shape = new_shape(density, rv, old_shape, new)
    try:
        if rv in density.observed:
            law = _analytic(source, rv, new, shape) or _from_draws(
                source, rv, new, shape, generator(random_seed)
            )
        else:
            law = _deterministic(source, rv, new, shape)
    except (ValueError, IndexError) as error:
        if isinstance(error, InputError):
            raise
        given = ", ".join(
            f"{v.name} of shape {x.shape}" for v, x in new.items() if v in density.graphs.data
        )
        raise DataError(
            f"{rv.name} cannot be predicted{f' from {given}' if given else ''}: a value is "
            "impossible, or a "
            f"length is tied to that of a parameter ({error})."
        ) from error
    return Marginal(rv.name, law, np.arange(np.prod(shape, dtype=int)).reshape(shape))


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
        values = prior_draws(density, run.draws or DEFAULT_DRAWS, run.rng)
    except NotApplicableError:
        return run_fit(run)
    return with_fallback(partial(_forward_fit, values=values), run)


def _forward_fit(run: Run, values: list[Array]) -> Fit:
    density, draws = run.density, Draws.of(run.density, values)
    counts = without_poles(density, count_moments(density), draws.free)
    posterior = run.posterior(counts, lambda _: draws)
    return run.finish(
        "forward sampling", posterior, [draws_check(run, draws, list(density.promised), counts)]
    )


def extend(
    fit: Fit,
    *,
    log_likelihood: bool = True,
    posterior_predictive: bool = True,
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
    random_seed : int or Generator, optional

    Returns
    -------
    Fit
    """
    source, rng = _source(fit), generator(random_seed)
    density, draws = source.density, source.draws.require_all("extend")
    if not density.observed:
        raise InputError("The model has no observed variable.")
    _require_room(len(draws), sum(value.size for value in density.observed.values()))
    lead, groups = (draws.chains, len(draws) // draws.chains), dict(source.groups)
    if log_likelihood:
        terms = [term for term in density.terms if term.rv in density.observed]
        found = density.program([(term.rows.node, term.rows.size) for term in terms])(*draws.free)
        groups["log_likelihood"] = {
            t.name: x.reshape(lead + t.rows.shape) for t, x in zip(terms, found, strict=True)
        }
    if posterior_predictive:
        groups["posterior_predictive"] = {
            rv.name: replicates(density, rv, draws.free, rng)
            .reshape(lead + value.shape)
            .astype(rv.dtype)
            for rv, value in density.observed.items()
        }
    return dataclasses.replace(fit, source=dataclasses.replace(source, groups=groups))


def replicates(density: Density, rv: Any, values: list[Array], rng: np.random.Generator) -> Array:
    """New data of the observed shape, one row for each row of `values`."""
    try:
        return simulate(density, rv, density.observed[rv].shape, values, rng)
    except ValueError as error:
        raise NotApplicableError(
            f"{rv.name} cannot be simulated at some draws, which lie outside the model's support "
            f"({error}). Use a fit on the unconstrained scale."
        ) from error


def _source(fit: Fit) -> Posterior:
    if not isinstance(fit, Fit):
        raise InputError(
            f"Expected a Fit; got a {type(fit).__name__}. Use pk.fit on a model, pk.check on "
            "draws, or pk.prior_predictive."
        )
    return fit.source


def _require_room(rows: int, size: int) -> None:
    if rows * size > MAX_STORED:
        raise TooLargeError(
            f"{rows:,} draws of {size:,} observations are past the limit of {MAX_STORED:,} stored "
            "numbers. Use fewer draws or rows."
        )


def _predicted(density: Density, name: str | None) -> Any:
    known = {v.name: v for v in (*density.observed, *density.graphs.deterministics)}
    if name is None and len(density.observed) == 1:
        return next(iter(density.observed))
    if not isinstance(name, str) or name not in known:
        raise InputError(
            f"name must be an observed variable or a Deterministic ({', '.join(known)}); got "
            f"{name!r:.60}."
        )
    return known[name]


def _deterministic(
    source: Posterior, variable: Any, new: dict[Any, Array], shape: tuple[int, ...]
) -> Law:
    density, size = source.density, int(np.prod(shape, dtype=int))
    value = Tensor(broadcast(density.lowering(new)(density.graphs.stable[variable]), shape), shape)
    if source.solution and (law := source.solution.affine_law(value.node, size)):
        return law
    sample = source.sample.require_all("Prediction")
    discrete = not variable.dtype.startswith("float")
    return Sampled(lambda i: sample.evaluate(value, i), size, len(sample), sample.weights, discrete)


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


def _from_draws(
    source: Posterior,
    rv: Any,
    new: dict[Any, Array],
    shape: tuple[int, ...],
    rng: np.random.Generator,
) -> Law:
    draws, size = source.draws.require_all("Prediction"), int(np.prod(shape, dtype=int))
    _require_room(len(draws), size)
    quick = family_of(whole(rv)) in FAMILIES
    repeats = max(1, min(_PREDICTIVE_DRAWS, _ROOM // size) // len(draws)) if quick else 1
    found = simulate(
        source.density, rv, shape, [np.tile(v, (repeats, 1)) for v in draws.free], rng, new
    )
    return Sampled(
        lambda i: found[:, i], size, len(found), discrete=not rv.dtype.startswith("float")
    )
