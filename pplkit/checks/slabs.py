"""Find mass spread thinly about a mode, as a slab is about a spike. It has no peak to climb to."""

import numpy as np

from pplkit.density.node import Array
from pplkit.density.peak import Peak
from pplkit.density.target import Target

_RADII = np.geomspace(1, 1e5, 34)
_DIRECTIONS = 3
# A slab matters if it would add this share to a variance.
_SLIGHT = 0.01


def slabs(target: Target, peak: Peak, most: int, rng: np.random.Generator) -> list[Peak]:
    """A wider copy of `peak` wherever the mass by radius has a second hump.

    It looks in the whole space, in each variable and along single axes: `most` of these in all.
    Transformed coordinates are left out, since far along a log scale nothing is as it seems.
    """
    plain = ~target.transformed
    spaces = [plain, *(plain & target.mask([v]) for v in target.variables)]
    spaces += [np.arange(target.dim) == j for j in rng.permutation(np.flatnonzero(plain))[:most]]
    distinct = {space.tobytes(): space for space in spaces if space.any()}
    found = (_slab(target, peak, space, rng) for space in list(distinct.values())[:most])
    return [slab for slab in found if slab]


def _slab(target: Target, peak: Peak, space: Array, rng: np.random.Generator) -> Peak | None:
    d = int(space.sum())
    z = rng.standard_normal((_DIRECTIONS, d))
    z *= np.sqrt(d) / np.linalg.norm(z, axis=1, keepdims=True)
    offsets = np.zeros((_DIRECTIONS, target.dim))
    if peak.precision.ndim == 1:
        offsets[:, space] = z * peak.sd[space]
    else:
        offsets[:, space] = np.linalg.solve(
            np.linalg.cholesky(peak.precision[np.ix_(space, space)]).T, z.T
        ).T
    points = peak.point + _RADII[:, None, None] * np.vstack([offsets, -offsets])
    # The least over the directions, so that a separate mode to one side does not count.
    heights = target.logp(points.reshape(-1, target.dim)).reshape(_RADII.size, -1).min(axis=1)
    mass = heights - (peak.logp - d / 2) + d * np.log(_RADII)  # 0 at the first, for a normal
    humps = np.flatnonzero(mass > np.minimum.accumulate(mass) + 0.5)
    if not humps.size:
        return None
    top = humps[np.argmax(mass[humps])]
    if top == _RADII.size - 1 or mass[top] + 2 * np.log(_RADII[top]) < np.log(_SLIGHT):
        return None
    factor = np.where(space, 1 / _RADII[top], 1.0)
    precision = peak.precision * factor * (factor if peak.precision.ndim == 1 else factor[:, None])
    return Peak(peak.point, float(heights[top] + d / 2), "slab", precision)
