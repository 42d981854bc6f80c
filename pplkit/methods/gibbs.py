"""Gibbs sampling, with every update derived from the model."""

import numpy as np
import pymc as pm

from pplkit.checks.mcmc import growth_needed, mcmc_checks
from pplkit.checks.poles import without_poles
from pplkit.checks.survey import cross_checks, dispersed_starts, finite_moments, sample_modes_check
from pplkit.checks.tails import existence_check
from pplkit.density.node import Array
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.methods.chains import Chain, Sweep, advance, by_variable
from pplkit.methods.pilots import movement_checks, pilot_chains, pilot_check
from pplkit.methods.posterior import Draws
from pplkit.methods.run import MAX_STORED, Names, Run, Seed, named_method, whole_number
from pplkit.results.checks import Check
from pplkit.results.fit import Fit
from pplkit.structure.reduced import reduced_of

_MOST_DRAWS = 100_000
# Elementwise operations: the most in one sweep, and the most spent on drawing more than asked.
MAX_SWEEP_WORK, _EXTRA_WORK = 2e9, 1e10
# The whole state is kept this many times in each chain, for the checks.
_STOPS = 10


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
    return named_method(
        "gibbs",
        progressbar,
        lambda: run_gibbs(Run(model, random_seed, draws, var_names), tune, chains),
    )


def sweep_of(run: Run) -> tuple[Sweep, tuple[str, ...]]:
    """The model's sweep, and what it records."""
    density = run.density
    names = run.var_names if run.chosen else tuple(v.name for v in density.variables)
    key = f"sweep for {names}"
    if key not in density.memo:
        density.memo[key] = Sweep(density, names)
    return density.memo[key], names


def run_gibbs(run: Run, tune: int = 500, chains: int = 4) -> Fit:
    tune, chains = whole_number("tune", tune, 0), whole_number("chains", chains, 1)
    density, draws = run.density, run.draws or run.least_draws
    run.require_room(chains * draws, run.var_names)
    run.clock.lap("compile")
    moments = finite_moments(density)
    starts = None if density.discrete else dispersed_starts(density, chains, run.rng)
    run.clock.lap("check")
    sweep, names = sweep_of(run)
    if sweep.work > MAX_SWEEP_WORK:
        slow = ", ".join(step.variable.name for step in sweep.slices) or "the normal block"
        raise TooLargeError(
            f"One sweep would take about {sweep.work:.0e} operations, mostly on {slow}, past the "
            f"limit of {MAX_SWEEP_WORK:.0e}. Use pk.nuts or pk.advi, which scale."
        )
    run.clock.lap("compile")
    if starts is None:
        pilots = pilot_chains(sweep, chains, run.rng)
        running = pilots[:chains]
        run.clock.lap("check")
    else:
        running = [
            Chain(sweep, start, rng)
            for start, rng in zip(starts, run.rng.spawn(chains), strict=True)
        ]
    advance(running, tune, record=False)
    records, states = advance(running, draws, record=True, stops=_STOPS)
    most = min(
        _MOST_DRAWS, MAX_STORED / (4 * chains * sweep.width), _EXTRA_WORK / (chains * sweep.work)
    )
    cuts = np.cumsum([run.naming.size(name) for name in names])[:-1]
    while True:
        found = Draws(
            density,
            dict(zip(names, np.split(records.reshape(-1, sweep.width), cuts, axis=1), strict=True)),
            chains=chains,
        )
        run.clock.lap("run")
        moments, mixing = _mixing(run, found, records, states, moments)
        run.clock.lap("check")
        have, growth = records.shape[1], growth_needed(mixing)
        if run.draws or growth == 1 or have * growth > most:
            break
        wanted = int(min(most + 1, np.ceil(have * growth * 1.5 / 500) * 500))
        more, states = advance(running, wanted - have, record=True, stops=_STOPS)
        records = np.concatenate([records, more], axis=1)
        del more
    checks = [*mixing, existence_check()]
    values = by_variable(density, states) if run.chosen else found.free
    modes = [sample_modes_check(density, values, chains)] if reduced_of(density).is_marginal else []
    if starts is None and all(check.passed for check in modes):
        modes = [pilot_check(density, pilots, states), *movement_checks(density, values)]
    if not run.chosen:
        checks += cross_checks(density, values, run.columns(moments))
    posterior = run.posterior(moments, make_draws=lambda: found, is_chain=True)
    return run.finish("gibbs", posterior, modes + checks)


def _mixing(
    run: Run, found: Draws, records: Array, states: Array, moments: Array
) -> tuple[Array, list[Check]]:
    density = run.density
    last = by_variable(density, states[:, -1])
    for v, values in zip(density.variables, last, strict=True):
        if not np.isfinite(values).all():
            raise NotApplicableError(
                f"The conditional of {v.name} became improper or too ill-conditioned to draw from. "
                "Use tighter priors, or pk.nuts."
            )
    moments = without_poles(
        density,
        moments,
        by_variable(density, states) if run.chosen else found.free,
    )
    names = run.var_names if run.chosen else tuple(density.watch)
    if names != tuple(found.values) or any(
        density.columns[n][1].size < run.naming.size(n) for n in names
    ):
        columns = [found.get(name, density.columns[name][1]) for name in names]
        records = np.hstack(columns).reshape(*records.shape[:2], -1)
    return moments, mcmc_checks(
        records, run.columns(moments, names), "take more draws, or use pk.nuts"
    )
