"""Measure a fit's means and sds against a reference, allowing for the reference's own error."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pplkit.checks.verdict import TOLERANCE, Check
from pplkit.numerics.arrays import TINY, Array, weighted_moments

# An error is within tolerance only if it still is after adding this many standard errors.
_MARGIN = 2.0
# The sd of a fair coin. A label that seldom changes has an sd that no sample pins down to 10%, so
# the errors of indicators and of long discrete vectors are measured against this.
LABEL_SD = 0.5
# With fewer effective draws than this, the diagnostics themselves cannot be relied on.
MIN_ESS = 400
# A value that varies by less than this share of its size is a constant, but for rounding.
CONSTANT = 1e-9
# Monte Carlo error must keep the promise but for this chance, and to this many standard errors.
_FALSE_PASS, _LEAST_ERRORS = 0.01, 3.0
# An sd that is off by more than this factor is told as a factor, and otherwise as a share.
_FACTOR = 1.5
# The draws are multiplied by this while the verdict is too close to call.
_UNDECIDED_GROWTH = 2.0
# Where there is no sd, the median and the gap between these quantiles stand in for the moments.
STAND_INS = np.array([0.25, 0.5, 0.75])


@dataclass(frozen=True)
class Columns:
    """What the checks need to know about the promised quantities."""

    label: Callable[[int], str]
    floor: Array  # the least sd that errors are measured against; infinite if none counts
    discrete: Array
    moment_counts: Array  # how many moments, up to 2, are finite
    derived: Array  # whether it is a Deterministic

    def counted(self, errors: Array) -> Array:
        """Errors that could not be computed are infinite, unless their column does not count."""
        return np.where(np.isinf(self.floor), 0, np.where(np.isnan(errors), np.inf, errors))

    def subset(self, index: Array) -> "Columns":
        return Columns(
            lambda i: self.label(index[i]),
            *(x[index] for x in (self.floor, self.discrete, self.moment_counts, self.derived)),
        )


@dataclass(frozen=True)
class Moments:
    """Means and sds with their Monte Carlo standard errors."""

    mean: Array
    sd: Array
    mean_error: Array | float = 0.0
    sd_error: Array | float = 0.0

    @classmethod
    def weighted(cls, values: Array, weights: Array) -> "Moments":
        """From self-normalised importance sampling, with delta-method errors."""
        values, weights = values[weights > 0], weights[weights > 0]
        mean, sd = weighted_moments(values, weights)
        with np.errstate(all="ignore"):
            squares = (values - mean) ** 2
            spread = np.sqrt(weights**2 @ (squares - sd**2) ** 2) / (2 * sd)
            return cls(mean, sd, np.sqrt(weights**2 @ squares), np.where(sd > 0, spread, 0))

    def robust(self, heavy: Array, quantiles: Array) -> "Moments":
        """Where `heavy`, those of the normal with these quantiles, at the rows of `STAND_INS`."""
        low, middle, high = quantiles
        sd = (high - low) / np.ptp(special.ndtri(STAND_INS))
        return replace(
            self, mean=np.where(heavy, middle, self.mean), sd=np.where(heavy, sd, self.sd)
        )

    def scale(self, floor: Array | float) -> Array:
        """The unit for errors. For a constant it is the size of its rounding."""
        return np.maximum(np.maximum(self.sd, floor), CONSTANT * np.abs(self.mean) + TINY)

    def errors(self, reference: "Moments", floor: Array | float) -> Array:
        """The measure behind the promise: errors of the means and sds, in the reference's sds."""
        with np.errstate(all="ignore"):
            return np.array([self.mean - reference.mean, self.sd - reference.sd]) / reference.scale(
                floor
            )


@dataclass(frozen=True)
class Errors:
    """Errors of the means (row 0) and the sds (row 1) in posterior sds, and their noise."""

    size: Array
    noise: Array
    ratio: Array
    columns: Columns

    @classmethod
    def of(cls, fit: Moments, reference: Moments, columns: Columns) -> "Errors":
        scale = reference.scale(columns.floor)
        size = fit.errors(reference, columns.floor)
        with np.errstate(all="ignore"):
            noise = np.array([reference.mean_error / scale, reference.sd_error / scale])
            ratio = fit.sd / reference.sd
        return cls(columns.counted(size), np.nan_to_num(noise), ratio, columns)

    @property
    def undecided(self) -> bool:
        """Whether a more precise reference could change the verdict."""
        size, margin = np.abs(self.size), _MARGIN * self.noise
        return bool((size + margin).max() > TOLERANCE > (size - margin).max())

    def checks(self, remedy: str) -> list[Check]:
        if (self.columns.moment_counts < 2).any():
            label = self.columns.label(int(np.argmin(self.columns.moment_counts)))
            message = f"{label} has no finite posterior variance, which this fit cannot show"
            return [
                Check("sd error", False, np.inf, TOLERANCE, message, "use pk.fit and its quantiles")
            ]
        return sorted((self._check(row, remedy) for row in (0, 1)), key=lambda check: -check.value)

    def _check(self, row: int, remedy: str) -> Check:
        size, margin = np.abs(self.size[row]), _MARGIN * self.noise[row]
        # Of clear failures that noise cannot tell apart, name the first, whatever the seed.
        clear = (size - margin > TOLERANCE) & (size + margin >= (size - margin).max())
        i = int(np.argmax(clear if clear.any() else size + margin))
        label, ratio, passed = (
            self.columns.label(i),
            self.ratio[i],
            size[i] + margin[i] <= TOLERANCE,
        )
        if row == 0:
            message = (
                f"the mean of {label} is {size[i]:.2g} sd too "
                f"{'high' if self.size[0, i] > 0 else 'low'}"
            )
        elif ratio > _FACTOR or 0 < ratio < 1 / _FACTOR:
            message = (
                f"the sd of {label} is {max(ratio, 1 / ratio):.1f} times too "
                f"{'large' if ratio > 1 else 'small'}"
            )
        else:
            message = f"the sd of {label} is {size[i]:.0%} too {'large' if ratio > 1 else 'small'}"
        if passed or size[i] - margin[i] <= TOLERANCE:
            message += f" (Monte Carlo error {self.noise[row, i]:.2g})" * bool(margin[i])
            message = (
                f"at worst, {message}" if passed else f"{message}, too close to the limit to call"
            )
        growth = _UNDECIDED_GROWTH if self.undecided else 1.0
        return Check(
            ("mean error", "sd error")[row], passed, size[i], TOLERANCE, message, remedy, growth
        )


def independent_noise(values: Array, weights: Array, columns: Columns) -> Array:
    """Each column's Monte Carlo error in sds; that of its ranks if it has no variance."""
    heavy = columns.moment_counts < 2
    values[:, heavy] = values[:, heavy].argsort(axis=0).argsort(axis=0)
    found = Moments.weighted(values, weights)
    with np.errstate(invalid="ignore"):
        noise = np.maximum(found.mean_error, found.sd_error) / found.scale(columns.floor)
    return columns.counted(noise)


def noise_limit(count: int) -> float:
    """The most Monte Carlo error at which the worst of `count` estimates keeps the promise."""
    return TOLERANCE / max(_LEAST_ERRORS, -float(special.ndtri(_FALSE_PASS / count)))


def noise_check(noise: Array, columns: Columns, remedy: str) -> Check:
    i, limit = int(np.argmax(noise)), noise_limit(noise.size)
    message = f"the Monte Carlo error in {columns.label(i)} is {noise[i]:.2g} sd"
    if columns.derived[i]:
        remedy = "its tails may be too long for an sd, so take its log or leave it out of var_names"
    growth = (noise[i] / limit) ** 2
    return Check("Monte Carlo error", noise[i] <= limit, noise[i], limit, message, remedy, growth)


def not_measured(why: str, remedy: str) -> Check:
    return Check("mean error", None, np.nan, TOLERANCE, why, remedy)


def cross_check(errors: Errors) -> Check:
    """Of a hierarchy's scales in MCMC draws, against importance sampling of them alone.

    The chains' own checks vouch for the fit; this one speaks only if it is sure that they erred.
    """
    worst = errors.checks("use pk.fit")[0]
    wrong = (np.abs(errors.size) - _LEAST_ERRORS * errors.noise).max() > TOLERANCE
    message = worst.message if wrong else "importance sampling of the scales alone agrees"
    return Check("cross-check", not wrong, worst.value, TOLERANCE, message, worst.remedy)
