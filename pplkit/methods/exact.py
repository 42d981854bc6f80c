"""The exact posterior: in closed form, by quadrature and summation, or by both."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pymc as pm

from pplkit.checks.poles import divisors, without_poles
from pplkit.checks.survey import finite_moments
from pplkit.checks.tails import existence, existence_check
from pplkit.density.model import Density
from pplkit.density.node import Array
from pplkit.density.prior import unguarded
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.methods.approximation import draws_check, sample_size
from pplkit.methods.lattice import MAX_DIM
from pplkit.methods.patches import MAX_COMBINATIONS, combinations_needed
from pplkit.methods.posterior import Draws
from pplkit.methods.run import Names, Run, Seed, named_method
from pplkit.methods.solutions import ClosedForm, Quadrature, Solution
from pplkit.results.checks import Check
from pplkit.results.fit import Fit
from pplkit.structure.analysis import structure_of
from pplkit.structure.collapse import Collapsed, collapsed_of

# The most draws, and numbers in all, behind the Deterministics that have no formula.
_MOST_DRAWS, _ROOM = 2**21, 4e7


def exact(
    model: pm.Model | None = None,
    *,
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    var_names: Names = None,
) -> Fit:
    """Find the posterior without approximation, where that can be done.

    Conjugate variables, and jointly normal blocks, are integrated out in closed form. Up to three
    continuous dimensions may be left, for quadrature, and discrete variables are summed over.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    random_seed, progressbar, draws, var_names
        As for `laplace`. The seed affects only what is computed from draws.

    Returns
    -------
    Fit
        With the evidence and its error. Marginals show their family, as in ``Gamma(34, 6)``.

    Raises
    ------
    TooLargeError
        If too much is left once the conjugate variables are integrated out.
    ImproperPosteriorError

    References
    ----------
    Bernardo and Smith (1994). Bayesian Theory, section 5.2.
    Trefethen and Weideman (2014). The exponentially convergent trapezoidal rule.
    """
    return named_method(
        "exact", progressbar, lambda: run_exact(Run(model, random_seed, draws, var_names))
    )


def plan(density: Density) -> Collapsed:
    """What can be integrated in closed form. Raises if too much is left."""
    collapsed = collapsed_of(structure_of(density))
    smooth = [v for v in collapsed.rest if not v.discrete]
    dim = sum(v.free.size for v in smooth)
    if dim > MAX_DIM:
        raise TooLargeError(
            f"{', '.join(v.name for v in smooth)} cannot be integrated in closed form, and "
            f"{dim:,} dimensions are past the limit of {MAX_DIM} for quadrature. Use pk.fit."
        )
    if combinations_needed(density, collapsed.rest) > MAX_COMBINATIONS[dim > 0]:
        raise TooLargeError(
            f"{', '.join(v.name for v in density.discrete)} has more than the "
            f"{MAX_COMBINATIONS[dim > 0]:,} combinations of values that can be summed. Use "
            "pk.gibbs."
        )
    return collapsed


def run_exact(run: Run) -> Fit:
    density, count, seed = run.density, run.count(), run.seed()
    collapsed = plan(density)
    target = collapsed.target
    run.clock.lap("compile")
    solvable = np.isfinite(target.logp(target.start[None])[0])
    if not solvable or unguarded(density):
        finite_moments(density)
    if not solvable:
        names = ", ".join(v.name for v in collapsed.owner)
        raise NotApplicableError(
            f"The conditional of {names} is improper, or too ill-conditioned to factorise. Centre "
            "and scale the predictors, or use tighter priors."
        )
    discrete = [v for v in target.variables if v.discrete]
    moments = existence(density, target.holding(discrete, target.start) if discrete else target)
    run.clock.lap("check")
    solution: Solution
    if not collapsed.rest or collapsed.scale_family:
        solution = ClosedForm(collapsed)
    else:
        solution = Quadrature(collapsed, moments)
    run.clock.lap("run")
    if divisors(density):
        moments = without_poles(
            density, moments, solution.draws(4000, np.random.default_rng(0)).free
        )
    sample = cache(lambda rows: solution.sample(rows, np.random.default_rng([seed, 1])))
    rows, checks = sample_size(run), solution.checks()
    if drawn := [name for name in density.watch if solution.needs_draws(name)]:
        moments = np.minimum(moments, finite_moments(density))
        rows, enough = _enough_draws(run, drawn, moments, sample)
        checks.append(enough)
    posterior = run.posterior(
        moments,
        make_draws=lambda: solution.draws(count, np.random.default_rng(seed)),
        make_sample=lambda: sample(rows),
        make_law=lambda name: solution.law(name, lambda: sample(rows)),
        solution=solution,
    )
    return run.finish("exact", posterior, [*checks, existence_check()], solution.evidence)


def _enough_draws(
    run: Run, names: list[str], moments: Array, sample: Callable[[int], Draws]
) -> tuple[int, Check]:
    """Draw more, as far as there is room, until these Deterministics' moments keep the promise."""
    rows = sample_size(run)
    most = min(_MOST_DRAWS, _ROOM / moments.size)
    while not (check := draws_check(run, sample(rows), names, moments)).passed and 4 * rows <= most:
        rows *= 4
    return rows, check
