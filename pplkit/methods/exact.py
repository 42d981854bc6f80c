"""The exact posterior: in closed form, by quadrature and summation, or by both."""

from functools import cache, partial

import numpy as np
import pymc as pm

from pplkit.density.coordinates import Holding
from pplkit.density.model import Density
from pplkit.density.prior import unguarded
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.geometry.patches import MAX_COMBINATIONS, combinations_needed
from pplkit.geometry.tails import count_moments, moments_along
from pplkit.methods.approximation import sample_size
from pplkit.methods.lattice import MAX_DIM, require_affordable
from pplkit.methods.run import Names, Run, Seed, named_method
from pplkit.methods.solutions import ClosedForm, Quadrature, Solution
from pplkit.results.fit import Fit
from pplkit.structure.analysis import structure_of
from pplkit.structure.collapse import Collapsed, collapsed_of

# The most work for each point at which a grid of three dimensions takes under a second.
_QUICK_WORK = 1e4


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
        "exact", progressbar, run_exact, Run.of(model, random_seed, draws, var_names)
    )


def describe(density: Density) -> str:
    collapsed = plan(density)
    if collapsed.scale_family:
        return f"Closed form: Normal-{collapsed.scale_family.name}."
    parts = {
        "closed form for": list(collapsed.owner),
        "quadrature over": [v for v in collapsed.rest if not v.discrete],
        "summation over": density.discrete,
    }
    text = "; ".join(
        f"{how} {', '.join(v.name for v in used)}" for how, used in parts.items() if used
    )
    return f"{text[0].upper()}{text[1:]}."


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
    if not collapsed.scale_family:
        require_affordable(collapsed.rest, collapsed.work)
    return collapsed


def is_slow(density: Density) -> bool:
    """Whether it would take seconds on a grid of three dimensions, where weights are quicker."""
    collapsed = collapsed_of(structure_of(density))
    dim = sum(v.free.size for v in collapsed.rest)
    return dim == MAX_DIM and collapsed.work > _QUICK_WORK


def run_exact(run: Run) -> Fit:
    density, seed = run.density, run.seed()
    collapsed = plan(density)
    target = collapsed.target
    run.clock.lap("compile")
    solvable = np.isfinite(target.at(target.start))
    if not solvable or unguarded(density):
        count_moments(density)
    if not solvable:
        names = ", ".join(v.name for v in collapsed.owner)
        raise NotApplicableError(
            f"The conditional of {names} is improper, or too ill-conditioned to factorise. Centre "
            "and scale the predictors, or use tighter priors."
        )
    smooth = Holding(target, target.discrete, target.start) if density.discrete else target
    counts = moments_along(smooth, density)
    run.clock.lap("check")
    solution: Solution
    if not collapsed.rest or collapsed.scale_family:
        solution = ClosedForm(collapsed)
    else:
        solution = Quadrature(collapsed, counts)
    run.clock.lap("run")
    sample = cache(lambda count: solution.sample(count, np.random.default_rng([seed, count])))
    first = partial(sample, sample_size(run))
    posterior = run.posterior(
        counts,
        solution.draws,
        collapsed.complete,
        make_sample=first,
        make_more=sample,
        make_law=cache(lambda quantity: solution.law(quantity, first)),
        solution=solution,
    )
    return run.finish("exact", posterior, solution.checks(), solution.evidence)
