"""The verdict on draws that came from another tool."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pplkit.checks.accuracy import STAND_INS, Errors, Moments, not_measured
from pplkit.checks.mcmc import divergence_check, mcmc_checks
from pplkit.checks.verdict import Check
from pplkit.errors import InputError
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.methods.approximation import reported_moments
from pplkit.methods.run import DEFAULT_DRAWS, Run, Seed, named_method
from pplkit.numerics.arrays import Array, affordable, weighted_moments
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit, NoTrustedFitError
from pplkit.workflow.fit import DEFAULT_BUDGET, run_fit

# Draws in each chain of a sampler that serves as the reference, to keep its own error small.
# Fewer are taken if they would hold more numbers than this.
_REFERENCE_DRAWS, _REFERENCE_ROOM = 8000, 5e6
# For the same reason, importance sampling aims at this many times less error.
_PRECISION = 3


def check(
    model: pm.Model | None,
    idata: Any,
    *,
    time_budget: float | None = DEFAULT_BUDGET,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Fit:
    """Judge draws from any tool by the same promise as pplkit's own fits.

    Their means and sds are measured against a trusted fit of the model, since draws from a wrong
    approximation pass every MCMC diagnostic. Draws from several chains get those diagnostics too.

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
            with xr.open_datatree(idata, engine="h5netcdf") as stored:
                idata = stored.load()
        except (OSError, ValueError) as error:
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


def _read(run: Run, posterior: Any) -> Draws:
    values = []
    for v in run.density.variables:
        if v.name not in posterior:
            raise InputError(
                f"The posterior has no draws of {v.name}. It has: "
                f"{', '.join(map(str, posterior.data_vars))}."
            )
        array = posterior[v.name]
        if not {"chain", "draw"} <= set(array.dims):
            raise InputError(
                f"The draws of {v.name} need the dimensions chain and draw; they have {array.dims}."
            )
        dims = [dim for dim in run.naming.dims.get(v.name, ()) if dim and dim in array.dims]
        array = array.transpose("chain", "draw", *(dims if len(dims) == len(v.shape) else []), ...)
        if array.shape[2:] != v.shape:
            raise InputError(
                f"{v.name} has shape {v.shape} in the model but {array.shape[2:]} in the draws."
            )
        for dim in dims:  # the same labels may come in another order
            labels = list(run.naming.coords.get(dim, ()))
            if (
                dim in array.coords
                and labels
                and set(labels) == set(array[dim].values.tolist())
                and len(set(labels)) == len(labels)
            ):
                array = array.sel({dim: labels})
        if not array.size or not np.isfinite(array.values).all():
            raise InputError(f"The draws of {v.name} are empty, or hold NaN or infinity.")
        values.append(array.values.reshape(-1, v.size).astype(float))
    return Draws.of(run.density, values, chains=posterior.sizes["chain"])


def run_check(run: Run, idata: Any, budget: float | None = DEFAULT_BUDGET) -> Fit:
    density, tree = run.density, as_tree(idata, run.seed())
    draws = _read(run, tree["posterior"].to_dataset())
    run.clock.lap("compile")
    counts = without_poles(density, count_moments(density), draws.free)
    columns, values = run.columns(counts), density.promised_values(draws.free)
    stats = tree["sample_stats"].to_dataset() if "sample_stats" in tree.children else {}
    checks = []
    if "diverging" in stats:
        checks.append(
            divergence_check(stats["diverging"].values, "raise target_accept, or use pk.fit")
        )
    if draws.chains > 1:
        # The error itself is measured below, so its Monte Carlo estimate is not needed.
        checks += mcmc_checks(
            values.reshape(draws.chains, -1, values.shape[1]), columns, "use pk.fit"
        )[:2]
    try:
        reference = _reference(run, budget)
    except NoTrustedFitError as error:
        why = (
            "no trusted fit was found to measure against "
            f"({error.attempts[-1].outcome.rstrip('.')})"
        )
        accuracy = [not_measured(why, "reparameterise the model, or allow more time")]
    else:
        accuracy = _accuracy(run, values, reference, counts)
    kept = {name: array.values for name, array in stats.items() if array.dims == ("chain", "draw")}
    posterior = run.posterior(counts, lambda _: draws, sample_stats=kept, is_chain=True)
    return run.finish("external", posterior, [*accuracy, *checks])


def _reference(run: Run, budget: float | None) -> Fit:
    least = affordable(_REFERENCE_ROOM, run.density.target.dim, run.least_draws, _REFERENCE_DRAWS)
    own = Run.of(run.model, run.rng, density=run.density)
    return run_fit(replace(own, least_draws=least, precision=_PRECISION), budget)


def _accuracy(run: Run, values: Array, reference: Fit, moment_counts: Array) -> list[Check]:
    source, columns = reference.source, run.density.columns.items()
    right, found = reported_moments(source), Moments(*weighted_moments(values, None))
    if (heavy := moment_counts < 2).any():
        exact = [reference[name].ravel()[e].ppf(STAND_INS[:, None]) for name, (_, e) in columns]
        right = right.robust(heavy, np.hstack(exact))
        found = found.robust(heavy, np.quantile(values, STAND_INS, axis=0))
    noise = right.sd / np.sqrt(
        np.concatenate([source.effective_size(n, e) for n, (_, e) in columns])
    )
    right = replace(right, mean_error=noise, sd_error=noise)
    return Errors.of(found, right, run.columns(np.full(heavy.size, 2))).checks("use pk.fit")
