"""Gibbs sampling, with every update derived from the model."""

from functools import partial

import numpy as np
import pymc as pm

from pplkit.checks.mcmc import mcmc_checks
from pplkit.checks.modes import chain_modes_check, movement_checks, pilot_check
from pplkit.checks.verdict import Check
from pplkit.density.model import Density
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.geometry.bulk import dispersed_starts, jumping
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.graph.evaluators.self_test import require_sweeps
from pplkit.methods.chains import advance
from pplkit.methods.cross_check import cross_checks
from pplkit.methods.drawing import until_passed
from pplkit.methods.gibbs_sweep import by_variable, sweep_of
from pplkit.methods.pilots import pilot_chains
from pplkit.methods.run import (
    MAX_STORED,
    Names,
    Run,
    Seed,
    named_method,
    require_room,
    whole_number,
)
from pplkit.numerics.arrays import Array, evenly, split
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit
from pplkit.structure.analysis import structure_of
from pplkit.structure.labels import enumerated
from pplkit.structure.reduced import reduced_of

# The most draws in each chain, unless more are asked for, and the copies of them held at once.
_MOST_DRAWS, _COPIES = 100_000, 4
# Elementwise operations: the most in one sweep, and the most spent on drawing more than asked.
MAX_SWEEP_WORK, _EXTRA_WORK = 2e9, 1e10
# The whole state is kept this many times in each chain, for the checks.
_STOPS = 10
# The pilots are compared with up to this many draws of the main chains.
_SEEN = 1000
_REMEDY = "take more draws, or use pk.nuts"


def gibbs(
    model: pm.Model | None = None,
    *,
    draws: int | None = None,
    tune: int = 500,
    chains: int = 4,
    random_seed: Seed = None,
    progressbar: bool = True,
    var_names: Names = None,
) -> Fit:
    """Sample each variable in turn from its conditional distribution.

    Conjugate conditionals are drawn directly, jointly normal variables as one block. Discrete
    variables with few values are enumerated, and all others take slice steps.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    draws : int, optional
        Draws in each chain. By default 1,000, or up to 100,000 if the checks need more.
    tune, chains : int
        As in `pm.sample`.
    var_names : list of str, optional
        Store, and vouch for, only these.
    random_seed, progressbar
        As for `laplace`.

    Returns
    -------
    Fit
        With R-hat, ESS, Monte Carlo error and other modes as checks.

    Raises
    ------
    ImproperPosteriorError, TooLargeError

    References
    ----------
    Gelfand and Smith (1990). Sampling-based approaches to calculating marginal densities.
    Neal (2003). Slice sampling.
    """
    work = partial(run_gibbs, tune=tune, chains=chains)
    return named_method("gibbs", progressbar, work, Run.of(model, random_seed, draws, var_names))


def describe(density: Density) -> str:
    unknown = structure_of(density).reasons
    if sliced := [v.name for v in unknown if not (v.discrete and enumerated(density, v))]:
        return f"Slice steps for {', '.join(sliced)}."
    return "Every variable is drawn from its conditional."


def run_gibbs(run: Run, tune: int = 500, chains: int = 4) -> Fit:
    tune, chains = whole_number("tune", tune, 0), whole_number("chains", chains, 1)
    density, draws = run.density, run.draws or run.least_draws
    require_room(chains * draws, {name: run.naming.size(name) for name in run.var_names})
    run.clock.lap("compile")
    counts = count_moments(density)
    has_steps = density.discrete or jumping(density)
    starts = None if has_steps else dispersed_starts(density, chains, run.rng)
    run.clock.lap("check")
    names = run.var_names if run.chosen else tuple(v.name for v in density.variables)
    require_sweeps()
    sweep = sweep_of(density, names)
    if sweep.work > MAX_SWEEP_WORK:
        slow = ", ".join(step.variable.name for step in sweep.slices) or "the normal block"
        raise TooLargeError(
            f"One sweep would take about {sweep.work:.0e} operations, mostly on {slow}, past the "
            f"limit of {MAX_SWEEP_WORK:.0e}. Use pk.nuts or pk.advi, which scale."
        )
    run.clock.lap("compile")
    if starts is None:
        pilots, visited = pilot_chains(sweep, chains, run.rng)
        running = pilots[:chains]
        run.clock.lap("check")
    else:
        running = [
            sweep.chain(start, rng)
            for start, rng in zip(starts, run.rng.spawn(chains), strict=True)
        ]
    advance(running, tune, record=False)
    sizes = [run.naming.size(name) for name in names]
    records, states = np.empty((chains, 0, sweep.width)), np.empty(0)

    def draw(count: int) -> Draws:
        nonlocal records, states
        if count > records.shape[1]:
            more, states = advance(running, count - records.shape[1], record=True, stops=_STOPS)
            records = np.concatenate([records, more], axis=1) if records.size else more
        columns = split(records.reshape(-1, sweep.width), sizes)
        run.clock.lap("run")
        return Draws(density, dict(zip(names, columns, strict=True)), chains=chains, is_chain=True)

    def all_values(found: Draws) -> list[Array]:
        return by_variable(density, states) if run.chosen else found.free

    def judge(found: Draws) -> list[Check]:
        nonlocal counts
        _require_finite(density, states[:, -1])
        counts = without_poles(density, counts, all_values(found))
        judged = run.var_names if run.chosen else None
        checks = mcmc_checks(found.promised(judged), chains, run.columns(counts, judged), _REMEDY)
        run.clock.lap("check")
        return checks

    room, time = MAX_STORED / (_COPIES * chains * sweep.width), _EXTRA_WORK / (chains * sweep.work)
    found, checks = until_passed(draw, judge, draws, run.draws or min(_MOST_DRAWS, room, time))
    values = all_values(found)
    is_smooth = reduced_of(density).is_marginal and not jumping(density)
    modes = [chain_modes_check(density, values, chains)] if is_smooth else []
    if starts is None and all(check.passed for check in modes):
        main = density.free([evenly(x, _SEEN) for x in values])
        modes = [pilot_check(density, visited, main), *movement_checks(density, values)]
    if not run.chosen:
        checks += cross_checks(density, values, run.columns(counts))
    posterior = run.posterior(
        counts, lambda *_: found, make_more=lambda count: draw(count // chains), is_chain=True
    )
    return run.finish("gibbs", posterior, modes + checks, values=values)


def _require_finite(density: Density, states: Array) -> None:
    for v, values in zip(density.variables, by_variable(density, states), strict=True):
        if not np.isfinite(values).all():
            raise NotApplicableError(
                f"The conditional of {v.name} became improper or too ill-conditioned to draw from. "
                "Use tighter priors, or pk.nuts."
            )
