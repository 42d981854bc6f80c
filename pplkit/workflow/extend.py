"""The groups of `idata` that ArviZ's model checks need, and replicates for our own."""

import dataclasses
from contextlib import suppress
from typing import Any

import numpy as np

from pplkit.density.distribution import distribution_of
from pplkit.density.model import Density
from pplkit.density.simulate import draws_of
from pplkit.errors import InputError, NotApplicableError, PplkitError
from pplkit.graph.lowering.tensor import Tensor
from pplkit.methods.run import Seed, generator
from pplkit.numerics.arrays import Array, affordable
from pplkit.prediction.conditional import replicated
from pplkit.prediction.gaps import log_likelihood_of
from pplkit.results.fit import Fit
from pplkit.workflow.new_data import require_room, source_of

# The noise in the log of a flat prior, which changes its last digits alone.
_LAST_DIGITS = 1e-10
# The observed variables that a report replicates.
_REPLICATED = 3
# The numbers in a report's replicates of one variable, and the fewest and most replicates.
_ROOM = 1e7
_REPLICATES = 20, 400
# A multivariate outcome with up to this many columns is checked a column at a time.
_COLUMNS = 4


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
        Add the log likelihood of each observation at each draw. Missing values are not scored.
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
    require_room(len(draws), sum(value.size for value in density.observed.values()))
    lead, groups = (draws.chains, len(draws) // draws.chains), dict(source.groups)

    def at_draws(values: dict[str, Tensor]) -> dict[str, Array]:
        found = density.program([(x.node, x.size) for x in values.values()])(*draws.free)
        pairs = zip(values.items(), found, strict=True)
        return {name: rows.reshape(lead + x.shape) for (name, x), rows in pairs}

    if log_likelihood:
        terms = (term for term in density.terms if term.rv in density.observed)
        groups["log_likelihood"] = at_draws({t.name: log_likelihood_of(density, t) for t in terms})
    if log_prior:
        found = at_draws({t.name: t.rows for t in density.terms if t.rv in density.graphs.free})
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
        return draws_of(density, replicated(density, rv)[1].joint, values, rng)
    except PplkitError:
        raise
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
            rows = rng.choice(len(free[0]), affordable(_ROOM, value.size, *_REPLICATES))
            drawn = replicates(source.density, rv, [v[rows] for v in free], rng)
            is_joint = getattr(distribution_of(rv).owner.op, "ndim_supp", 0)
            count = value.shape[-1] if is_joint and value.ndim > 1 else 1
            for i in range(count if count <= _COLUMNS else 1):  # each has a scale of its own
                own = slice(i, None, count) if 1 < count <= _COLUMNS else slice(None)
                found[rv.name + f"[:, {i}]" * bool(own.step)] = value.ravel()[own], drawn[:, own]
    return {name: pair for name, pair in found.items() if pair[0].size}
