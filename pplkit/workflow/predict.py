"""Predictive distributions, and the groups of `idata` that ArviZ's model checks need."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm

from pplkit.checks.accuracy import independent_noise, noise_check
from pplkit.checks.verdict import Check
from pplkit.density.model import Density
from pplkit.density.predictions import before_masking, is_series, prediction
from pplkit.density.prior import improper, prior_draws
from pplkit.density.simulate import parameters, simulate, whole
from pplkit.density.variable import family_of
from pplkit.errors import DataError, InputError, NotApplicableError, TooLargeError
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.graph.lowering.tensor import Tensor, broadcast
from pplkit.graph.ops.draws import is_random
from pplkit.methods.drawing import until_passed
from pplkit.methods.registry import METHODS
from pplkit.methods.run import DEFAULT_DRAWS, MAX_STORED, Run, Seed, generator, with_fallback
from pplkit.numerics.arrays import Array
from pplkit.numerics.laws import Law
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit
from pplkit.results.marginal import Marginal
from pplkit.results.posterior import Posterior
from pplkit.results.quantity import Quantity
from pplkit.structure.factors import named_parameters
from pplkit.structure.predictive import FAMILIES, compound
from pplkit.workflow.fit import run_fit
from pplkit.workflow.new_data import new_data, new_shape

# The most numbers in draws from a prior.
_ROOM, _REMEDY = 2e7, "give the widest priors lighter tails"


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
    new = new_data(source, {} if data is None else data)
    rv = _predicted(density, name, bool(new))
    old_shape = (
        density.observed[rv].shape if rv in density.observed else source.naming.shapes[rv.name]
    )
    if (unmasked := before_masking(density, rv)) is not None:
        rv = unmasked
    if new and rv not in density.graphs.deterministics and is_series(rv):
        raise InputError(
            f"{rv.name} is a series, which new data would start afresh and not continue. To "
            "continue it, add the future steps to the model as free variables."
        )
    shape = new_shape(density, rv, old_shape, new)
    try:
        return _marginal(source, rv, new, shape)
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
    source: Posterior, variable: Any, new: dict[Any, Array], shape: tuple[int, ...]
) -> Marginal:
    density, law = source.density, None
    if variable in density.graphs.deterministics:
        node = broadcast(density.lowering(new)(density.graphs.stable[variable]), shape)
    else:
        node, law = (
            prediction(density, variable, shape, new),
            _analytic(source, variable, new, shape),
        )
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
