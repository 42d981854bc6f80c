"""Exercise 2: Poisson counts, with a normal or a log-normal prior elicited from beliefs."""

from typing import Any

import numpy as np
import pymc as pm
from scipy import special, stats

from pplkit import elicit

from .closed_form import ClosedForm, Peak, PositiveLaw, positive_root
from .data import Array, counts, require_positive

DEFAULT = tuple(np.repeat(range(6), [18, 32, 27, 15, 6, 2]).tolist())


def poisson_normal(
    y: Any = DEFAULT, *, mean: float = 2.0, upper: float = 3.0, probability: float = 0.01
) -> pm.Model:
    """Poisson `y` whose rate `lam` is normal with that mean and Pr(λ > upper) = probability.

    The prior gives λ ≤ 0 some mass, where the likelihood is zero.
    """
    y = counts(y)
    require_positive(mean=mean)
    prior = elicit("Normal", mean=mean, above=upper, probability=probability)
    with pm.Model() as model:
        pm.Poisson("y", prior.to_pymc("lam"), observed=y)
    return model


def poisson_lognormal(
    y: Any = DEFAULT, *, median: float = 2.0, upper: float = 3.0, probability: float = 0.01
) -> pm.Model:
    """Poisson `y` with a log-normal rate `lam` of that median and Pr(λ > upper) = probability."""
    y = counts(y)
    prior = elicit("LogNormal", median=median, above=upper, probability=probability)
    with pm.Model() as model:
        pm.Poisson("y", prior.to_pymc("lam"), observed=y)
    return model


def _log_likelihood(y: Array) -> Any:
    total, constant = y.sum(), special.gammaln(y + 1).sum()
    return lambda lam: total * np.log(lam) - y.size * lam - constant


def _normal_log_density(x: Any, mean: float, variance: float) -> Any:
    return -((x - mean) ** 2) / (2 * variance) - np.log(2 * np.pi * variance) / 2


def poisson_normal_exact(
    y: Any = DEFAULT, *, mean: float = 2.0, upper: float = 3.0, probability: float = 0.01
) -> ClosedForm:
    """The mode is the positive root of λ²/σ² + (n − mean/σ²) λ = Σy."""
    y = counts(y)
    variance, likelihood = ((upper - mean) / stats.norm.isf(probability)) ** 2, _log_likelihood(y)
    mode, of_log = (
        positive_root(1 / variance, y.size - mean / variance, y.sum() + extra) for extra in (0, 1)
    )
    law = PositiveLaw(
        lambda lam: likelihood(lam) + _normal_log_density(lam, mean, variance),
        Peak(np.log(of_log), y.sum() + 1 + of_log**2 / variance),
    )
    peak = Peak(mode, y.sum() / mode**2 + 1 / variance) if mode else None
    return ClosedForm({"lam": law}, law.log_integral, natural=peak, unconstrained=peak)


def poisson_lognormal_exact(
    y: Any = DEFAULT, *, median: float = 2.0, upper: float = 3.0, probability: float = 0.01
) -> ClosedForm:
    """The mode of θ = log λ solves Σy − n exp θ = (θ − log median)/ψ², by Wright's omega."""
    y = counts(y)
    centre, likelihood = np.log(median), _log_likelihood(y)
    variance = (np.log(upper / median) / stats.norm.isf(probability)) ** 2
    shift = centre + variance * y.sum()
    mode = shift - special.wrightomega(np.log(y.size * variance) + shift)
    peak = Peak(mode, y.size * np.exp(mode) + 1 / variance)
    law = PositiveLaw(
        lambda lam: (
            likelihood(lam) + _normal_log_density(np.log(lam), centre, variance) - np.log(lam)
        ),
        peak,
    )
    return ClosedForm({"lam": law}, law.log_integral, unconstrained=peak)
