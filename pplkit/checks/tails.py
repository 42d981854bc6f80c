"""Does the posterior exist, and does it have means and variances?

The density is followed far out along rays, and along ridges where other coordinates keep to their
conditional mode. If a slice through a generic point does not integrate, the whole does not.
"""

from dataclasses import dataclass

import numpy as np

from pplkit.density.concavity import is_concave
from pplkit.density.model import Density
from pplkit.density.node import Array, ancestry
from pplkit.density.peak import (
    MAX_NEWTON,
    Peak,
    escaped,
    first_peak,
    involved,
    newton,
    stretch,
    typical,
)
from pplkit.density.prior import is_cut_off, may_be_heavy, unguarded
from pplkit.density.target import Target
from pplkit.errors import ImproperPosteriorError
from pplkit.results.checks import Check

# How far a walk goes: in sds for a plain coordinate, in units of the log or logit otherwise.
_RAY = {False: 10.0 ** np.arange(2, 13, 2), True: np.array([10.0, 20, 40, 80, 160, 300])}
_RIDGE = {False: 10.0 ** np.array([2, 4, 7, 10]), True: np.array([3.0, 6, 9, 12])}
_OBLIQUE = 10.0 ** np.arange(1, 11, 3)
# Log mass that falls more slowly than this, for each unit of log distance, is taken as level.
_LEVEL = 1e-4
# A fall in log density after which nothing further out can matter, unless the prior is improper.
_GONE = 100.0
_OVERFLOW = 700.0  # the log of about the largest float
_MAX_RAYS, _MAX_RIDGES = 64, 8


@dataclass(frozen=True)
class _Walk:
    """Log mass per unit of `reach` (log distance), and the watched values; the base comes first."""

    reach: Array
    log_mass: Array
    values: Array

    def slopes(self) -> Array:
        return np.diff(self.log_mass[1:]) / np.diff(self.reach[1:])

    def finite_moments(self, least_growth: float = 0.0) -> Array:
        """2, 1 or 0 for each watched value: whether its share of a moment keeps growing.

        Only values whose log grows faster than `least_growth`, per unit of reach, are judged.
        """
        with np.errstate(all="ignore"):
            size = np.log(np.abs(self.values - self.values[0]) + 1e-300)
        # The last two places where a value is finite; if it overflows at once, the overflow too.
        finite = np.logical_and.accumulate(np.isfinite(size), axis=0).sum(axis=0)
        rows = np.clip(finite, 4, None) - np.array([[2], [1]])
        scale, size = size[1], np.minimum(np.take_along_axis(size, rows, axis=0), _OVERFLOW)
        span = np.diff(self.reach[rows], axis=0)[0]
        rising = (size[1] > size[0] + 0.1 + least_growth * span) | (size[0] == _OVERFLOW)
        out = np.full(finite.size, 2)
        for order in (2, 1):
            share = self.log_mass[rows] + order * size
            growing = (share[1] - share[0] > -0.004 * span) | (size[1] == _OVERFLOW)
            matters = share[1] - (self.log_mass[1] + order * scale) > np.log(1e-4)
            out[rising & growing & matters] = order - 1
        return out


def existence(density: Density, target: Target) -> Array:
    """How many moments, up to 2, each watched value has. Raises if there is no posterior."""
    if "moments" not in target.memo:
        target.memo["moments"] = _examine(density, target)
    return target.memo["moments"]


def existence_check() -> Check:
    """The record that `existence` found nothing wrong."""
    message = "no flat or rising direction, and no tail that fails to integrate, was found"
    return Check("existence", True, 0, 0, message, "use proper priors")


def _refuse(target: Target, coordinates: Array, how: str) -> ImproperPosteriorError:
    names = ", ".join(target.names(coordinates))
    return ImproperPosteriorError(
        f"The posterior does not exist: its density {how} {names}, so it has no finite integral. "
        f"Give {names} a proper prior that rules this out, or check that the data identify it."
    )


def _examine(density: Density, target: Target) -> Array:
    moments = np.full(sum(size for _, size in target.watch.values()), 2)
    if target.dim == 0:
        return moments
    peak, base = first_peak(target), typical(target)
    open_ended = target.mask(unguarded(density))
    point = base.point + 0.1 * np.minimum(base.sd, 1e3) * np.random.default_rng(0).normal(
        size=target.dim
    )
    point = point if np.isfinite(target.logp(point[None])[0]) else base.point
    if peak.direction is not None:
        _follow_trouble(target, peak, point, open_ended)
    # A concave log density with a mode has exponential tails, though exp of it may not.
    suspects = target.transformed | (not (peak.is_mode and is_concave(target.node)))
    exponents = [n for n in ancestry(node for node, _ in target.watch.values()) if n.is_map("exp")]
    in_exponent = target.mask(
        [
            v
            for v in target.variables
            if not v.transform and any(v.free in n.sources for n in exponents)
        ]
    )
    suspects |= in_exponent
    troubled = np.zeros(target.dim, bool) if peak.direction is None else involved(peak.direction)
    order = np.lexsort((-base.sd, _rank_in_variable(target, base.sd), ~troubled, ~open_ended))
    order = order[suspects[order]]
    for j in order[: int(np.clip(1e8 / max(target.work, 1), 8, _MAX_RAYS))]:
        for sign in (1, -1):
            walk = _ray(target, point, j, sign, base.sd[j], target.transformed[j])
            if walk and walk.slopes()[-1] > -_GONE and not _cut(density, target, point, j, sign):
                if open_ended[j] and walk.slopes()[-1] > -_LEVEL:
                    raise _refuse(target, j, "does not fall off in the tail of")
                moments = np.minimum(moments, walk.finite_moments())
            # A plain coordinate may be a log in all but name, with values that grow as its exp.
            if in_exponent[j] and (walk := _ray(target, point, j, sign, base.sd[j], True)):
                moments = np.minimum(moments, walk.finite_moments(least_growth=0.2))
    runaway = escaped(target, peak)
    heavy = target.mask([v for v in target.variables if may_be_heavy(v)])
    for j in order[(open_ended | heavy | runaway)[order]][:_MAX_RIDGES]:
        for sign in (1, -1):
            ran = runaway[j] and peak.direction is not None and peak.direction[j] * sign > 0
            towards_edge = target.transformed[j] and sign < 0
            if not (ran or (open_ended[j] and towards_edge)) and (
                towards_edge or _falls(target, base, j, sign)
            ):
                continue
            walk = _ridge(target, base, j, sign)
            if not walk or len(walk.reach) < 5:
                continue
            before, last = walk.slopes()[-2:]
            steady = abs(last - before) < 0.02 + 0.1 * abs(last)
            if steady and not _cut(density, target, point, j, sign):
                if (open_ended[j] or ran) and last > -_LEVEL * 10:
                    raise _refuse(target, j, "does not fall off along a ridge in")
                moments = np.minimum(moments, walk.finite_moments())
    return moments


def _cut(density: Density, target: Target, point: Array, j: int, sign: int) -> bool:
    """Whether the prior ends a walk on the log scale, further out than the walk could go."""
    variable = target.variables[target.owner[j]]
    far = point + sign * 100 * (np.arange(target.dim) == j)
    return bool(target.transformed[j]) and is_cut_off(
        density, variable, np.array([point, far])[:, target.slices[variable]]
    )


def _rank_in_variable(target: Target, sd: Array) -> Array:
    return np.concatenate([np.argsort(np.argsort(-sd[part])) for part in target.slices.values()])


def _follow_trouble(target: Target, peak: Peak, point: Array, open_ended: Array) -> None:
    """Refuse if the density never falls in the direction where the climb found no maximum."""
    assert peak.direction is not None
    direction = np.where(involved(peak.direction) & ~target.transformed, peak.direction, 0.0)
    for guess in (direction, np.where(target.transformed, 0, peak.point - target.start)):
        if not guess.any() or not open_ended[guess != 0].all():
            continue
        unit = (
            guess
            / np.abs(guess).max()
            * max(1, np.abs(point[guess != 0]).max(), peak.sd[guess != 0].max())
        )
        for sign in (1, -1):
            found = target.logp(point + sign * _OBLIQUE[:, None] * unit)
            if np.isfinite(found).all() and found[-1] > found[0] - 0.1:
                raise _refuse(target, guess != 0, "is flat or rising in a direction that involves")


def _distances(logarithmic: bool, sd: float, steps: dict[bool, Array]) -> tuple[Array, Array]:
    """Offsets from the base, which is first and followed by one sd, and their log distances."""
    if logarithmic:
        offsets = np.r_[0, min(sd, 1), steps[True]]
        return offsets, offsets
    offsets = np.r_[0, sd, (max(sd, 1) if steps is _RAY else sd) * steps[False]]
    return offsets, np.log(np.r_[sd, offsets[1:]])


def _walk(
    target: Target, logarithmic: bool, reach: Array, logp: Array, points: Array
) -> _Walk | None:
    """A walk up to where the density is zero or cannot be computed, if that is long enough."""
    kept = int(np.argmin(np.r_[np.isfinite(logp), False]))
    if kept < (4 if logarithmic else 6):
        return None
    log_mass = logp[:kept] + (0 if logarithmic else reach[:kept])
    return _Walk(reach[:kept], log_mass, target.values(points[:kept]))


def _ray(
    target: Target, point: Array, j: int, sign: int, sd: float, logarithmic: bool
) -> _Walk | None:
    offsets, reach = _distances(logarithmic, sd, _RAY)
    points = np.tile(point, (len(offsets), 1))
    points[:, j] += sign * offsets
    return _walk(target, logarithmic, reach, target.logp(points), points)


def _falls(target: Target, base: Peak, j: int, sign: int) -> bool:
    """Whether the density is gone, far along the line that the other coordinates regress on."""
    if not base.is_mode or base.root.ndim == 1:
        return False
    line = stretch(base.root, base.root[j] / base.sd[j] ** 2)
    if target.transformed[j]:  # each plain coordinate may widen in step with a scale
        distance, allowance = 6.0, 6.0 * (~target.transformed).sum()
        line = np.where(target.transformed, np.arange(target.dim) == j, 0.0)
    else:
        distance, allowance = 30 * base.sd[j], 0
    return (
        target.logp((base.point + sign * distance * line)[None])[0] < base.logp - _GONE - allowance
    )


def _ridge(target: Target, base: Peak, j: int, sign: int) -> _Walk | None:
    """Walk along coordinate j with the plain coordinates integrated out by Laplace's method."""
    offsets, reach = _distances(target.transformed[j], base.sd[j], _RIDGE)
    moving = ~target.transformed & (np.arange(target.dim) != j)
    point, found, points = base.point.copy(), [], []
    for offset in offsets if moving.sum() <= MAX_NEWTON else []:
        point[j] = base.point[j] + sign * offset
        spread = np.zeros(target.dim)
        if moving.any():
            inner = newton(target, point, moving)
            if not inner.is_mode:
                break
            point, spread[moving] = inner.point.copy(), inner.sd
        found.append(inner.log_mass if moving.any() else target.logp(point[None])[0])
        points.append(point + spread)
    return _walk(target, target.transformed[j], reach, np.array(found), np.array(points))
