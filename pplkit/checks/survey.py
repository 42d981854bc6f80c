"""What every method wants to know of a posterior first: that it exists, and where its mass is."""

from collections.abc import Sequence

import numpy as np

from pplkit.checks.accuracy import Columns, Errors, Moments
from pplkit.checks.importance import Component, Weighted, importance_sample
from pplkit.checks.modes import Modes, add_peaks, modes_check, modes_of
from pplkit.checks.tails import existence
from pplkit.density.model import Density
from pplkit.density.node import Array
from pplkit.density.peak import MAX_NEWTON, Peak, escaped, find_peak, first_peak, stretch, typical
from pplkit.density.prior import unguarded
from pplkit.density.program import Program
from pplkit.density.target import Target
from pplkit.results.checks import TOLERANCE, Check
from pplkit.results.laws import weighted_moments
from pplkit.structure.reduced import Reduced, reduced_of

# A chain started at a mode with less of the mass than this would only be trapped by it.
_WORTH_A_CHAIN = 0.002
_MAX_CROSS_CHECKED = 20


def finite_moments(density: Density) -> Array:
    """How many moments, up to 2, each watched column has. Raises if there is no posterior."""
    reduced = reduced_of(density)
    # Only the joint density shows the tails of the variables that were integrated out.
    wanted = unguarded(density) or density.graphs.deterministics
    joint = reduced.collapsed and wanted and density.target.dim <= MAX_NEWTON
    return np.minimum(
        existence(density, density.target) if joint else 2, existence(density, reduced.target)
    )


def _peaks(density: Density, least: float) -> list[Peak]:
    target = reduced_of(density).target
    return modes_of(density, target).weighty(least) or [typical(target)]


def has_wall(density: Density) -> bool:
    """Whether the density drops to zero right beside its peak, where NUTS would diverge."""
    target, peak = reduced_of(density).target, _peaks(density, 0)[0]
    z = np.random.default_rng(0).standard_normal((16, target.dim))
    offsets = stretch(peak.root, z)
    offsets = np.where(target.transformed, np.clip(offsets, -2, 2), offsets)
    return bool(np.isinf(target.logp(peak.point + offsets)).any())


def anchor(density: Density) -> Peak:
    """A point in the bulk of a continuous posterior, with the curvature there."""
    reduced, target, peak = reduced_of(density), density.target, _peaks(density, 0)[0]
    if not reduced.collapsed:
        return peak
    point = reduced.centre(peak.point)
    logp = float(target.logp(point[None])[0])
    if target.dim <= MAX_NEWTON:
        precision = target.precision(point)
        scale = np.abs(np.diag(precision)) ** -0.5
        if (
            np.isfinite(scale).all()
            and np.linalg.eigvalsh(precision * scale * scale[:, None])[0] > 1e-12
        ):
            return Peak(point, logp, "mode", precision)
    diagonal = np.abs(target.diagonal_precision(point))
    return Peak(point, logp, "mode", np.where(diagonal > 0, diagonal, 1.0))


def dispersed_starts(density: Density, count: int, rng: np.random.Generator) -> Array:
    """Starts for chains on a continuous posterior: a few sds out from each mode in turn."""
    reduced, peaks, starts = reduced_of(density), _peaks(density, _WORTH_A_CHAIN), []
    target = reduced.target
    for i in range(count):
        peak = peaks[i % len(peaks)]
        noise = stretch(peak.root, 2 * rng.standard_normal(target.dim))
        noise = np.where(target.transformed, np.clip(noise, -2, 2), noise)
        trials = peak.point + noise * np.r_[0.5 ** np.arange(11), 0][:, None]
        starts.append(trials[np.argmax(np.isfinite(target.logp(trials)))])
    points = np.array(starts).reshape(count, target.dim)
    if not reduced.collapsed:
        return points
    whole = density.free(reduced.complete(points, rng))
    return np.where(np.isfinite(whole), whole, density.target.start)


def components(target: Target, modes: Modes) -> list[Component]:
    """Laplace's approximation at each mode that has any mass."""
    peaks = modes.weighty()
    if target.dim > MAX_NEWTON:
        peaks = [find_peak(target, peak.point, dense=True) for peak in peaks]
    return [Component(peak.point, peak.root, modes.shares[i]) for i, peak in enumerate(peaks)]


def rounding_checks(reduced: Reduced, sample: Weighted) -> list[Check]:
    """A failed check if much of the mass lies where the collapsed density cannot be computed."""
    share = (
        reduced.collapsed.unsound_share(sample.points, sample.weights) if reduced.collapsed else 0
    )
    message = f"{share:.0%} of the mass is where a scale is too small to compute with"
    return [
        Check("rounding", None, share, 0.002, message, "use a non-centred parameterisation")
    ] * (share > 0.002)


def sample_modes_check(density: Density, values: Sequence[Array], chains: int) -> Check:
    """`modes_check` for the natural values of MCMC draws, chain after chain."""
    reduced = reduced_of(density)
    points = reduced.coordinates(values)
    return _sample_modes_check(
        density, reduced.target, points.reshape(chains, len(points) // chains, points.shape[1])
    )


def _sample_modes_check(density: Density, target: Target, chains: Array) -> Check:
    points = chains.reshape(chains.shape[0] * chains.shape[1], target.dim)
    modes = modes_of(density, target)
    if not modes.peaks:  # a funnel: holding its scales at a typical value leaves modes to find
        held = [
            target.variables[i]
            for i in np.unique(target.owner[escaped(target, first_peak(target))])
        ]
        inner = target.holding(held, np.median(points, axis=0))
        return _sample_modes_check(density, inner, chains[..., ~target.mask(held)])
    if modes.starts > 1:
        peaks = list(modes.peaks)  # the chains may have found a mode that the search did not
        add_peaks(target, peaks, chains[:, -1], peaks[0])
        modes = Modes(peaks, modes.starts, modes.complete, modes.funnel)
    return modes_check(target, modes, points, "use pk.fit, which weighs every mode")


def cross_checks(density: Density, values: Sequence[Array], columns: Columns) -> list[Check]:
    """Measure MCMC draws of a hierarchy's scales against importance sampling of them alone.

    Chains can agree while all keep out of a funnel's neck, which the collapsed density lacks.
    """
    reduced = reduced_of(density)
    target = reduced.target
    if (
        not reduced.collapsed
        or not 0 < target.dim <= _MAX_CROSS_CHECKED
        or (columns.moments < 2).any()
    ):
        return []
    chosen = np.concatenate(
        [np.arange(columns.moments.size)[density.columns[v.name][0]] for v in target.variables]
    )
    natural = Program(target.inputs, [target.watch[v.name] for v in target.variables])
    if "reference" not in target.memo:
        rng, modes = np.random.default_rng(0), modes_of(density, target)
        target.memo["reference"] = None
        if modes.peaks:
            sample = importance_sample(target, components(target, modes), rng)
            if sample.ess and all(check.passed for check in sample.checks("")):
                scales = np.hstack(natural(*target.split(sample.points)))
                target.memo["reference"] = Moments.weighted(scales, sample.weights)
    if (reference := target.memo["reference"]) is None:
        return []
    kept = [x for v, x in zip(density.variables, values, strict=True) if v in target.variables]
    found = Moments(*weighted_moments(np.hstack(kept), None))
    errors = Errors.of(found, reference, columns.subset(chosen))
    worst = errors.checks("use pk.fit")[0]
    # The chains' own checks vouch for the fit; this one speaks only if it is sure that they erred.
    wrong = (np.abs(errors.size) - 3 * errors.noise).max() > TOLERANCE
    message = worst.message if wrong else "importance sampling of the scales alone agrees"
    return [Check("cross-check", not wrong, worst.value, TOLERANCE, message, worst.remedy)]
