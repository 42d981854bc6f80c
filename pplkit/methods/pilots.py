"""With discrete variables there is no gradient to climb, so short chains look for the modes."""

import numpy as np

from pplkit.density.model import Density
from pplkit.density.node import Array
from pplkit.density.prior import prior_points
from pplkit.methods.chains import Chain, Sweep, advance, by_variable
from pplkit.results.checks import Check
from pplkit.structure.reduced import reduced_of

_PILOTS, _PILOT_SWEEPS, _STOPS = 16, 100, 10
# How far outside the main chains' range, in their sds, a pilot is at another mode.
_FAR = 6.0


def pilot_chains(sweep: Sweep, chains: int, rng: np.random.Generator) -> list[Chain]:
    """Short chains from the prior that reached high density, those furthest apart first.

    The main chains go on from the first of these, so if there are several modes they disagree.
    """
    density, target = sweep.density, sweep.density.target
    count = max(chains, int(np.clip(1e7 / sweep.work, 4, _PILOTS)))
    starts = prior_points(density, count, rng)
    starts = np.where(
        target.transformed, np.clip(starts, target.start - 4, target.start + 4), starts
    )
    starts[-1, target.discrete] = 0  # where a count is often inflated
    starts[np.isinf(target.logp(starts))] = target.start
    pilots = [
        Chain(sweep, start, stream) for start, stream in zip(starts, rng.spawn(count), strict=True)
    ]
    advance(pilots, _PILOT_SWEEPS // 2, record=False)
    _, states = advance(pilots, _PILOT_SWEEPS // 2, record=False, stops=_STOPS)
    points = density.free(by_variable(density, states))
    heights = target.logp(points).reshape(count, _STOPS)
    with np.errstate(invalid="ignore"):
        level, wobble = heights.mean(axis=1), np.nan_to_num(np.nanmedian(heights.std(axis=1)))
        # A low chain may be in a wide mode, so its spread counts too.
        spreads = np.sqrt(points.reshape(count, _STOPS, -1).var(axis=1) + target.discrete / 12)
        mass = np.nan_to_num(level + np.log(spreads + 1e-300).sum(axis=1), nan=-np.inf)
    margin = 3 * wobble + 10
    good = list(np.flatnonzero((level >= level.max() - margin) | (mass >= mass.max() - margin)))
    centres = states.mean(axis=1) / (
        np.median(states.std(axis=1), axis=0) + 1e-3 * states.std(axis=(0, 1)) + 1e-300
    )
    order = [max(good, key=lambda i: level[i])]
    while len(order) < len(good):
        gaps = np.abs(centres[good][:, None] - centres[order]).max(axis=2).min(axis=1)
        order.append(good[int(np.argmax(np.where(np.isin(good, order), -1, gaps)))])
    chosen = [pilots[i] for i in order]
    for stream in rng.spawn(max(0, chains - len(chosen))):
        state = density.free(by_variable(density, chosen[len(chosen) % len(order)].state[None]))[0]
        chosen.append(Chain(sweep, state, stream))
    return chosen


def pilot_check(density: Density, pilots: list[Chain], states: Array) -> Check:
    """Whether any pilot chain that was left behind lies far outside the main chains' range."""
    main = density.free(by_variable(density, states))
    left = density.free(by_variable(density, np.array([pilot.state for pilot in pilots])))
    scale = np.maximum(main.std(axis=0), density.target.discrete) + 1e-300
    gaps = (np.maximum(left - main.max(axis=0), main.min(axis=0) - left) / scale).max(axis=0)
    labels = [v for v in density.discrete if v.family == "Categorical" and v.size > 1]
    gaps[density.target.mask(labels)] = 0  # their values are names, with no distance between them
    worst = max(float(gaps.max()), 0.0)
    name = density.target.names(np.argmax(gaps))[0]
    message = f"a chain started from the prior settled at another mode in {name}"
    message = (
        message if worst > _FAR else f"{len(pilots)} chains from the prior settled in one place"
    )
    return Check(
        "other modes",
        worst <= _FAR,
        worst,
        _FAR,
        message,
        "identify the modes by ordering or by priors",
    )


def movement_checks(density: Density, values: list[Array]) -> list[Check]:
    """A discrete variable that never moves may be certain, or held by a constraint on its elements.

    The search for modes tells which if the variable can be summed out; otherwise nothing does.
    """
    pairs = zip(density.variables, values, strict=True)
    still = [v.name for v, x in pairs if v.discrete and (x == x[0]).all()]
    if not still or reduced_of(density).is_marginal:
        return []
    message = f"{still[0]} never moved, and may be unable to one element at a time"
    return [Check("movement", None, 0, 1, message, "write it as elements that can change alone")]
