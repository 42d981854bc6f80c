"""Where a low-dimensional density has its mass: one patch for each mode and discrete value."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pplkit.density.coordinates import Holding
from pplkit.density.interface import Target
from pplkit.density.model import Density
from pplkit.density.prior import prior_points
from pplkit.density.variable import Variable
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.geometry.modes import modes_of
from pplkit.geometry.peak import climb_from, first_peak, typical
from pplkit.geometry.starts import from_prior, reined_in
from pplkit.numerics.arrays import TINY, Array, affordable
from pplkit.numerics.normal import Normal
from pplkit.structure.dependence import support

# The most combinations of discrete values: alone, and with continuous variables to integrate.
MAX_COMBINATIONS = {False: 2**21, True: 2**15}
# Mass below this share, in logs, changes no digit.
NOTHING = -40.0
# With no continuous variable, every value is kept until its share underflows.
_UNDERFLOW = -700
# Fewer combinations are summed if they would take more than this work, but always this many. One
# with continuous variables takes this many evaluations.
_SUM_WORK, _ALWAYS, _EVALUATIONS = 2e9, 2**12, 500
# The combinations in the first window, and the values that a variable is taken to need at least.
_FIRST_WINDOW, _LEAST_VALUES = 2048, 16
# A window grows until its edges hold less than this share, and is refused with more than this.
_EMPTY, _TOO_MUCH = 1e-12, 0.01
# Draws from the prior that look for mass past a gap.
_SCOUTS = 64
# Climbs in all, the fewest and most for each combination, and when each stops.
_CLIMBS, _CLIMBS_A_CASE, _ITERATIONS, _TOLERANCE = 8192, (2, 24), 100, 1e-3
# They start within this of the first peak along a log or logit, with sds at most this many times
# the coordinate's size.
_REACH, _WIDEST = 6, 1e3


@dataclass(frozen=True)
class Patches:
    """Centres (with discrete values) and covariances of the continuous coordinates.

    `missed` bounds the share of mass on discrete values that were left out.
    """

    centres: Array
    covs: Array
    log_mass: Array
    missed: float = 0.0

    def __getitem__(self, rows: Array) -> "Patches":
        return Patches(self.centres[rows], self.covs[rows], self.log_mass[rows], self.missed)


def combinations_needed(density: Density, variables: list[Variable]) -> float:
    """The least number of discrete combinations that summing over `variables` would take."""
    counts = [
        (min(np.diff(support(density, v))[0] + 1, _LEAST_VALUES), v.size)
        for v in variables
        if v.discrete
    ]
    return float(np.exp(min(-_UNDERFLOW, sum(size * np.log(count) for count, size in counts))))


def find_patches(density: Density, target: Target) -> Patches:
    if target.discrete.any():
        return _over_discrete(density, target)
    peaks = modes_of(target, density).weighty() or [typical(target)]
    covs = [peak.normal.cov for peak in peaks]
    return Patches(
        np.array([p.point for p in peaks]), np.array(covs), np.array([p.log_mass for p in peaks])
    )


def _over_discrete(density: Density, target: Target) -> Patches:
    """Widen a window of discrete values until its edges hold nothing, or it covers the support."""
    whole, most = target.discrete, MAX_COMBINATIONS[bool((~target.discrete).any())]
    most = affordable(_SUM_WORK, target.work * (1 if whole.all() else _EVALUATIONS), _ALWAYS, most)
    bounds = np.array([support(density, target.variables[i]) for i in target.owner[whole]], float).T
    start = target.start[whole]
    reach = np.floor((min(most / 4, _FIRST_WINDOW) ** (1 / whole.sum())) / 2) + 1
    window = np.clip([start - reach, start + reach], *bounds)
    if np.prod(bounds[1] - bounds[0] + 1) <= most:
        window = bounds
    found = None
    while np.prod(window[1] - window[0] + 1) <= most:
        axes = [np.arange(low, high + 1) for low, high in window.T]
        values = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
        found = _conditional_modes(density, target, values)
        weights = special.softmax(found.log_mass)
        values = found.centres[:, whole]
        squares = (values - weights @ values) ** 2
        # Each outer quarter's share of the mass and of the variance.
        shares = weights[:, None] * (1 + squares / np.maximum(weights @ squares, TINY))
        quarter = (window[1] - window[0]) / 4
        edges = np.array(
            [
                (shares * (values <= window[0] + quarter)).sum(0),
                (shares * (values >= window[1] - quarter)).sum(0),
            ]
        )
        edges[window == bounds] = 0
        found = Patches(found.centres, found.covs, found.log_mass, float(edges.sum()))
        if found.missed < _EMPTY:
            beyond = _beyond(density, target, found, window, bounds)
            if not beyond.size:
                break
            found, window = (
                None,
                np.array(
                    [np.minimum(window[0], beyond.min(0)), np.maximum(window[1], beyond.max(0))]
                ),
            )
            continue
        window = np.clip(
            window + np.ceil(4 * quarter + 1) * (edges >= _EMPTY / edges.size) * [[-1], [1]],
            *bounds,
        )
    if found is None or found.missed > _TOO_MUCH:
        raise TooLargeError(
            f"Summing over {target.names(whole)} takes more than {most:,} combinations "
            "of values, or its tail does not fall off. Use pk.gibbs."
        )
    return found[
        found.log_mass > found.log_mass.max() + (NOTHING if (~whole).any() else _UNDERFLOW)
    ]


def _beyond(
    density: Density, target: Target, found: Patches, window: Array, bounds: Array
) -> Array:
    """Discrete values with mass past an empty gap, among zero and draws from the prior."""
    if (window == bounds).all():
        return np.empty(0)
    prior = prior_points(density, _SCOUTS, np.random.default_rng(0))[:, density.target.discrete]
    best = found.centres[np.argmax(found.log_mass)]
    values = np.clip(np.vstack([prior, np.zeros(prior.shape[1])]), *bounds)
    values = values[((values < window[0]) | (values > window[1])).any(axis=1)]
    points = np.tile(best, (len(values), 1))
    points[:, target.discrete] = values
    return values[target.logp(points) > target.at(best) + NOTHING / 2]


def _conditional_modes(density: Density, target: Target, values: Array) -> Patches:
    """For each row of discrete values, the modes of the continuous coordinates."""
    whole, smooth = target.discrete, np.flatnonzero(~target.discrete)
    points = np.tile(target.start, (len(values), 1))
    points[:, whole] = values
    if not smooth.size:
        return Patches(points, np.empty((len(points), 0, 0)), target.logp(points))
    held = Holding(target, whole, target.start)
    base, count = first_peak(held), affordable(_CLIMBS, len(values), *_CLIMBS_A_CASE)
    tries = from_prior(density, held, count, np.random.default_rng(0))
    tries = reined_in(held, tries, base.point - _REACH, base.point + _REACH)
    tries[0], tries[1] = base.point, held.start
    points = np.repeat(points, count, axis=0)
    points[:, smooth] = np.tile(tries, (len(values), 1))
    scale = np.ones(target.dim)
    scale[smooth] = np.minimum(base.normal.sd, _WIDEST * (1 + np.abs(base.point)))
    result = climb_from(
        target, points, Normal(np.zeros(target.dim), scale), _ITERATIONS, _TOLERANCE
    )
    if not np.isfinite(result.values).any():
        raise NotApplicableError(
            f"No value of {target.names(whole)} could be integrated. Use pk.gibbs."
        )
    kept = result.values > result.values.max() + 2 * NOTHING
    points, heights = result.points[kept], result.values[kept]
    case = np.repeat(np.arange(len(values)), count)[kept]
    precision = np.stack(
        [target.curvature(points, row[None])[:, smooth] for row in np.eye(target.dim)[smooth]],
        axis=1,
    )
    precision = np.nan_to_num(precision, posinf=0, neginf=0)
    curved = result.converged[kept] & (np.linalg.eigvalsh(precision)[:, 0] > 0)
    precision[~curved] = np.diag(scale[smooth] ** -2.0)
    distinct, pending = [], np.lexsort((-heights, case))
    while pending.size:  # the best start left in each case, less all those that ended beside it
        _, first, group = np.unique(case[pending], return_index=True, return_inverse=True)
        leader = pending[first][group]
        offsets = (points[pending] - points[leader])[:, smooth]
        distinct.append(pending[first])
        pending = pending[np.einsum("ni,nij,nj->n", offsets, precision[leader], offsets) > 1]
    rows = np.concatenate(distinct)
    log_mass = heights[rows] - np.linalg.slogdet(precision[rows])[1] / 2
    return Patches(points[rows], np.linalg.inv(precision[rows]), log_mass)
