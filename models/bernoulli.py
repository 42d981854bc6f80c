"""Exercise 1: Bernoulli trials with the Haldane prior, which is flat on the logit."""

from typing import Any

import numpy as np
import pymc as pm
from scipy import special, stats

from pplkit.errors import DataError

from .closed_form import ClosedForm, Peak
from .data import Array, binary

DEFAULT = (1, 1, 1, 0, 0, 0, 0, 0, 0, 0)


def _trials(y: Any) -> Array:
    y = binary(y)
    if y.min() == y.max():
        raise DataError(
            f"y has no {'failures' if y[0] else 'successes'}, and under the Haldane prior the "
            "posterior exists only with at least one success and one failure."
        )
    return y


def bernoulli_haldane(y: Any = DEFAULT) -> pm.Model:
    """Bernoulli `y` with probability `theta` and the improper prior 1 / (θ (1 − θ))."""
    y = _trials(y)
    with pm.Model() as model:
        theta = pm.Uniform("theta", 0, 1)  # PyMC rejects Beta(0, 0)
        pm.Potential("haldane", -pm.math.log(theta) - pm.math.log(1 - theta))
        pm.Bernoulli("y", theta, observed=y)
    return model


def bernoulli_logit(y: Any = DEFAULT) -> pm.Model:
    """Bernoulli `y` with a flat prior on its logit `beta`; `theta` is the probability."""
    y = _trials(y)
    with pm.Model() as model:
        theta = pm.Deterministic("theta", pm.math.sigmoid(pm.Flat("beta")))
        pm.Bernoulli("y", theta, observed=y)
    return model


def bernoulli_haldane_exact(y: Any = DEFAULT) -> ClosedForm:
    """θ ~ Beta(s, n − s). It has an interior mode only if both exceed 1."""
    y = _trials(y)
    n, s = y.size, int(y.sum())
    natural = None
    if 1 < s < n - 1:
        natural = Peak((s - 1) / (n - 2), (n - 2) ** 2 / (s - 1) + (n - 2) ** 2 / (n - s - 1))
    logit = Peak(np.log(s / (n - s)), s * (n - s) / n)
    return ClosedForm(
        {"theta": stats.beta(s, n - s)},
        special.betaln(s, n - s),
        natural=natural,
        unconstrained=logit,
    )


class _LogitOfBeta:
    """The law of logit(θ) for θ ~ Beta(a, b)."""

    def __init__(self, a: float, b: float) -> None:
        self.a, self.b = a, b

    def mean(self) -> float:
        return special.psi(self.a) - special.psi(self.b)

    def std(self) -> float:
        return np.sqrt(special.polygamma(1, [self.a, self.b]).sum())

    def pdf(self, x: Any) -> Array:
        return np.exp(
            self.a * special.log_expit(x)
            + self.b * special.log_expit(np.negative(x))
            - special.betaln(self.a, self.b)
        )

    def cdf(self, x: Any) -> Array:
        return stats.beta.cdf(special.expit(x), self.a, self.b)

    def ppf(self, q: Any) -> Array:
        return special.logit(stats.beta.ppf(q, self.a, self.b))


def bernoulli_logit_exact(y: Any = DEFAULT) -> ClosedForm:
    """The same posterior, with the law of β = logit θ."""
    same = bernoulli_haldane_exact(y)
    peak = same.peaks["unconstrained"]
    return ClosedForm(
        {"beta": _LogitOfBeta(*same["theta"].args), **same},
        same.log_evidence,
        natural=peak,
        unconstrained=peak,
    )
