"""Exercise 4: normal data with unknown mean and precision, and its updates derived by hand."""

from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from scipy import special, stats

from .closed_form import ClosedForm
from .data import Array, reals, require_finite, require_positive


def default_data() -> Array:
    """R's ``set.seed(50); rnorm(100)``."""
    with (files(__package__) / "normal_seed50.csv").open() as file:
        return np.loadtxt(file, skiprows=1)


def _data(y: Any) -> Array:
    return default_data() if y is None else reals(y)


def normal_gamma(
    y: Any = None, *, mean: float = 0.0, weight: float = 1.0, alpha: float = 1.0, beta: float = 1.0
) -> pm.Model:
    """Normal `y` with `tau` ~ Gamma(alpha, beta) and `mu` ~ Normal(mean, precision weight τ)."""
    y = _data(y)
    require_finite(mean=mean)
    require_positive(weight=weight, alpha=alpha, beta=beta)
    with pm.Model() as model:
        tau = pm.Gamma("tau", alpha, beta)
        pm.Normal("y", pm.Normal("mu", mean, tau=weight * tau), tau=tau, observed=y)
    return model


class _Posterior(NamedTuple):
    """μ | τ ~ Normal(centre, precision rows τ) and τ ~ Gamma(shape, rate)."""

    centre: float
    rows: float
    shape: float
    rate: float
    log_constant: float  # of the joint density, in front of its kernel in μ and τ


def _posterior(
    y: Any, mean: float = 0.0, weight: float = 1.0, alpha: float = 1.0, beta: float = 1.0
) -> _Posterior:
    y = _data(y)
    centre = (y.sum() + weight * mean) / (y.size + weight)
    rate = beta + (((y - centre) ** 2).sum() + weight * (mean - centre) ** 2) / 2
    constant = (
        alpha * np.log(beta)
        - special.gammaln(alpha)
        + np.log(weight) / 2
        - (y.size + 1) / 2 * np.log(2 * np.pi)
    )
    return _Posterior(centre, y.size + weight, alpha + y.size / 2, rate, constant)


def normal_gamma_exact(y: Any = None, **prior: float) -> ClosedForm:
    """τ is Gamma and μ is Student t."""
    centre, count, shape, rate, constant = _posterior(y, **prior)
    marginals = {
        "tau": stats.gamma(shape, scale=1 / rate),
        "mu": stats.t(2 * shape, centre, np.sqrt(rate / (shape * count))),
    }
    return ClosedForm(
        marginals,
        constant + np.log(2 * np.pi / count) / 2 + special.gammaln(shape) - shape * np.log(rate),
    )


class MeanField(NamedTuple):
    """q(μ) = Normal(omega, precision psi) and q(τ) = Gamma(alpha, beta), with the ELBO by pass."""

    omega: float
    psi: float
    alpha: float
    beta: float
    elbo: list[float]


def normal_gamma_cavi(y: Any = None, **prior: float) -> MeanField:
    """Coordinate ascent on q(μ) q(τ), repeated until it settles."""
    omega, count, shape, rate, constant = _posterior(y, **prior)
    alpha, beta, previous, elbo = shape + 0.5, shape + 0.5, np.inf, []
    while abs(beta - previous) > 1e-14 * beta:
        psi = count * alpha / beta
        previous, beta = beta, rate + count / (2 * psi)
        elbo.append(
            constant
            + special.gammaln(alpha)
            - alpha * np.log(beta)
            + np.log(2 * np.pi * np.e / psi) / 2
        )
    return MeanField(omega, psi, alpha, beta, elbo)


def normal_gamma_gibbs(
    y: Any = None, *, sweeps: int = 10_000, random_seed: int | None = None, **prior: float
) -> dict[str, Array]:
    """Draw τ | μ and then μ | τ, `sweeps` times."""
    centre, count, shape, rate, _ = _posterior(y, **prior)
    rng, mu, draws = np.random.default_rng(random_seed), centre, np.empty((2, sweeps))
    for i in range(sweeps):
        tau = rng.gamma(shape + 0.5) / (rate + count * (mu - centre) ** 2 / 2)
        mu = rng.normal(centre, (count * tau) ** -0.5)
        draws[:, i] = mu, tau
    return {"mu": draws[0], "tau": draws[1]}
