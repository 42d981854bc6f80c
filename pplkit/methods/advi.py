"""Gaussian variational inference on fixed draws, run to convergence."""

from functools import cache
from typing import Literal

import numpy as np
import pymc as pm
from scipy import linalg

from pplkit.checks.accuracy import Errors
from pplkit.checks.importance import Component, normal_points
from pplkit.checks.survey import anchor, finite_moments
from pplkit.clock import check_time
from pplkit.density.climb import climb
from pplkit.density.node import Array
from pplkit.density.peak import shrink, stretch
from pplkit.density.target import Target
from pplkit.errors import InputError, NotApplicableError, TooLargeError
from pplkit.methods.approximation import (
    coordinate_labels,
    measured,
    measured_evidence,
    normal_posterior,
)
from pplkit.methods.run import Names, Run, Seed, named_method
from pplkit.results.checks import Check
from pplkit.results.fit import Fit, Gaussian

MAX_FULLRANK = 500
# Up to this many coordinates there are enough fixed draws to have exactly the right covariance.
_MAX_WHITENED = 1000
_MAX_RESPONSE = 500
# The ELBO's greatest slope, in sds of the approximation, at which it has converged.
_TOLERANCE, _GOOD_ENOUGH = 1e-5, 1e-2
_RESTARTS, _ITERATIONS = 12, 120


def advi(
    model: pm.Model | None = None,
    *,
    family: Literal["meanfield", "fullrank"] = "meanfield",
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    var_names: Names = None,
) -> Fit:
    """Fit the normal on the unconstrained scale that maximises the ELBO.

    The ELBO is averaged over one fixed set of quasi-random draws, so it is a smooth function that
    L-BFGS can maximise, with nothing to tune. The result is exact for a normal posterior.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    family : {"meanfield", "fullrank"}
        Independent coordinates, or a full covariance matrix.
    random_seed, progressbar, draws, var_names
        As for `laplace`.

    Returns
    -------
    Fit
        With `gaussian`, `elbo` and the measured error. A mean-field fit also has linear-response
        sds, in `gaussian.linear_response_sd` and `summary()`.

    Raises
    ------
    DiscreteVariableError, ImproperPosteriorError, NotApplicableError, TooLargeError

    References
    ----------
    Giordano, Ingram and Broderick (2024). Black box variational inference with a deterministic
    objective: faster, more accurate, and even more black box.
    """
    return named_method(
        "advi", progressbar, lambda: run_advi(Run(model, random_seed, draws, var_names), family)
    )


def run_advi(run: Run, family: str) -> Fit:
    if family not in ("meanfield", "fullrank"):
        raise InputError(f"family must be 'meanfield' or 'fullrank'; got {family!r}.")
    density, full = run.density, family == "fullrank"
    density.require_continuous("advi")
    target = density.target
    if full and target.dim > MAX_FULLRANK:
        raise TooLargeError(
            f"{target.dim:,} coordinates are past the limit of {MAX_FULLRANK} for full-rank ADVI. "
            "Use family='meanfield', which scales, or pk.laplace."
        )
    run.clock.lap("compile")
    finite_moments(density)
    start = anchor(density)
    run.clock.lap("check")
    z = _fixed_draws(target, full, run.rng)
    if full:
        root = (
            np.linalg.cholesky(start.root @ start.root.T)
            if start.root.ndim == 2
            else np.diag(start.root)
        )
    else:
        root = np.diag(start.precision) ** -0.5 if start.root.ndim == 2 else start.root
    mean, root, elbo, slope = _maximise(target, z, start.point, root, start.root)
    response = cache(lambda: None if full else _linear_response(target, z, mean, root))
    posterior = normal_posterior(run, mean, root, response)
    gaussian = Gaussian(
        coordinate_labels(run), mean.copy(), "unconstrained", root, _response=response
    )
    run.clock.lap("run")

    def remedy(errors: Errors) -> str:
        too_narrow = np.nanmin(errors.ratio, initial=1) < 0.9 and target.dim > 1
        return "use family='fullrank'" if too_narrow and not full else "use pk.fit"

    checks, sample = measured(run, posterior, Component(mean, root, 1.0), remedy)
    message = f"the ELBO's greatest remaining slope is {slope:.1g}"
    checks.append(
        Check("convergence", slope < _GOOD_ENOUGH, slope, _GOOD_ENOUGH, message, "use pk.fit")
    )
    evidence = measured_evidence(float(elbo[-1]), "the ELBO, a lower bound", sample)
    return run.finish("advi", posterior, checks, evidence, gaussian, elbo)


def _fixed_draws(target: Target, full: bool, rng: np.random.Generator) -> Array:
    """Antithetic draws with exactly unit covariance, which makes the ELBO of a normal exact."""
    affordable = np.clip(1e6 / (target.work + target.dim), 16, 1024)
    whitened = target.dim <= _MAX_WHITENED
    needed = (4 * target.dim if full else target.dim + 1) if whitened else 32
    half = normal_points(2 ** int(np.ceil(np.log2(max(affordable, needed)))), target.dim, rng)
    if whitened:
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = np.sqrt(len(half)) * left @ right
    else:
        half /= np.sqrt((half**2).mean(axis=0))
    return np.vstack([half, -half])


def _maximise(
    target: Target, z: Array, mean: Array, root: Array, metric: Array
) -> tuple[Array, Array, Array, float]:
    """Run L-BFGS in coordinates scaled by the current fit, rescaling as the fit moves."""
    for _ in range(40):
        impossible = np.isinf(target.logp_and_gradient(mean + stretch(root, z))[0])
        if not impossible.any():
            break
        root = root / 4
    history: list[float] = []
    for _ in range(_RESTARTS):
        objective = _Objective(target, z, mean, root, metric)
        result = climb(objective, np.zeros((1, objective.size)), _ITERATIONS, _TOLERANCE)
        history += result.history[bool(history) :]
        mean, root = objective.unpack(result.points[0])
        slope = float(np.abs(objective(result.points)[1]).max())
        moved = np.abs(result.points).max() > 1
        if not moved and (result.converged[0] or len(result.history) < _ITERATIONS):
            break
        metric = root if root.ndim == 2 else _metric(target, z, mean, root)
    margin = mean + stretch(root, 1.01 * z)
    if not np.isfinite(history[-1]) or (
        slope > _GOOD_ENOUGH and np.isinf(target.logp(margin)).any()
    ):
        names = ", ".join(v.name for v in target.variables)
        raise NotApplicableError(
            f"The density is zero on part of the declared support of {names}, close to its mass, "
            "so every normal has an ELBO of minus infinity. Declare the bound in the prior, or "
            "use pk.fit."
        )
    return mean, root, np.array(history), slope


class _Objective:
    """The ELBO and its gradient, as a function of changes to a mean and a root."""

    def __init__(self, target: Target, z: Array, mean: Array, root: Array, metric: Array) -> None:
        self.target, self.z, self.mean, self.root, self.metric = target, z, mean, root, metric
        self.below = np.tril_indices(target.dim if root.ndim == 2 else 0, -1)
        self.size = 2 * target.dim + self.below[0].size

    def _factor(self, change: Array) -> Array:
        d = self.target.dim
        # The ELBO's curvature in a log sd is 2, against 1 in the other coordinates.
        factor = np.exp(change[d : 2 * d] / np.sqrt(2))
        if self.root.ndim == 2:
            factor = np.diag(factor)
            factor[self.below] = change[2 * d :]
        return factor

    def unpack(self, change: Array) -> tuple[Array, Array]:
        factor = self._factor(change)
        root = self.root * factor if factor.ndim == 1 else self.root @ factor
        return self.mean + stretch(self.metric, change[: self.target.dim]), root

    def __call__(self, changes: Array) -> tuple[Array, Array]:
        z, factor = self.z, self._factor(changes[0])
        mean, root = self.unpack(changes[0])
        values, slopes = self.target.logp_and_gradient(mean + stretch(root, z))
        widths = root if root.ndim == 1 else np.diag(root)
        elbo = values.mean() + np.log(widths * np.sqrt(2 * np.pi * np.e)).sum()
        if root.ndim == 1:
            by_width, by_rest = np.einsum("ij,ij->j", slopes, z) / len(z) * root, np.empty(0)
        else:
            by_factor = (slopes @ self.root).T @ z / len(z)
            by_width, by_rest = np.diag(by_factor) * np.diag(factor), by_factor[self.below]
        by_mean = shrink(self.metric, slopes.mean(axis=0))
        return np.array([elbo]), np.r_[by_mean, (by_width + 1) / np.sqrt(2), by_rest][None]


def _metric(target: Target, z: Array, mean: Array, sd: Array) -> Array:
    """A root of the inverse of the expected Hessian, which Stein's lemma gives from gradients."""
    if target.dim > _MAX_WHITENED:
        return sd
    expected = -(target.logp_and_gradient(mean + sd * z)[1] * sd).T @ z / len(z)
    roots, vectors = np.linalg.eigh((expected + expected.T) / 2)
    return sd[:, None] * vectors / np.sqrt(np.maximum(np.abs(roots), 1e-8))


def _linear_response(target: Target, z: Array, mean: Array, sd: Array) -> Array | None:
    """The sds from the inverse Hessian of the ELBO: how the means would respond to a tilt."""
    d = target.dim
    if d > _MAX_RESPONSE or len(z) * d * target.work > 2e10:
        return None
    points, hessian = mean + sd * z, np.zeros((2 * d, 2 * d))
    for j in range(d):
        check_time()
        column = target.curvature(points, (sd * (np.arange(d) == j))[None]) * sd
        both = np.hstack([column, column * z])
        hessian[:, j], hessian[:, d + j] = both.mean(axis=0), z[:, j] @ both / len(z)
    hessian[d:, d:] -= np.diag((target.logp_and_gradient(points)[1] * sd * z).mean(axis=0))
    try:
        inverse = linalg.cho_solve(linalg.cho_factor((hessian + hessian.T) / 2), np.eye(2 * d, d))
    except linalg.LinAlgError:  # not at a maximum
        return None
    return sd * np.sqrt(np.diag(inverse))
