"""The verdict on draws that came from another tool."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pplkit.checks.accuracy import STAND_INS, UNITS, Errors, Moments, not_measured
from pplkit.checks.mcmc import divergence_check, mcmc_checks
from pplkit.checks.verdict import TOLERANCE, Check
from pplkit.density.bambi import with_helpers
from pplkit.errors import InputError
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.methods.approximation import reported_moments
from pplkit.methods.run import DEFAULT_DRAWS, Run, Seed, named_method
from pplkit.numerics.arrays import Array, affordable, evenly
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit, NoTrustedFitError
from pplkit.results.quantity import Quantity
from pplkit.structure.completion import Values
from pplkit.workflow.fit import DEFAULT_BUDGET, run_fit

# Draws in each chain of a sampler that serves as the reference, to keep its own error small.
# Fewer are taken if they would hold more numbers than this.
_REFERENCE_DRAWS, _REFERENCE_ROOM = 8000, 5e6
# For the same reason, importance sampling aims at this many times less error.
_PRECISION = 3
# Deterministics are compared at this many draws, and may be in single precision.
_COMPARED, _SINGLE = 500, 1e-5


def check(
    model: pm.Model | None,
    idata: Any,
    *,
    time_budget: float | None = DEFAULT_BUDGET,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Fit:
    """Judge draws from any tool by the same promise as pplkit's own fits.

    Their means, sds and intervals are measured against a trusted fit of the model, since draws from
    a wrong approximation pass every MCMC diagnostic. Several chains get those diagnostics too, and
    any Deterministics that are given must be what the model makes of the other draws.

    Parameters
    ----------
    model : pm.Model or None
        None for the model of the enclosing `with` block.
    idata : xarray.DataTree, path or approximation
        From `pm.sample` or pymc-extras, a netCDF file, or the result of `pm.fit`.
    time_budget : float or None
        Seconds allowed for the reference fit.
    random_seed, progressbar
        As for `laplace`.

    Returns
    -------
    Fit
        The given draws with their verdict; its method is "external".

    Raises
    ------
    InputError
        Naming a variable that is missing or has the wrong shape.
    ImproperPosteriorError
        If the draws are of a posterior that does not exist.
    """
    work = partial(run_check, idata=idata, budget=time_budget)
    return named_method("check", progressbar, work, Run.of(model, random_seed))


def as_tree(idata: Any, seed: int) -> Any:
    """A DataTree with a posterior group, from any of the forms that draws come in."""
    if isinstance(idata, Fit):
        return idata.idata
    if isinstance(idata, str | os.PathLike):
        try:
            # xarray shares its handles by path, so one may still show a file that was replaced.
            with open(idata, "rb") as file, xr.open_datatree(file, engine="h5netcdf") as stored:
                idata = stored.load()
        except Exception as error:  # A damaged file can make its readers fail in any way.
            raise InputError(f"{idata} cannot be read as netCDF: {error}") from error
    elif isinstance(idata, pm.variational.Approximation):
        idata = idata.sample(DEFAULT_DRAWS, random_seed=seed % 2**31)
    elif isinstance(idata, xr.Dataset):
        idata = xr.DataTree.from_dict({"posterior": idata})
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise InputError(
            "Expected a DataTree with a posterior group, or a netCDF file; got a "
            f"{type(idata).__name__}."
        )
    return idata


def read_draws(run: Run, posterior: Any) -> Draws:
    """Of the model's variables and Deterministics, those that were given."""
    values: Values = {}
    for name in filter(posterior.__contains__, run.density.promised):
        array, shape = posterior[name], run.naming.shapes[name]
        if not {"chain", "draw"} <= set(array.dims):
            raise InputError(
                f"The draws of {name} need the dimensions chain and draw; they have {array.dims}."
            )
        dims = [dim for dim in run.naming.dims.get(name, ()) if dim and dim in array.dims]
        array = array.transpose("chain", "draw", *(dims if len(dims) == len(shape) else []), ...)
        if array.shape[2:] != shape:
            raise InputError(
                f"{name} has shape {shape} in the model but {array.shape[2:]} in the draws."
            )
        for dim in dims:  # the same labels may come in another order
            labels = list(run.naming.coords.get(dim, ()))
            if (
                dim in array.coords
                and labels
                and set(labels) == set(array[dim].values.tolist())
                and len(set(labels)) == len(labels)
            ):
                places = {label: i for i, label in enumerate(array[dim].values.tolist())}
                array = array.isel({dim: [places[label] for label in labels]})
        is_free = any(v.name == name for v in run.density.variables)
        if not array.size or (is_free and not np.isfinite(array.values).all()):
            raise InputError(f"The draws of {name} are empty, or hold NaN or infinity.")
        values[name] = array.values.reshape(-1, run.naming.size(name)).astype(float)
    return Draws(run.density, values, chains=posterior.sizes["chain"], is_chain=True)


def deterministic_checks(draws: Draws) -> list[Check]:
    """One, if Deterministics were given: are they the model's, at the same draws?"""
    names = [x.name for x in draws.density.graphs.deterministics if x.name in draws.values]
    free = replace(draws, values={k: x for k, x in draws.values.items() if k not in names})
    gaps = {}
    for name in names:
        given, right = (evenly(x, _COMPARED) for x in (draws.get(name), np.arange(len(free))))
        right = free.rows(right).get(name)
        same = np.isclose(given, right, rtol=_SINGLE, atol=0, equal_nan=True)
        with np.errstate(all="ignore"):
            gap = np.sqrt(np.mean(np.where(same, 0, given - right) ** 2, axis=0)) / right.std(
                axis=0
            )
        gaps[name] = np.where(same.all(axis=0), 0, np.nan_to_num(gap, nan=np.inf)).max()
    if not gaps:
        return []
    name = max(sorted(gaps), key=gaps.__getitem__)
    passed, limit = gaps[name] <= TOLERANCE / 10, TOLERANCE / 10
    message = (
        f"the draws of {name} are {'' if passed else 'not '}what the model makes of the others"
    )
    return [Check("Deterministics", passed, gaps[name], limit, message, "check its model and data")]


def _support_checks(draws: Draws) -> list[Check]:
    """One that fails, if some draws are values that the model rules out.

    A draw that has rounded to its variable's bound has infinite coordinates, and is let be.
    """
    density, target = draws.density, draws.density.target
    points = density.free(draws.free)
    inside = np.where(np.isinf(points).any(axis=1, keepdims=True), target.start, points)
    is_fraction = target.discrete & (points != np.round(points))
    is_outside = np.isnan(points) | is_fraction
    impossible = is_outside.any(axis=1) | ~(target.logp(inside) > -np.inf)
    if not impossible.any():
        return []
    names = target.names(is_outside.any(axis=0)) if is_outside.any() else "the model"
    message = f"{impossible.sum():,} of {len(points):,} draws are outside the support of {names}"
    return [Check("support", False, impossible.mean(), 0, message, "use pk.fit")]


def run_check(run: Run, idata: Any, budget: float | None = DEFAULT_BUDGET) -> Fit:
    density, tree = run.density, as_tree(idata, run.seed())
    draws = read_draws(run, with_helpers(run.model, tree["posterior"].to_dataset()))
    if missing := [v.name for v in density.variables if v.name not in draws.values]:
        raise InputError(
            f"The posterior has no draws of {missing[0]}. It has: "
            f"{', '.join(map(str, tree['posterior'].data_vars))}."
        )
    run.clock.lap("compile")
    counts = without_poles(density, count_moments(density), draws.free)
    columns, values = run.columns(counts), draws.promised()
    stats = tree["sample_stats"].to_dataset() if "sample_stats" in tree.children else {}
    checks = [*_support_checks(draws), *deterministic_checks(draws)]
    if "diverging" in stats:
        checks.append(
            divergence_check(stats["diverging"].values, "raise target_accept, or use pk.fit")
        )
    if draws.chains > 1:
        # The error itself is measured below, so its Monte Carlo estimate is not needed.
        checks += mcmc_checks(values, draws.chains, columns, "use pk.fit")[:2]
    vouched = None
    try:
        reference = reference_fit(run, budget)
    except NoTrustedFitError as error:
        why = (
            "no trusted fit was found to measure against "
            f"({error.attempts[-1].outcome.rstrip('.')})"
        )
        accuracy = [not_measured(why, "reparameterise the model, or allow more time")]
    else:
        accuracy = _accuracy(run, values.columns(np.arange(values.width)), reference, counts)
        vouched = reference.source.sample
    kept = {name: array.values for name, array in stats.items() if array.dims == ("chain", "draw")}
    posterior = run.posterior(
        counts, lambda *_: draws, sample_stats=kept, is_chain=True, is_approximate=True
    )
    return run.finish("external", posterior.vouched_by(vouched), [*accuracy, *checks])


def reference_fit(run: Run, budget: float | None = DEFAULT_BUDGET) -> Fit:
    """Return a trusted fit whose own error is small enough to measure others by."""
    least = affordable(_REFERENCE_ROOM, run.density.target.dim, run.least_draws, _REFERENCE_DRAWS)
    own = Run.of(run.model, run.rng, density=run.density)
    return run_fit(replace(own, least_draws=least, precision=_PRECISION), budget)


def _accuracy(run: Run, values: Array, reference: Fit, moment_counts: Array) -> list[Check]:
    source, columns = reference.source, run.density.columns.items()
    right, found = reported_moments(source), Moments.weighted(values, None)
    marginals = [reference[name].ravel()[e] for name, (_, e) in columns]
    heavy = moment_counts < 2
    for name, (part, elements) in columns:  # the reference refines what its draws do not show
        if not source.is_variable(Quantity.of(run.density, name)):
            law = reference[name].quick().law
            right.mean[part], right.sd[part] = law.moments_of(elements)
    if (heavy := heavy | ~np.isfinite(right.sd)).any():
        quartiles = [marginal.quick().ppf(STAND_INS[:, None]) for marginal in marginals]
        right = right.robust(heavy, np.hstack(quartiles))
        found = found.robust(heavy, np.quantile(values, STAND_INS, axis=0))
    noise = right.sd / np.sqrt(
        np.concatenate([source.effective_size(n, e) for n, (_, e) in columns])
    )
    right = replace(right, noise=noise * UNITS)
    return Errors.of(found, right, run.columns(np.full(heavy.size, 2))).checks("use pk.fit")
