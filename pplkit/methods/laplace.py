"""The posterior mode, and Laplace's normal approximation about it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal

import numpy as np
import pymc as pm
from scipy import stats

from pplkit.clock import progress
from pplkit.density.agreement import compare_with_pymc, probe_count
from pplkit.density.interface import MAX_DENSE, Target
from pplkit.density.model import Density
from pplkit.errors import InputError, TooLargeError
from pplkit.geometry.bulk import central_peak
from pplkit.geometry.modes import DECIMALS, modes_of
from pplkit.geometry.peak import Peak, find_peak, first_peak, require_mode
from pplkit.geometry.tails import count_moments
from pplkit.graph.derivatives import gradient
from pplkit.graph.evaluators.program import Program
from pplkit.graph.node import symbol
from pplkit.methods.approximation import (
    approximate_evidence,
    by_name_only,
    coordinate_labels,
    error_checks,
    normal_posterior,
    sample_size,
)
from pplkit.methods.run import Names, Run, Seed, named_method, with_fallback
from pplkit.numerics.arrays import Array, affordable, slices, split
from pplkit.numerics.laws import Law, Named
from pplkit.numerics.normal import Normal, even_points
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit, Gaussian
from pplkit.results.posterior import Posterior
from pplkit.structure.reduced import reduced_of

type Scale = Literal["natural", "unconstrained"]

# The work to spend on counting the mass outside the support, and the fewest draws for it.
_OUTSIDE_WORK, _FEWEST = 1e8, 256


def find_map(
    model: pm.Model | None = None,
    *,
    scale: Scale = "natural",
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    var_names: Names = None,
) -> dict[str, Array]:
    """Find the highest mode, by Newton's method on the exact Hessian from several starts.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    scale : {"natural", "unconstrained"}
        "natural" maximises the density of the declared variables, as `pm.find_MAP` does.
        "unconstrained" maximises that of their transforms, which includes the Jacobian.
    random_seed, progressbar, draws, var_names
        As for every method. The result depends on neither the seed nor `draws`.

    Returns
    -------
    dict
        The values of the free variables and Deterministics at the mode, by name.

    Raises
    ------
    NoModeError
        Or a subclass, for a mode on the boundary, a saddle or a singular direction.
    DiscreteVariableError

    References
    ----------
    Nocedal and Wright (2006). Numerical Optimization, chapter 3.
    """
    with progress("find_map", progressbar):
        return with_fallback(
            partial(_highest, scale=scale), Run.of(model, random_seed, draws, var_names)
        )


def _highest(run: Run, scale: str) -> dict[str, Array]:
    density, target = run.density, _target(run, scale, "find_map")
    normal = _best_mode(run, target, lambda peak: peak.logp).normal
    z = np.random.default_rng(0).standard_normal((probe_count(density), target.dim))
    compare_with_pymc(density, normal.at(z))
    found = Draws.of(density, density.natural(normal.mean[None]))
    return {name: found.get(name).reshape(run.naming.shapes[name]) for name in run.var_names}


def laplace(
    model: pm.Model | None = None,
    *,
    scale: Scale = "unconstrained",
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    var_names: Names = None,
) -> Fit:
    """Approximate the posterior by the normal with its mode and its exact curvature there.

    Of several modes, it takes the one with the most mass.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    scale : {"unconstrained", "natural"}
        "unconstrained" fits the transformed variables, Jacobian included, and carries the result
        back. "natural" is the textbook normal on the declared variables, which may put mass
        outside their support: see `fit.gaussian.mass_outside`.
    random_seed : int or Generator, optional
    progressbar : bool
        Show a bar if the work takes more than a second.
    draws : int, optional
        How many draws go in `idata`; 4,000 by default.
    var_names : list of str, optional
        The variables to keep.

    Returns
    -------
    Fit
        With `gaussian`, Laplace's estimate of the evidence, and the measured error.

    Raises
    ------
    NoModeError, DiscreteVariableError, ImproperPosteriorError, TooLargeError

    References
    ----------
    Tierney and Kadane (1986). Accurate approximations for posterior moments and marginal
    densities.
    """
    run = Run.of(model, random_seed, draws, var_names)
    return named_method("laplace", progressbar, partial(run_laplace, scale=scale), run)


def describe(density: Density) -> str:
    density.require_continuous("laplace")
    _require_dense(density.target)
    return "Every variable is continuous; it also needs an interior mode."


def _require_dense(target: Target) -> None:
    if target.dim > MAX_DENSE:
        raise TooLargeError(
            f"laplace needs a dense Hessian, and {target.dim:,} coordinates are past its limit of "
            f"{MAX_DENSE:,}. Use pk.advi, pk.cavi or pk.gibbs, which scale."
        )


def _target(run: Run, scale: str, method: str) -> Target:
    if scale not in ("natural", "unconstrained"):
        raise InputError(f"scale must be 'natural' or 'unconstrained'; got {scale!r}.")
    run.density.require_continuous(method)
    transformed = any(v.transform for v in run.density.variables)
    return run.density.natural_target if scale == "natural" and transformed else run.density.target


def _best_mode(run: Run, target: Target, merit: Callable[[Peak], float]) -> Peak:
    """With a full Hessian if the size allows. A funnel's neck gives way to a smooth mode."""
    first = first_peak(target)
    if first.ending not in ("mode", "boundary", "kink"):
        require_mode(target, first)
    peaks = [peak for peak in modes_of(target, run.density).peaks if peak.ending != "slab"]
    if reduced_of(run.density).target is not run.density.target:  # a hierarchy's mass is elsewhere
        found = find_peak(target, central_peak(run.density).point)
        peaks += [found] * found.is_mode
    peak = max(peaks or [first], key=lambda p: round(merit(p), DECIMALS))
    if peak.normal.is_diagonal and peak.is_mode and target.dim <= MAX_DENSE:
        peak = find_peak(target, peak.point, dense=True)
    require_mode(target, peak)
    return peak


def run_laplace(run: Run, scale: str = "unconstrained") -> Fit:
    density, target = run.density, _target(run, scale, "laplace")
    _require_dense(target)
    run.clock.lap("compile")
    first_peak(target)
    run.clock.lap("run")
    peak = _best_mode(run, target, lambda peak: peak.log_mass)
    count_moments(density)
    run.clock.lap("check")
    if scale == "natural":
        posterior, gaussian = _natural(run, peak)
        jacobian = density.target.at(peak.point) - peak.logp
    else:
        posterior, jacobian = normal_posterior(run, peak.normal), 0.0
        gaussian = Gaussian(coordinate_labels(run), scale, peak.normal)
    run.clock.lap("run")
    remedy = (
        "use pk.fit"
        if scale == "unconstrained" or target is density.target
        else "try scale='unconstrained', or use pk.fit"
    )
    posterior, checks, mass = error_checks(run, posterior, peak.normal, lambda _: remedy)
    evidence = approximate_evidence(
        peak.log_mass + float(jacobian), "Laplace's approximation", mass
    )
    return run.finish("laplace", posterior, checks, evidence, gaussian)


def _natural(run: Run, peak: Peak) -> tuple[Posterior, Gaussian]:
    """Where the slope is zero, the Hessian changes scale by the transform's Jacobian alone."""
    density, target = run.density, run.density.target
    values = [target.promised[v.name] for v in density.variables]
    picks = [symbol("pick", size) for _, size in values]
    slopes = gradient(
        [(node, pick) for (node, _), pick in zip(values, picks, strict=True)], target.inputs
    )
    program = Program(
        [*target.inputs, *picks], [(s, x.size) for s, x in zip(slopes, target.inputs, strict=True)]
    )
    sizes = [size for _, size in values]
    unit = split(np.eye(sum(sizes)), sizes)
    root = np.hstack(program(*target.split(peak.point[None]), *unit)) @ peak.normal.full_root
    natural = Normal(np.hstack(density.natural(peak.point[None]))[0], root)
    mean, sd, seed = natural.mean, natural.sd, run.seed()
    parts = dict(zip((v.name for v in density.variables), slices(sizes), strict=True))
    derived = [name for name in density.promised if name not in parts]

    def normal(z: Array) -> list[Array]:
        return split(natural.at(z), sizes)

    def draws(z: Array) -> Draws:
        """Draws at which a Deterministic is undefined give way to others."""
        found = normal(z)
        defined = (
            np.isfinite(density.promised_values(found)).all(axis=1)
            if derived
            else np.ones(len(z), bool)
        )
        rows = np.resize(np.flatnonzero(defined), len(z))
        return Draws.of(density, [v[rows] for v in found])

    def law(name: str) -> Law | None:
        varies = name in parts and (sd[parts[name]] > 0).all()
        return Named(stats.norm, loc=mean[parts[name]], scale=sd[parts[name]]) if varies else None

    def spread() -> Array:
        return even_points(sample_size(run), target.dim, np.random.default_rng(seed))

    posterior = run.posterior(
        None,
        lambda count, rng: draws(rng.standard_normal((count, target.dim))),
        make_sample=cache(lambda: draws(spread())),
        make_law=by_name_only(density, law),
    )
    labels = [label for name in parts for label in run.naming.labels(name)]
    outside = _mass_outside(
        run, mean, sd, normal(spread()[: affordable(_OUTSIDE_WORK, target.work, _FEWEST, np.inf)])
    )
    return posterior, Gaussian(labels, "natural", natural, outside)


def _mass_outside(run: Run, mean: Array, sd: Array, values: list[Array]) -> float:
    """Exact if the only limits are the bounds of one element; otherwise counted in `values`."""
    density = run.density
    points = density.free(values)
    beyond = ~np.isfinite(points).all(axis=1)
    walled = ~beyond & np.isinf(
        density.target.logp(np.where(beyond[:, None], density.target.start, points))
    )
    maps = [v.bijection for v in density.variables if v.bijection]
    if len(maps) < len(density.variables) or walled.any():
        return float(np.mean(beyond | walled))
    lower, upper = np.concatenate([m.lower for m in maps]), np.concatenate([m.upper for m in maps])
    tails = stats.norm.cdf(lower, mean, sd) + stats.norm.sf(upper, mean, sd)
    return float(tails.max() if np.count_nonzero(tails) <= 1 else max(tails.max(), beyond.mean()))
