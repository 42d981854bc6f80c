"""What an exercise's answer looks like. Nothing here uses PyMC or pplkit's inference."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, optimize

from .data import Array


class Peak(NamedTuple):
    """A mode, and the observed information J there."""

    mode: float
    information: float


class ClosedForm(dict[str, Any]):
    """Posterior distributions by variable, as `pplkit.compare` takes for its reference.

    `peaks` holds the mode and information on the "natural" and "unconstrained" scales, where they
    have a formula.
    """

    def __init__(
        self, marginals: Mapping[str, Any], log_evidence: float, **peaks: Peak | None
    ) -> None:
        super().__init__(marginals)
        self.log_evidence = float(log_evidence)
        self.peaks = {scale: peak for scale, peak in peaks.items() if peak}


class PositiveLaw:
    """The law of a positive variable from its log kernel, by SciPy's adaptive quadrature.

    The integrals run over the log of the variable, centred and scaled by `peak`.
    """

    def __init__(self, log_kernel: Callable[[Any], Any], peak: Peak) -> None:
        self._log_kernel, self._centre, self._scale = log_kernel, peak.mode, peak.information**-0.5
        self._top = log_kernel(np.exp(peak.mode)) + peak.mode
        self._mass = self._integral(lambda _: 1.0)
        self.log_integral = float(self._top + np.log(self._mass * self._scale))

    def _integral(
        self, f: Callable[[float], float], low: float = -60.0, high: float = 60.0
    ) -> float:
        def integrand(z: float) -> float:
            u = self._centre + self._scale * z
            return f(np.exp(u)) * np.exp(self._log_kernel(np.exp(u)) + u - self._top)

        marks = [z for z in (-8, -2, 2, 8) if low < z < high]
        return integrate.quad(
            integrand, low, high, points=marks or None, epsabs=1e-13, epsrel=1e-10, limit=200
        )[0]

    def _z(self, x: float) -> float:
        return float(np.clip((np.log(max(x, 1e-300)) - self._centre) / self._scale, -60, 60))

    def mean(self) -> float:
        return self._integral(lambda x: x) / self._mass

    def std(self) -> float:
        mean = self.mean()
        return float(np.sqrt(self._integral(lambda x: (x - mean) ** 2) / self._mass))

    def pdf(self, x: Any) -> Array:
        inside = np.asarray(x) > 0
        return np.exp(self._log_kernel(np.where(inside, x, 1.0)) - self.log_integral) * inside

    def cdf(self, x: Any) -> Array:
        return (
            np.vectorize(lambda v: self._integral(lambda _: 1.0, high=self._z(v)))(x) / self._mass
        )

    def sf(self, x: Any) -> Array:
        return np.vectorize(lambda v: self._integral(lambda _: 1.0, low=self._z(v)))(x) / self._mass

    def ppf(self, q: Any) -> Array:
        def solve(p: float) -> float:
            return optimize.brentq(
                lambda z: self._integral(lambda _: 1.0, high=z) / self._mass - p, -59, 59
            )

        return np.exp(self._centre + self._scale * np.vectorize(solve)(q))


def positive_root(a: float, b: float, c: float) -> float:
    """Of a x² + b x = c, for a > 0 and c ≥ 0, without cancellation."""
    root = np.sqrt(b * b + 4 * a * c)
    return float(2 * c / (b + root) if b > 0 else (root - b) / (2 * a))
