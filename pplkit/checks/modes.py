"""Look for other modes, and say whether a fit has missed one that matters."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pplkit.checks.slabs import slabs
from pplkit.density.branches import branch_tops
from pplkit.density.climb import climb
from pplkit.density.concavity import is_concave
from pplkit.density.model import Density
from pplkit.density.node import Array
from pplkit.density.peak import (
    RUNAWAY,
    Peak,
    escaped,
    find_peak,
    first_peak,
    shrink,
    stretch,
    typical,
)
from pplkit.density.prior import prior_points
from pplkit.density.target import Target
from pplkit.results.checks import Check

_ROUNDS = 5
_MAX_MODES = 64
# A mode with less than this share of the mass is not worth another round of searching.
_SLIGHT = 1e-4
# A missed mode matters if it would move a mean by this many sds, or a variance by twice this share.
_INFLUENCE = 0.03


@dataclass(frozen=True)
class Modes:
    """The peaks found, heaviest first. `complete` is false if new ones were still turning up."""

    peaks: list[Peak]
    starts: int
    complete: bool
    funnel: bool  # some climb ran off to the edge of a scale's support

    @property
    def shares(self) -> Array:
        return special.softmax([peak.log_mass for peak in self.peaks])

    def weighty(self, least: float = 1e-9) -> list[Peak]:
        """The peaks with at least this share of the mass."""
        return self.peaks[: int((self.shares >= least).sum())] if self.peaks else []


def modes_of(density: Density, target: Target) -> Modes:
    """Climb from many dispersed starts, again and again while that finds something new."""
    if "modes" not in target.memo:
        target.memo["modes"] = _search(density, target)
    return target.memo["modes"]


def _search(density: Density, target: Target) -> Modes:
    if not target.dim:
        return Modes([Peak(target.start, 0.0, "mode", np.empty(0))], 1, True, False)
    first = first_peak(target)
    funnel = bool(escaped(target, first).any())
    peaks = [] if funnel else [first]
    if first.is_mode and is_concave(target.node):
        return Modes(peaks, 1, True, False)
    rng, starts, complete = np.random.default_rng(0), 0, False
    count = int(np.clip(6e5 / (target.work + 30 * target.dim), 6, 64))
    for _ in range(_ROUNDS):
        before = len(peaks)
        base = max(peaks, key=lambda peak: peak.log_mass) if peaks else typical(target)
        points = _starts(density, target, base, count, rng)
        funnel |= add_peaks(target, peaks, points, base)
        starts += len(points)
        top = max((peak.log_mass for peak in peaks), default=0)
        complete = all(peak.log_mass < top + np.log(_SLIGHT) for peak in peaks[before:])
        if complete or len(peaks) >= _MAX_MODES:
            break
    if best := max((p for p in peaks if p.is_mode), key=lambda p: p.log_mass, default=None):
        peaks += slabs(target, best, max(2, count // 4), rng)
    return Modes(sorted(peaks, key=lambda peak: -round(peak.log_mass, 6)), starts, complete, funnel)


def _starts(
    density: Density, target: Target, base: Peak, count: int, rng: np.random.Generator
) -> Array:
    """Prior draws, wide draws about the best mode, its mirror images, and other likely places."""
    many = count * int(np.clip(4e6 / (count * (target.work + 30 * target.dim)), 1, 64))
    whole = density.target
    prior = prior_points(density, many, rng)
    prior = np.hstack([prior[:, whole.slices[v]] for v in target.variables])
    reach = 3 * 100 ** rng.random((many, 1))
    wide = base.point + reach * stretch(base.root, rng.standard_normal((many, target.dim)))
    near = target.start + rng.uniform(-3, 3, (many, target.dim))
    pool = np.vstack([prior, wide, near])
    limits = np.minimum(base.point, target.start) - 8, np.maximum(base.point, target.start) + 8
    pool = np.where(target.transformed, np.clip(pool, *limits), pool)
    values = target.logp(pool)
    # Besides a random few, take the highest points that the known mode does not account for.
    far = np.flatnonzero(np.isfinite(values) & (base.distance(pool) > 25 + 2 * target.dim))
    highest = far[np.argsort(-values[far])[: count // 3]]
    anywhere = rng.permutation(np.flatnonzero(np.isfinite(values)))[: count - highest.size]
    tops = branch_tops(target, base, count, rng)
    heights = target.logp(tops)
    tops = tops[np.isfinite(heights) & ((base.distance(tops) > 4) | (heights > base.logp))]
    bumps = _bumps(target, base, many, rng)[: count // 2]
    return np.vstack(
        [pool[highest], pool[anywhere], _mirrors(target, base.point, count, rng), tops, bumps]
    )


def _bumps(target: Target, base: Peak, budget: int, rng: np.random.Generator) -> Array:
    """Where the density rises again along the diagonal and the axes, highest first."""
    axes = rng.permutation(target.dim)[: budget // 100]
    lines = np.vstack([np.ones((1, target.dim)), axes[:, None] == np.arange(target.dim)])
    steps = np.geomspace(2, 3000, int(np.clip(budget / len(lines), 10, 200)))[:, None, None]
    offsets = steps * np.vstack([lines, -lines]) * base.sd
    points = base.point + np.where(target.transformed, np.clip(offsets, -10, 10), offsets)
    values = target.logp(points.reshape(-1, target.dim)).reshape(points.shape[:2])
    rises = (values[1:-1] > values[:-2] + 1e-6) & (values[1:-1] >= values[2:])
    return points[1:-1][rises][np.argsort(-values[1:-1][rises])]


def _mirrors(target: Target, point: Array, count: int, rng: np.random.Generator) -> Array:
    """Signs flipped and elements swapped: the usual symmetries of factor and mixture models."""
    plain = ~target.transformed
    masks = [plain] + [plain & target.mask([v]) for v in target.variables]
    masks += [plain & (np.arange(target.dim) == j) for j in rng.permutation(target.dim)[:count]]
    images = [np.where(mask, -point, point) for mask in masks]
    for turn in (lambda x: x[::-1], lambda x: np.roll(x, 1)):
        images.append(np.concatenate([turn(point[part]) for part in target.slices.values()]))
    distinct = np.array(list({image.tobytes(): image for image in images}.values()))
    return distinct[np.argsort(-target.logp(distinct), kind="stable")[: max(3, count // 2)]]


def add_peaks(target: Target, peaks: list[Peak], starts: Array, base: Peak) -> bool:
    """Climb from `starts` and append each new peak; true if any climb escaped down a funnel."""
    known = [peak for peak in peaks if peak.is_mode]

    def at_known(points: Array, values: Array) -> Array:
        """Beside a known mode and no higher: a spike may stand within a wider one."""
        return np.any(
            [(p.distance(points) < 0.5) & (values < p.logp + 0.01) for p in known]
            or [np.zeros(len(points), bool)],
            axis=0,
        )

    def gone(points: Array) -> Array:
        return (np.abs(points - base.point)[:, target.transformed] > RUNAWAY).any(axis=1)

    def objective(z: Array) -> tuple[Array, Array]:
        values, slopes = target.logp_and_gradient(base.point + stretch(base.root, z))
        return values, shrink(base.root, slopes)

    def arrived(z: Array, values: Array) -> Array:
        points = base.point + stretch(base.root, z)
        return at_known(points, values) | (gone(points) & (values > base.logp))

    offsets = starts - base.point
    z = offsets / base.root if base.root.ndim == 1 else np.linalg.solve(base.root, offsets.T).T
    result = climb(objective, z, iterations=80, tolerance=1e-2, arrived=arrived)
    ends = base.point + stretch(base.root, result.points)
    funnel, wasted, patience = False, 0, 8 if target.work * target.dim < 1e5 else 3
    for i in np.lexsort((-result.values, ~result.converged)):
        hopeless = result.values[i] < base.logp - 40 - 5 * target.dim
        if wasted >= patience or len(peaks) >= _MAX_MODES:
            break
        if hopeless or at_known(ends[[i]], result.values[[i]])[0]:
            continue
        if gone(ends[i][None])[0] and result.values[i] > base.logp:
            funnel = True
            continue
        peak = find_peak(target, ends[i])
        if escaped(target, peak).any():
            funnel, wasted = True, wasted + 1
        elif _holds_mass(peak) and not any(
            _same(target, peak, p) for p in peaks if p.ending != "slab"
        ):
            peaks.append(peak)
            known += [peak] * peak.is_mode
        else:
            wasted += 1
    return funnel


def _holds_mass(peak: Peak) -> bool:
    plateau = peak.ending == "singular" and peak.sd.max() < 1e12
    return plateau or peak.ending in ("mode", "kink", "wall")


def _same(target: Target, a: Peak, b: Peak) -> bool:
    """Whether two peaks are one hill: close together, or with no valley between them."""
    if a.is_mode and b.is_mode and a.root.ndim == 2:
        return bool(max(b.distance(a.point[None])[0], a.distance(b.point[None])[0]) < 0.01)
    between = target.logp(a.point + np.linspace(0, 1, 33)[:, None] * (b.point - a.point))
    return bool(between.min() > min(a.logp, b.logp) - 0.1)


def modes_check(target: Target, modes: Modes, points: Array, remedy: str) -> Check:
    """Whether a sample of `points` reaches every mode that would change the answer."""
    name = "other modes"
    if not modes.complete:
        message = f"{len(modes.peaks)} modes were found and more kept turning up"
        return Check(
            name, False, 1, _INFLUENCE, message, "remove the symmetry, such as by ordering"
        )
    if len(modes.peaks) < 2:
        how = (
            f"climbs from {modes.starts} starts found no other mode"
            if modes.starts > 1
            else "the log density is concave, so there is no other mode"
        )
        return Check(name, True, 0, _INFLUENCE, how, remedy)
    points = points[:: max(1, len(points) // 4000)]
    nearest = np.argmax([peak.logp - peak.distance(points) / 2 for peak in modes.peaks], axis=0)
    visits = np.bincount(nearest, minlength=len(modes.peaks)) / len(points)
    missed = np.where(visits < modes.shares / 20, modes.shares, 0)
    with np.errstate(all="ignore"):
        centre = points.mean(axis=0)
        gaps = np.array([np.hypot(p.point - centre, p.sd) for p in modes.peaks]) / points.std(
            axis=0
        )
        distance = np.nan_to_num(gaps, nan=0).max(axis=1)
        influence = float(
            np.sum(np.where(missed > 0, missed * np.maximum(distance, distance**2 / 2), 0))
        )
    if influence <= _INFLUENCE:
        message = f"{len(modes.peaks)} modes were found, and none that matters is missed"
        return Check(name, True, influence, _INFLUENCE, message, remedy)
    where = target.names(np.nanargmax(gaps[np.argmax(missed)]))[0]
    message = f"it misses another mode in {where}, with about {100 * missed.sum():.2g}% of the mass"
    return Check(name, False, influence, _INFLUENCE, message.replace("1e+02", "100"), remedy)
