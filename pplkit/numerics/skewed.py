"""A change of coordinates that takes the skew and the correlation out of a few parameters.

References
----------
Jones and Pewsey (2009). Sinh-arcsinh distributions.
"""

from dataclasses import dataclass

import numpy as np

from pplkit.numerics.arrays import Array
from pplkit.numerics.normal import Normal

# The skews among which one is chosen for each coordinate.
_SKEWS = np.linspace(-1, 1, 21)
# A fit counts the old law as this many draws, so that chains that were stuck cannot collapse it.
_MEMORY = 10


@dataclass(frozen=True)
class Skewed:
    """x = centre + width * sinh(arcsinh(y) + skew), where y is `normal.at(z)`."""

    centre: Array
    width: Array
    skew: Array
    normal: Normal

    @classmethod
    def like(cls, normal: Normal) -> "Skewed":
        zeros = np.zeros(normal.dim)
        root = normal.full_root / normal.sd[:, None]
        return cls(normal.mean, normal.sd, zeros, Normal(zeros, root))

    @property
    def log_volume(self) -> float:
        """The constant in the log Jacobian."""
        return float(np.log(self.width).sum()) + self.normal.log_volume

    def at(self, z: Array) -> tuple[Array, Array]:
        """The points, and the log Jacobian there but for a constant."""
        angle = np.arcsinh(self.normal.at(z))
        return self.centre + self.width * np.sinh(angle + self.skew), self._log_jacobian(angle)

    def standardised(self, x: Array) -> tuple[Array, Array]:
        """The inverse of `at`, with the same log Jacobian."""
        angle = np.arcsinh((x - self.centre) / self.width) - self.skew
        return self.normal.standardised(np.sinh(angle)), self._log_jacobian(angle)

    def _log_jacobian(self, angle: Array) -> Array:
        return np.log(np.cosh(angle + self.skew) / np.cosh(angle)).sum(axis=1)

    def fitted(self, draws: Array) -> "Skewed":
        """The one under which these draws are nearest to normal, by maximum likelihood."""
        share = _MEMORY / (_MEMORY + len(draws))
        centre = np.median(draws, axis=0)
        width = np.sqrt((1 - share) * draws.var(axis=0) + share * self.width**2)
        angles = np.arcsinh((draws - centre) / width) - _SKEWS[:, None, None]
        spreads = np.log(np.sinh(angles).var(axis=1) + share) / 2
        skew = _SKEWS[np.argmax(np.log(np.cosh(angles)).mean(axis=1) - spreads, axis=0)]
        y = np.sinh(np.arcsinh((draws - centre) / width) - skew)
        cov = (1 - share) * np.atleast_2d(np.cov(y.T)) + share * np.eye(len(centre))
        return Skewed(centre, width, skew, Normal(y.mean(axis=0), np.linalg.cholesky(cov)))
