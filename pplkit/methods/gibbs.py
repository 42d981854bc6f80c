"""Gibbs sampling, with every update derived from the model."""

import numpy as np
import pymc as pm

from pplkit.checks.mcmc import growth_needed, mcmc_checks
from pplkit.checks.survey import cross_checks, dispersed_starts, finite_moments, sample_modes_check
from pplkit.checks.tails import existence_check, without_poles
from pplkit.density.model import Density
from pplkit.density.node import Array
from pplkit.density.prior import prior_points
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.methods.chains import Chain, Sweep, advance
from pplkit.methods.posterior import Draws
from pplkit.methods.run import MAX_STORED, Names, Run, Seed, named_method, whole_number
from pplkit.results.checks import Check
from pplkit.results.fit import Fit

_MOST_DRAWS = 100_000
# Elementwise operations: the most in one sweep, and the most spent on drawing more than asked.
MAX_SWEEP_WORK, _EXTRA_WORK = 2e9, 1e10
_PILOTS, _PILOT_SWEEPS = 16, 100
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
        pilots = _pilots(sweep, chains, run.rng)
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
    if starts is None:
        checks.insert(0, _pilot_check(run, pilots, states))
    elif run.chosen:
        checks.insert(0, sample_modes_check(density, _split(density, states), chains))
    else:
        checks.insert(0, sample_modes_check(density, found.free, chains))
        checks += cross_checks(density, found.free, run.columns(moments))
    posterior = run.posterior(moments, make_draws=lambda: found, is_chain=True)
    return run.finish("gibbs", posterior, checks)


def _split(density: Density, states: Array) -> list[Array]:
    """Each variable's values, a row for each state."""
    return np.split(
        states.reshape(-1, states.shape[-1]),
        np.cumsum([v.size for v in density.variables])[:-1],
        axis=1,
    )


def _mixing(
    run: Run, found: Draws, records: Array, states: Array, moments: Array
) -> tuple[Array, list[Check]]:
    density = run.density
    last = _split(density, states[:, -1])
    for v, values in zip(density.variables, last, strict=True):
        if not np.isfinite(values).all():
            raise NotApplicableError(
                f"The conditional of {v.name} became improper or too ill-conditioned to draw from. "
                "Use tighter priors, or pk.nuts."
            )
    moments = without_poles(
        density,
        moments,
        lambda: _split(density, states) if run.chosen else found.free,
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


def _pilots(sweep: Sweep, chains: int, rng: np.random.Generator) -> list[Chain]:
    """Short chains from the prior that reached high density, those furthest apart first.

    The main chains go on from the first of these, so if there are several modes they disagree.
    """
    density, target = sweep.density, sweep.density.target
    count = max(chains, int(np.clip(1e7 / sweep.work, 4, _PILOTS)))
    starts = prior_points(density, count, rng)
    starts = np.where(
        target.transformed, np.clip(starts, target.start - 4, target.start + 4), starts
    )
    starts[np.isinf(target.logp(starts))] = target.start
    pilots = [
        Chain(sweep, start, stream) for start, stream in zip(starts, rng.spawn(count), strict=True)
    ]
    advance(pilots, _PILOT_SWEEPS // 2, record=False)
    _, states = advance(pilots, _PILOT_SWEEPS // 2, record=False, stops=5)
    heights = target.logp(density.free(_split(density, states))).reshape(count, 5)
    with np.errstate(invalid="ignore"):
        level, wobble = heights.mean(axis=1), np.nan_to_num(np.nanmedian(heights.std(axis=1)))
    good = list(np.flatnonzero(level >= level.max() - 3 * wobble - 10))
    centres = states.mean(axis=1) / (
        np.median(states.std(axis=1), axis=0) + 1e-3 * states.std(axis=(0, 1)) + 1e-300
    )
    order = [max(good, key=lambda i: level[i])]
    while len(order) < len(good):
        gaps = np.abs(centres[good][:, None] - centres[order]).max(axis=2).min(axis=1)
        order.append(good[int(np.argmax(np.where(np.isin(good, order), -1, gaps)))])
    chosen = [pilots[i] for i in order]
    for stream in rng.spawn(max(0, chains - len(chosen))):
        state = density.free(_split(density, chosen[len(chosen) % len(order)].state[None]))[0]
        chosen.append(Chain(sweep, state, stream))
    return chosen


def _pilot_check(run: Run, pilots: list[Chain], states: Array) -> Check:
    """Whether any pilot chain that was left behind lies far outside the main chains' range."""
    density, limit = run.density, 6.0
    main = density.free(_split(density, states))
    left = density.free(_split(density, np.array([pilot.state for pilot in pilots])))
    scale = np.maximum(main.std(axis=0), density.target.discrete) + 1e-300
    gaps = (np.maximum(left - main.max(axis=0), main.min(axis=0) - left) / scale).max(axis=0)
    gaps[
        density.target.discrete & (np.bincount(density.target.owner)[density.target.owner] > 1)
    ] = 0
    worst = max(float(gaps.max()), 0.0)
    name = density.target.names(np.argmax(gaps))[0]
    message = f"a chain started from the prior settled at another mode in {name}"
    message = (
        message if worst > limit else f"{len(pilots)} chains from the prior settled in one place"
    )
    return Check(
        "other modes",
        worst <= limit,
        worst,
        limit,
        message,
        "identify the modes by ordering or by priors",
    )
