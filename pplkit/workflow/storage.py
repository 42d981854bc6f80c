"""A fit as ArviZ's netCDF, or as a pickle, and back again with no new fitting.

Format 1 is `idata` with the `pplkit_*` attributes of its verdict. Format 2 adds more of those, and
the group `pplkit_arrays`: what the marginals know beyond `idata`, and the log density at a few
draws, by which a model is recognised.
"""

import json
import os
from dataclasses import asdict, replace
from io import StringIO
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pplkit.checks.accuracy import independent_noise, noise_check
from pplkit.checks.verdict import Check, Checks
from pplkit.density.bambi import with_helpers
from pplkit.density.model import PLACEHOLDER, Density
from pplkit.errors import InputError
from pplkit.files import replace_files
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.methods.registry import METHODS
from pplkit.methods.run import DEFAULT_DRAWS, Run
from pplkit.numerics.arrays import Array, evenly
from pplkit.numerics.laws import DISTRIBUTIONS, Law, Named
from pplkit.numerics.normal import Normal
from pplkit.results.draws import Draws
from pplkit.results.fit import Attempt, Evidence, Fit, Gaussian
from pplkit.results.naming import as_index, shown
from pplkit.results.posterior import Posterior
from pplkit.results.quantity import Quantity
from pplkit.workflow.check import as_tree, deterministic_checks, read_draws, reference_fit

FORMAT = 2
# The draws at which the log density is stored, and how closely a model must give it again.
_MARKED, _SAME = 5, 1e-7
# A Deterministic this small may be nothing but rounding, which differs between machines.
_NOISE = 1e-12


def save(fit: Fit, path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file, such as fit.nc.")
    tree = _as_stored(fit).map_over_datasets(_with_plain_coords)
    # HDF5 can crash the process after a write fails, so it writes only to memory.
    replace_files({path: bytes(tree.to_netcdf(engine="h5netcdf"))})
    return path


def load(path: str | os.PathLike[str], model: pm.Model | None = None) -> Fit:
    """Reopen a saved fit with its verdict, without fitting again.

    Its means and sds, and marginals of a named family, are as they were. All else comes from the
    stored draws.

    Parameters
    ----------
    path : str or Path
        From `Fit.save`, or `fit.idata.to_netcdf`.
    model : pm.Model, optional
        The one that was fitted; by default, that of the enclosing `with` block.

    Returns
    -------
    Fit

    Raises
    ------
    InputError
        If the model or its data differ from those that were fitted.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of a saved fit; got a {type(path).__name__}.")
    tree = as_tree(Path(path).expanduser(), 0)
    if "pplkit_method" not in tree.attrs:
        raise InputError(f"{path} was not saved by pplkit. Use pk.check to judge its draws.")
    if tree.attrs.get("pplkit_format", 1) > FORMAT:
        raise InputError(f"{path} was saved by a later pplkit. Upgrade to open it.")
    run = Run.of(model, 0)
    _require_same_data(run.density, tree)
    _require_same_coords(run, tree)
    return _restored(run, tree)


def pickled(fit: Fit) -> tuple[Any, tuple[Any, ...]]:
    """With the model, and the data as they were when it was fitted."""
    source, density = fit.source, fit.source.density
    model = source.model, source.naming, density.graphs, density.data, density.seen
    return _unpickled, (cloudpickle.dumps(model), _as_stored(fit))


def _unpickled(payload: bytes, tree: Any) -> Fit:
    model, naming, *parts = cloudpickle.loads(payload)
    return _restored(replace(Run.of(model, 0, density=Density(*parts)), naming=naming), tree)


# Writing


def _as_stored(fit: Fit) -> Any:
    source, tree = fit.source, fit.idata.copy()
    more: dict[str, Any] = {
        "seconds": dict(fit.seconds),
        "attempts": [asdict(attempt) for attempt in fit.attempts],
        "families": {},
        "var_names": fit.var_names,
    }
    arrays: dict[str, Array] = {"moment counts": source.moment_counts}
    for name in fit.var_names:
        law = fit[name].quick().law
        arrays[f"moments of {name}"] = np.array(law.moments())
        if (corrected := source.linear_response(name)) is not None:
            arrays[f"linear response of {name}"] = corrected
        if isinstance(own := getattr(law, "own", None), Named):
            more["families"][name] = own.distribution.name, list(own.arguments)
            arrays[f"arguments of {name}"] = np.array(list(own.arguments.values()))
    draws = source.sample if source.is_chain else source.draws
    if len(draws) < DEFAULT_DRAWS and not source.is_chain:
        draws = source.make_draws(DEFAULT_DRAWS, source.rng())
    is_whole = len(draws) == len(source.draws)
    for v in source.density.variables:
        if v.name in draws.values and not (is_whole and v.name in fit.var_names):
            arrays[f"draws of {v.name}"] = draws.values[v.name]
        if v.free in draws.values:
            arrays[f"coordinates of {v.name}"] = draws.values[v.free]
    if draws.has_all:
        arrays["log density"] = _marks(draws)
        for x in source.density.graphs.deterministics:
            arrays[f"marks of {x.name}"] = _marks_of(x.name, draws)
    if fit.elbo is not None:
        arrays["elbo"] = fit.elbo
    if gaussian := fit.gaussian:
        more["gaussian"] = gaussian.labels, gaussian.scale, gaussian.mass_outside
        arrays |= {"mean": gaussian.mean, "root": gaussian.compact_root}
        if (corrected := gaussian.linear_response_sd) is not None:
            arrays["linear response"] = corrected
    more["arrays"] = list(arrays)  # netCDF would not take every name
    numbered = enumerate(arrays.values())
    tree["pplkit_arrays"] = xr.Dataset(
        {f"a{i}": ([f"a{i}_{axis}" for axis in range(x.ndim)], x) for i, x in numbered}
    )
    tree.attrs |= {"pplkit_format": FORMAT, "pplkit_details": json.dumps(more)}
    return tree


def _marks(draws: Draws) -> Array:
    """Each term of the log density, at a few draws."""
    terms = [(term.total, 1) for term in draws.density.terms]
    few = [evenly(x, _MARKED) for x in draws.free]
    return np.hstack(draws.density.program(terms)(*few, rows=min(len(draws), _MARKED)))


def _marks_of(name: str, draws: Draws) -> Array:
    """Some elements of a Deterministic, worked out anew at a few draws."""
    few = draws.rows(evenly(np.arange(len(draws)), _MARKED))
    return draws.density.program([draws.density.promised[name]])(*few.free)[0]


def _with_plain_coords(group: Any) -> Any:
    """netCDF holds numbers, text and times with no zone, so other labels are stored as text."""
    odd = (
        dim for dim in group.dims if dim in group.coords and group[dim].dtype.kind not in "biufU"
    )
    labels = {dim: as_index(group.indexes[dim], dim) for dim in odd}
    is_plain = {dim: isinstance(x, pd.DatetimeIndex) and x.tz is None for dim, x in labels.items()}
    return group.assign_coords({dim: shown(x) for dim, x in labels.items() if not is_plain[dim]})


# Reading


def _require_same_data(density: Density, tree: Any) -> None:
    now = {rv.name: value for rv, value in density.observed.items()}
    now |= {x.name: density.data[x] for x in density.graphs.data if x in density.data}
    for group in filter(tree.children.__contains__, ("observed_data", "constant_data")):
        for name, stored in tree[group].data_vars.items():
            if name not in now or not np.array_equal(np.ravel(now[name]), np.ravel(stored), True):
                raise InputError(
                    f"The data {name} differ from those that were fitted. Give the model its old "
                    "data, or fit it again."
                )


def _require_same_coords(run: Run, tree: Any) -> None:
    posterior = tree["posterior"]
    for dim, labels in run.naming.coords.items():
        if dim in posterior.coords and set(shown(as_index(labels, dim))) != set(
            shown(as_index(posterior.indexes[dim], dim))
        ):
            raise InputError(f"The labels of {dim} differ from those that were fitted.")


def _differs(why: str) -> InputError:
    return InputError(f"The model or its data differ from those that were fitted: {why}.")


def _restored(run: Run, tree: Any) -> Fit:
    attrs, posterior = tree.attrs, tree["posterior"].to_dataset()
    more = json.loads(attrs.get("pplkit_details", "{}"))
    arrays = {
        name: tree[f"pplkit_arrays/a{i}"].values for i, name in enumerate(more.get("arrays", []))
    }
    own = more.get("var_names", posterior.data_vars)  # The user may have added others.
    names = tuple(str(name) for name in posterior.data_vars if name in own and name != PLACEHOLDER)
    if unknown := [name for name in names if name not in run.density.promised]:
        raise _differs(f"it has no {unknown[0]}")
    source = _posterior(replace(run, var_names=names), tree, more, arrays)
    table = pd.read_json(StringIO(attrs["pplkit_checks"]), orient="records", dtype=False)
    status = {"passed": True, "failed": False, "not checked": None}
    checks = [
        Check(x.check, status[x.status], np.nan if x.value is None else x.value, *x[4:7])
        for x in table.itertuples()
    ]
    if not more and source.sample.has_all:  # format 1 kept no more draws than were asked for
        columns = run.columns(source.moment_counts)
        noise = independent_noise(source.sample.promised(), None, columns)
        checks += [c for c in [noise_check(noise, columns, "fit it again")] if not c.passed]
    evidence = gaussian = None
    if "pplkit_log_evidence" in attrs:
        value, error, how = (attrs[f"pplkit_log_evidence{x}"] for x in ("", "_error", "_method"))
        evidence = Evidence(float(value), float(error), how)
    if "gaussian" in more:
        labels, scale, outside = more["gaussian"]
        normal, corrected = Normal(arrays["mean"], arrays["root"]), arrays.get("linear response")
        gaussian = Gaussian(labels, scale, normal, outside, lambda: corrected)
    if not (verdict := Checks(checks)).trusted:
        source = replace(source, doubt=verdict.verdict)
    elif source.is_approximate:  # What its checks did not see is measured when it is read.
        source = replace(source, make_reference=lambda: reference_fit(run).source.sample)
    attempts = tuple(Attempt(**attempt) for attempt in more.get("attempts", []))
    seconds, elbo = more.get("seconds", run.clock.seconds), arrays.get("elbo")
    return Fit(
        attrs["pplkit_method"], verdict, seconds, names, source, evidence, gaussian, elbo, attempts
    )


def _posterior(run: Run, tree: Any, more: dict[str, Any], arrays: dict[str, Array]) -> Posterior:
    density, method = run.density, METHODS.get(tree.attrs["pplkit_method"])
    is_chain = method.chains if method else tree.attrs["pplkit_method"] == "external"
    shown_draws = read_draws(run, with_helpers(run.model, tree["posterior"].to_dataset()))
    shown_draws = replace(shown_draws, is_chain=is_chain)
    stored = {v.name: arrays.get(f"draws of {v.name}") for v in density.variables}
    is_whole = all(x is None or len(x) == len(shown_draws) for x in stored.values())
    values = dict(shown_draws.values) if is_whole else {}
    values |= {name: x for name, x in stored.items() if x is not None}
    for v in density.variables:
        if (carried := arrays.get(f"coordinates of {v.name}")) is not None:
            values[v.free] = carried
    sample = replace(shown_draws, values=values)
    if "log density" in arrays:
        _require_same_density(sample, arrays["log density"])
    _require_same_deterministics(sample, shown_draws, arrays)
    counts = arrays.get("moment counts")
    if counts is None or counts.size != density.promised_size:
        counts = count_moments(density)
        counts = without_poles(density, counts, sample.free) if sample.has_all else counts

    def law(quantity: Quantity) -> Law | None:
        name = quantity.name
        if not quantity.is_named(density) or f"moments of {name}" not in arrays:
            return None
        if name in more["families"]:
            family, keys = more["families"][name]
            arguments = dict(zip(keys, arrays[f"arguments of {name}"], strict=True))
            return Named(DISTRIBUTIONS[family], **arguments)
        return sample.law(quantity, lambda: tuple(arrays[f"moments of {name}"]))

    def make_draws(count: int, rng: np.random.Generator) -> Draws:
        return shown_draws if count == run.draws else sample.resampled(count, rng)

    stats = tree["sample_stats"].data_vars if "sample_stats" in tree.children else {}
    saved = tree.drop_nodes("pplkit_arrays", errors="ignore")
    saved.attrs = {k: x for k, x in tree.attrs.items() if not str(k).startswith("pplkit_")}
    run = replace(run, draws=len(shown_draws), chosen=not sample.has_all)
    return run.posterior(
        counts,
        make_draws,
        make_sample=lambda: sample,
        make_law=law,
        linear_response=lambda name: arrays.get(f"linear response of {name}"),
        sample_stats={name: x.values for name, x in stats.items() if x.ndim == 2},
        is_chain=is_chain,
        is_approximate=method.approximate if method else is_chain,
        stored=saved,
    )


def _require_same_density(sample: Draws, stored: Array) -> None:
    terms = sample.density.terms
    if missing := [v.name for v in sample.density.variables if v.name not in sample.values]:
        raise _differs(f"it has a new variable, {missing[0]}")
    if len(terms) != stored.shape[1]:
        raise _differs(f"it has {len(terms)} variables and Potentials, and had {stored.shape[1]}")
    for term, now, before in zip(terms, _marks(sample).T, stored.T, strict=True):
        if not np.allclose(now, before, _SAME, _SAME, equal_nan=True):
            raise _differs(f"the log density of {term.name} has changed")


def _require_same_deterministics(sample: Draws, shown: Draws, arrays: dict[str, Array]) -> None:
    """By their marks; or, in a file that has none, by the draws of them in its posterior."""
    names = [x.name for x in sample.density.graphs.deterministics]
    marked = {name: arrays[key] for name in names if (key := f"marks of {name}") in arrays}
    for name, before in marked.items():
        now = _marks_of(name, sample)
        if now.shape != before.shape or not _is_same(now, before):
            raise _differs(f"{name} has changed")
    if not marked and (whole := next((x for x in (sample, shown) if x.has_all), None)):
        for check in deterministic_checks(whole):
            if not check.passed:
                raise _differs(check.message)


def _is_same(now: Array, before: Array) -> bool:
    size = np.abs(before[np.isfinite(before)]).max(initial=0)
    return np.allclose(now, before, _SAME, _SAME * size + _NOISE, equal_nan=True)
