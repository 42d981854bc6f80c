"""Laplace's approximation at every mode, corrected by importance sampling."""

import numpy as np

from pplkit.checks.accuracy import independent_noise, noise_check, noise_limit
from pplkit.checks.importance import MAX_DIM, extended, importance_sample
from pplkit.checks.modes import modes_check, modes_of
from pplkit.checks.poles import without_poles
from pplkit.checks.survey import components, finite_moments, rounding_checks
from pplkit.checks.tails import existence_check
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.methods.posterior import Draws
from pplkit.methods.run import Run
from pplkit.results.fit import Fit
from pplkit.structure.reduced import reduced_of


def run_importance(run: Run, precision: float = 1.0) -> Fit:
    """`precision` divides the Monte Carlo error that is aimed at."""
    density, reduced = run.density, reduced_of(run.density)
    target = reduced.target
    if not reduced.is_marginal:
        raise NotApplicableError(
            f"{', '.join(v.name for v in density.discrete)} cannot be summed out."
        )
    if target.dim > MAX_DIM:
        raise TooLargeError(f"{target.dim:,} coordinates are past its limit of {MAX_DIM:,}.")
    run.clock.lap("compile")
    moments, modes = finite_moments(density), modes_of(density, target)
    if modes.funnel or not modes.peaks:
        raise NotApplicableError(
            "The posterior has a funnel, whose neck importance weights cannot see."
        )
    if (moments < 2).any():
        label = run.columns(moments).label(int(np.argmin(moments)))
        raise NotApplicableError(f"The tails of {label} are too heavy for importance weights.")
    run.clock.lap("check")
    sample = importance_sample(target, components(target, modes), run.rng)
    if not sample.ess:
        raise NotApplicableError("No draw from the approximation has positive density.")
    # A cheap density can afford more than the promise needs.
    limit = noise_limit(moments.size) / precision
    ess = 1.1 * limit**-2 * (3 if target.work + 30 * moments.size < 1e4 else 1)
    for _ in range(3):
        sample = extended(target, sample, ess, run.rng, moments.size)
        values = reduced.complete(sample.points, run.rng)
        rows = _resampled(sample.weights, run.count(), run.rng)
        moments = without_poles(density, moments, [v[rows] for v in values])
        columns = run.columns(moments)
        noise = independent_noise(density.watched_values(values), sample.weights, columns)
        if noise.max() <= limit:
            break
        ess = 1.3 * sample.ess * min(noise.max() / limit, 10) ** 2
    run.clock.lap("run")
    remedy = "use pk.gibbs or pk.nuts"
    checks = [
        *sample.checks(remedy),
        *rounding_checks(reduced, sample),
        noise_check(noise, columns, remedy),
        modes_check(target, modes, sample.points[rows], remedy),
        existence_check(),
    ]
    posterior = run.posterior(
        moments,
        make_draws=lambda: Draws.of(density, [v[rows] for v in values]),
        make_sample=lambda: Draws.of(density, values, sample.weights),
    )
    return run.finish("importance", posterior, checks, sample.evidence)


def _resampled(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling, which repeats no draw more than it must, in random order."""
    marks = (np.arange(count) + rng.random()) / count
    below = np.cumsum(weights)
    return rng.permutation(np.searchsorted(below / below[-1], marks))
