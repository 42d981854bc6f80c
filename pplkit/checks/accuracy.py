"""Measure a fit's means and sds against a reference, allowing for the reference's own error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from pplkit.density.node import Array
from pplkit.results.checks import TOLERANCE, Check
from pplkit.results.laws import weighted_moments

# An error is within tolerance only if it still is after adding this many standard errors.
_MARGIN = 2.0
# The sd of a fair coin. A label that seldom changes has an sd that no sample pins down to 10%, so
# the errors of indicators and of long discrete vectors are measured against this.
LABEL_SD = 0.5


@dataclass(frozen=True)
class Columns:
    """What the checks need to know about the watched quantities."""

    label: Callable[[int], str]
    floor: Array  # the least sd that errors are measured against; infinite if none counts
    discrete: Array
    moments: Array  # how many, up to 2, are finite
    derived: Array  # whether it is a Deterministic

    def counted(self, errors: Array) -> Array:
        """Errors that could not be computed are infinite, unless their column does not count."""
        return np.where(np.isinf(self.floor), 0, np.where(np.isnan(errors), np.inf, errors))

    def subset(self, index: Array) -> "Columns":
        return Columns(
            lambda i: self.label(index[i]),
            *(x[index] for x in (self.floor, self.discrete, self.moments, self.derived)),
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

    def scale(self, columns: Columns) -> Array:
        """The unit for errors. For a constant it is the size of its rounding."""
        return np.maximum(np.maximum(self.sd, columns.floor), 1e-9 * np.abs(self.mean) + 1e-300)


@dataclass(frozen=True)
class Errors:
    """Errors of the means (row 0) and the sds (row 1) in posterior sds, and their noise."""

    size: Array
    noise: Array
    ratio: Array
    columns: Columns

    @classmethod
    def of(cls, fit: Moments, reference: Moments, columns: Columns) -> "Errors":
        scale = reference.scale(columns)
        with np.errstate(all="ignore"):
            size = np.array([fit.mean - reference.mean, fit.sd - reference.sd]) / scale
            noise = np.array([reference.mean_error / scale, reference.sd_error / scale])
            ratio = fit.sd / reference.sd
        return cls(columns.counted(size), np.nan_to_num(noise), ratio, columns)

    @property
    def undecided(self) -> bool:
        """Whether a more precise reference could change the verdict."""
        size, margin = np.abs(self.size), _MARGIN * self.noise
        return bool((size + margin).max() > TOLERANCE > (size - margin).max())

    def checks(self, remedy: str) -> list[Check]:
        if (self.columns.moments < 2).any():
            label = self.columns.label(int(np.argmin(self.columns.moments)))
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
        elif ratio > 1.5 or 0 < ratio < 1 / 1.5:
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
        return Check(("mean error", "sd error")[row], passed, size[i], TOLERANCE, message, remedy)


def independent_noise(values: Array, weights: Array, columns: Columns) -> Array:
    """Each column's Monte Carlo error in sds; that of its ranks if it has no variance."""
    heavy = columns.moments < 2
    values[:, heavy] = values[:, heavy].argsort(axis=0).argsort(axis=0)
    found = Moments.weighted(values, weights)
    with np.errstate(invalid="ignore"):
        noise = np.maximum(found.mean_error, found.sd_error) / found.scale(columns)
    return columns.counted(noise)


def noise_limit(count: int) -> float:
    """The most Monte Carlo error at which the worst of `count` estimates keeps the promise."""
    return TOLERANCE / max(3.0, -float(special.ndtri(0.01 / count)))


def noise_check(noise: Array, columns: Columns, remedy: str) -> Check:
    i, limit = int(np.argmax(noise)), noise_limit(noise.size)
    message = f"the Monte Carlo error in {columns.label(i)} is {noise[i]:.2g} sd"
    if columns.derived[i]:
        remedy = "its tails may be too long for an sd, so take its log or leave it out of var_names"
    return Check("Monte Carlo error", noise[i] <= limit, noise[i], limit, message, remedy)
