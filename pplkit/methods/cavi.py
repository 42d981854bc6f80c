"""Coordinate-ascent variational inference, with every update derived from the model."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pymc as pm
from scipy import stats

from pplkit.cache import cached
from pplkit.checks.verdict import Check
from pplkit.clock import check_time
from pplkit.density.model import Density
from pplkit.errors import NotApplicableError
from pplkit.geometry.starts import scattered_starts
from pplkit.geometry.tails import count_moments
from pplkit.graph.evaluators.program import Program
from pplkit.graph.node import Node
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops.linear import fold
from pplkit.graph.ops.moves import concat, gather
from pplkit.methods.approximation import (
    approximate_evidence,
    by_name_only,
    error_checks,
    sample_size,
)
from pplkit.methods.run import Names, Run, Seed, named_method
from pplkit.numerics.arrays import TINY, Array, affordable, split
from pplkit.numerics.laws import Law, Named, Tabulated
from pplkit.numerics.normal import Normal
from pplkit.numerics.stratified import Stratified
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit
from pplkit.results.posterior import Posterior
from pplkit.structure.analysis import structure_of
from pplkit.structure.families import WithMarginals
from pplkit.structure.meanfield import (
    FamilyBelief,
    LabelBelief,
    MeanField,
    NormalBelief,
    meanfield_of,
)

# The greatest relative change of a parameter in one pass: at which to stop, and to accept.
_TOLERANCE, _GOOD_ENOUGH = 1e-11, 1e-6
# The work to spend on passes, the limits on the most of them, and how many a fit usually takes.
_MAX_WORK, _MOST_PASSES, _USUAL_PASSES = 1e10, (200, 20_000), 200
# A mean's change is measured against its sd and this share of its size, which bounds its rounding.
_OF_SIZE = 1e-3
# The draws that give the normal from which the error is measured.
_SUMMARISED = 2048
# Passes between looks at the clock.
_SPELL = 16
# Models with labels have local optima, so they get this many starts of this many passes.
_STARTS, _TRIAL_PASSES = 8, 30


def cavi(
    model: pm.Model | None = None,
    *,
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    var_names: Names = None,
) -> Fit:
    """Fit one independent factor for each variable, each in its conjugate family.

    The elements of a normal vector keep their covariance. The ELBO includes every constant, and
    no pass lowers it.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    random_seed, progressbar, draws, var_names
        As for `laplace`.

    Returns
    -------
    Fit
        With `elbo`, marginals that show their family and parameters, and the measured error.

    Raises
    ------
    NotConjugateError
        Naming the variable and the operation in the way.

    References
    ----------
    Blei, Kucukelbir and McAuliffe (2017). Variational inference: a review for statisticians.
    """
    return named_method("cavi", progressbar, run_cavi, Run.of(model, random_seed, draws, var_names))


def describe(density: Density) -> str:
    meanfield_of(structure_of(density))
    return "Every conditional is conjugate."


def run_cavi(run: Run) -> Fit:
    density = run.density
    field = meanfield_of(structure_of(density))
    run.clock.lap("compile")
    count_moments(density)
    run.clock.lap("check")
    program = _one_pass(field)
    step, most = (
        program.pointwise(_USUAL_PASSES),
        affordable(_MAX_WORK, program.work, *_MOST_PASSES),
    )
    points = density.target.start[None]
    if density.discrete:
        points = np.vstack([points, scattered_starts(density, _STARTS, run.rng)])
    values = dict(zip(density.by_node, density.natural(points), strict=True))
    starts = [
        np.concatenate([part for x, b in field.beliefs.items() for part in b.near(values[x][i])])
        for i in range(len(points))
    ]
    run.clock.lap("compile")
    if len(starts) > 1:
        starts.sort(
            key=lambda start: (
                -np.nan_to_num(_ascend(step, start, _TRIAL_PASSES)[1][-1], nan=-np.inf)
            )
        )
    state, elbo, change = _ascend(step, starts[0], most)
    run.clock.lap("run")
    if not np.isfinite(elbo[-1]):
        raise NotApplicableError(
            "The ELBO is not finite: a factor for one of "
            f"{', '.join(v.name for v in density.variables)} "
            "is improper, or gives weight to impossible values. Use pk.gibbs."
        )
    posterior = _posterior(run, field, split(state[None], [x.size for x in field.state]))
    free = density.free([values[:_SUMMARISED] for values in posterior.sample.free])
    free = free[np.isfinite(free).all(axis=1)]
    own = Normal(free.mean(axis=0), free.std(axis=0))
    posterior, checks, mass = error_checks(run, posterior, own, lambda _: "use pk.gibbs or pk.fit")
    message = f"after {len(elbo):,} passes the parameters change by {change:.1g} in a pass"
    checks.append(
        Check("convergence", change < _GOOD_ENOUGH, change, _GOOD_ENOUGH, message, "use pk.gibbs")
    )
    evidence = approximate_evidence(elbo[-1], "the ELBO, a lower bound", mass)
    return run.finish("cavi", posterior, checks, evidence, elbo=np.array(elbo))


@cached
def _one_pass(field: MeanField) -> Program:
    """A function from a state to the next, its ELBO and how far it moved."""
    new = dict(zip(field.state, field.step, strict=True))
    changes: list[tuple[Node, int]] = []
    for belief in field.beliefs.values():
        for i, x in enumerate(belief.state):
            if isinstance(belief, LabelBelief):
                change = fn.exp(new[x]) - belief.probability
            elif isinstance(belief, NormalBelief):
                diagonal = belief.precision.diagonal
                precision = gather(new[belief.state[1]], diagonal)
                change = (
                    gather(x, diagonal) / precision - 1.0
                    if i
                    else (new[x] - x) / (precision**-0.5 + fn.absolute(x) * _OF_SIZE)
                )
            else:
                change = (new[x] - x) / (fn.absolute(x) + fn.absolute(new[x]) + TINY)
            changes.append((fn.absolute(change), change.size))
    largest = fold(fn.maximum, concat(changes), np.arange(sum(size for _, size in changes))[None])
    outputs = [*((new[x], x.size) for x in field.state), (field.elbo, 1), (largest, 1)]
    return Program(field.state, outputs)


def _ascend(
    step: Callable[[Array], Array], state: Array, passes: int
) -> tuple[Array, list[float], float]:
    elbo: list[float] = []
    previous = np.inf
    for i in range(passes):
        out = step(state)
        state, change = out[:-2], float(out[-1])
        elbo.append(float(out[-2]))
        # Once rounding error is all that moves, the change stops shrinking.
        if i and not (change >= _TOLERANCE and (change > _GOOD_ENOUGH / 10 or change < previous)):
            break
        previous = change
        if i % _SPELL == _SPELL - 1:
            check_time()
    return state, elbo, change


def _posterior(run: Run, field: MeanField, state: list[Array]) -> Posterior:
    density, seed = run.density, run.seed()
    beliefs = {belief.variable.name: belief for belief in field.beliefs.values()}
    values = dict(zip(field.state, state, strict=True))

    def draws(rows: int, rng: Any) -> Draws:
        outputs = [(field.beliefs[v.node].draw(), v.size) for v in density.variables]
        return Draws.of(density, Program(field.state, outputs)(*state, rng=rng, rows=rows))

    sample = cache(lambda: draws(sample_size(run), Stratified(np.random.default_rng([seed, 1]))))

    def law(name: str) -> Law | None:
        belief = beliefs.get(name)
        own = [values[x] for x in belief.state] if belief else []
        if isinstance(belief, NormalBelief):
            variances = gather(belief.covariance, belief.precision.diagonal)
            (variance,) = Program(belief.state, [(variances, belief.variable.size)])(*own)
            return Named(stats.norm, loc=own[0], scale=np.sqrt(variance))
        if isinstance(belief, LabelBelief):
            return Tabulated(belief.values, np.exp(own[0]).reshape(belief.values.size, -1))
        if isinstance(belief, FamilyBelief) and isinstance(belief.family, WithMarginals):
            distribution, arguments = belief.family.marginals(*own)
            return Named(distribution, **arguments)
        return None

    return run.posterior(
        None,
        draws,
        make_sample=sample,
        make_law=by_name_only(density, law),
    )
