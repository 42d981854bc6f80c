"""Where a low-dimensional density has its mass: one patch for each mode and discrete value."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pplkit.checks.modes import modes_of
from pplkit.density.climb import climb
from pplkit.density.model import Density
from pplkit.density.node import Array
from pplkit.density.peak import first_peak, typical
from pplkit.density.prior import prior_points
from pplkit.density.target import Target
from pplkit.density.variable import Bijection
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.structure.dependence import support

# The most combinations of discrete values: alone, and with continuous variables to integrate.
MAX_COMBINATIONS = {False: 2**21, True: 2**15}
# Mass below this share, in logs, changes no digit.
_NOTHING = -40.0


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


def combinations_needed(density: Density, variables: list) -> float:
    """The least number of discrete combinations that summing over `variables` would take."""
    counts = [
        (min(np.diff(support(density, v))[0] + 1, 16), v.size) for v in variables if v.discrete
    ]
    return float(np.exp(min(700, sum(size * np.log(count) for count, size in counts))))


def find_patches(density: Density, target: Target) -> Patches:
    if target.discrete.any():
        return _over_discrete(density, target)
    peaks = modes_of(density, target).weighty() or [typical(target)]
    covs = [np.diag(p.root**2) if p.root.ndim == 1 else p.root @ p.root.T for p in peaks]
    return Patches(
        np.array([p.point for p in peaks]), np.array(covs), np.array([p.log_mass for p in peaks])
    )


def _over_discrete(density: Density, target: Target) -> Patches:
    """Widen a window of discrete values until its edges hold nothing, or it covers the support."""
    whole, most = target.discrete, MAX_COMBINATIONS[bool((~target.discrete).any())]
    most = int(min(most, max(2**12, 2e9 / max(target.work, 1) / (1 if whole.all() else 500))))
    bounds = np.array([support(density, target.variables[i]) for i in target.owner[whole]], float).T
    start = target.start[whole]
    reach = np.floor((min(most / 4, 2048) ** (1 / whole.sum())) / 2) + 1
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
        shares = weights[:, None] * (1 + squares / np.maximum(weights @ squares, 1e-300))
        quarter = (window[1] - window[0]) / 4
        edges = np.array(
            [
                (shares * (values <= window[0] + quarter)).sum(0),
                (shares * (values >= window[1] - quarter)).sum(0),
            ]
        )
        edges[window == bounds] = 0
        found = Patches(found.centres, found.covs, found.log_mass, float(edges.sum()))
        if found.missed < 1e-12:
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
            window + np.ceil(4 * quarter + 1) * (edges >= 1e-13) * [[-1], [1]], *bounds
        )
    if found is None or found.missed > 0.01:
        raise TooLargeError(
            f"Summing over {', '.join(target.names(whole))} takes more than {most:,} combinations "
            "of values, or its tail does not fall off. Use pk.gibbs."
        )
    return found[found.log_mass > found.log_mass.max() + (_NOTHING if (~whole).any() else -700)]


def _beyond(
    density: Density, target: Target, found: Patches, window: Array, bounds: Array
) -> Array:
    """Discrete values with mass past an empty gap, among zero and draws from the prior."""
    if (window == bounds).all():
        return np.empty(0)
    prior = prior_points(density, 64, np.random.default_rng(0))[:, density.target.discrete]
    best = found.centres[np.argmax(found.log_mass)]
    values = np.clip(np.vstack([prior, np.zeros(prior.shape[1])]), *bounds)
    values = values[((values < window[0]) | (values > window[1])).any(axis=1)]
    points = np.tile(best, (len(values), 1))
    points[:, target.discrete] = values
    return values[target.logp(points) > target.logp(best[None])[0] + _NOTHING / 2]


def _conditional_modes(density: Density, target: Target, values: Array) -> Patches:
    """For each row of discrete values, the modes of the continuous coordinates."""
    whole, smooth = target.discrete, np.flatnonzero(~target.discrete)
    points = np.tile(target.start, (len(values), 1))
    points[:, whole] = values
    if not smooth.size:
        return Patches(points, np.empty((len(points), 0, 0)), target.logp(points))
    base = first_peak(target.holding([v for v in target.variables if v.discrete], target.start))
    count = int(np.clip(8192 // len(values), 2, 24))
    prior = prior_points(density, count, np.random.default_rng(0))
    tries = np.hstack(
        [prior[:, density.target.slices[v]] for v in target.variables if not v.discrete]
    )
    tries = np.where(
        target.transformed[smooth], np.clip(tries, base.point - 6, base.point + 6), tries
    )
    tries[0], tries[1] = base.point, target.start[smooth]
    points = np.repeat(points, count, axis=0)
    points[:, smooth] = np.tile(tries, (len(values), 1))
    scale = np.ones(target.dim)
    scale[smooth] = np.minimum(base.sd, 1e3 * (1 + np.abs(base.point)))

    def objective(z: Array) -> tuple[Array, Array]:
        found, slopes = target.logp_and_gradient(z * scale)
        return found, slopes * scale

    result = climb(objective, points / scale, iterations=100, tolerance=1e-3)
    if not np.isfinite(result.values).any():
        raise NotApplicableError(
            f"No value of {', '.join(target.names(whole))} could be integrated. Use pk.gibbs."
        )
    kept = result.values > result.values.max() + 2 * _NOTHING
    points, heights = result.points[kept] * scale, result.values[kept]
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


def walls(target: Target, patches: Patches) -> Bijection:
    """For each continuous coordinate, bounds past which the density is zero, where they matter."""
    smooth, rng = np.flatnonzero(~target.discrete), np.random.default_rng(0)
    best = int(np.argmax(patches.log_mass))
    centre, sds = patches.centres[best], np.sqrt(np.diagonal(patches.covs, axis1=1, axis2=2))
    top, bounds = target.logp(centre[None])[0], np.full((2, smooth.size), np.inf) * [[-1], [1]]
    for axis, j in enumerate(smooth):
        for side, sign in enumerate((-1, 1)):
            line = np.eye(target.dim)[j] * sign * sds[best, axis]
            steps = np.r_[0, 2.0 ** np.arange(-4, 12, 0.5)]
            alive = np.isfinite(target.logp(centre + steps[:, None] * line))
            if alive[-1]:
                continue
            last = np.flatnonzero(alive)[-1]
            low, high = steps[last], steps[last + 1]
            for _ in range(11):
                steps = np.linspace(low, high, 33)
                found = target.logp(centre + steps[:, None] * line)
                last = min(np.flatnonzero(np.isfinite(found))[-1], 31)
                low, high = steps[last], steps[last + 1]
                if (
                    found[last] < top + _NOTHING
                    and not np.isfinite(found[last + 1])
                    and high - low < 0.01
                ):
                    break
            else:
                # It is a wall only if it stands there whatever the other coordinates are.
                edge, rows = (centre + high * line)[j], rng.integers(len(sds), size=256)
                probes = patches.centres[rows]
                probes[:, smooth] += 4 * sds[rows] * rng.standard_normal((256, smooth.size))
                probes[:, j] = edge + line[j] * 10 ** rng.uniform(-6, 2, 256)
                inside = (sign * (edge - patches.centres[:, j]) > 0).all()
                if inside and np.isinf(target.logp(probes)).all():
                    bounds[side, axis] = edge
    return Bijection(*bounds)
