"""Hard small models, each with simulated data and an answer from NumPy and SciPy alone.

Each function declares its model in the enclosing `with` block. It returns, by variable, a list with
the exact `summary` of each element.
"""

from functools import cache
from itertools import product

import numpy as np
import pymc as pm
from scipy import optimize, special, stats

LEVELS = 0.05, 0.95


def summary(x, mass, is_discrete=False):
    """The mean, sd and end quantiles of `mass` on the rising grid `x`."""
    mass = mass / mass.sum()
    mean = mass @ x
    ends = np.interp(LEVELS, np.cumsum(mass) - mass / 2, x)
    return np.r_[mean, np.sqrt(mass @ (x - mean) ** 2), [np.nan] * 2 if is_discrete else ends]


def on_grid(log_density, **axes):
    """The summaries of scalar variables, from their joint log density on evenly spaced `axes`."""
    mass = special.softmax(log_density(*np.ix_(*axes.values())))
    others = [tuple(set(range(mass.ndim)) - {i}) for i in range(mass.ndim)]
    return {
        name: [summary(x, mass.sum(rest), x.dtype.kind == "i")]
        for (name, x), rest in zip(axes.items(), others, strict=True)
    }


def midpoints(low, high, count):
    return low + (np.arange(count) + 0.5) * (high - low) / count


# Funnels

MU, TAU, EFFECT = np.linspace(-9, 9, 181), midpoints(0, 7, 140), np.linspace(-30, 30, 601)


@cache
def cell_masses(nu):
    """The prior mass of each cell of `EFFECT`, given each `MU` and `TAU`."""
    edges = np.r_[EFFECT - 0.05, EFFECT[-1] + 0.05]
    offsets = np.round((edges - MU[:, None]) / 0.05).astype(int)
    distinct = np.arange(offsets.min(), offsets.max() + 1)
    # The lower tail has all its digits, and the upper one is its mirror image.
    tail = stats.t.cdf(-np.abs(0.05 * distinct) / TAU[:, None], nu)[:, offsets - offsets.min()]
    is_central = (offsets[:, :-1] < 0) & (offsets[:, 1:] > 0)
    masses = np.where(is_central, 1 - 2 * tail[..., 1:], np.abs(np.diff(tail)))
    return np.ascontiguousarray(masses.transpose(1, 0, 2))


def effects(rng, count, nu=np.inf):
    """Declare the effects of a hierarchy, centred or not, and return them with true values."""
    mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1.5)
    family = {"mu": 0, "sigma": 1} | ({} if nu == np.inf else {"nu": nu})
    declare = pm.Normal if nu == np.inf else pm.StudentT
    if rng.random() < 0.5:
        theta = declare("theta", **family | {"mu": mu, "sigma": tau}, shape=count)
    else:
        theta = pm.Deterministic("theta", mu + tau * declare("z", **family, shape=count))
    true = rng.normal() + abs(rng.normal()) * stats.t.ppf(rng.random(count), nu)
    return theta, true.clip(-10, 10)


def hierarchy(log_likelihood, nu=np.inf):
    """The exact answer, given a row of log likelihoods on `EFFECT` for each group."""
    prior = cell_masses(nu)
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True))
    each = prior @ likelihood.T + 1e-300
    log_prior = stats.norm.logpdf(MU, 0, 2)[:, None] + stats.halfnorm.logpdf(TAU, 0, 1.5)
    mass = special.softmax(log_prior + np.log(each).sum(axis=2))
    thetas = np.tensordot(mass[..., None] / each, prior, ((0, 1), (0, 1))) * likelihood
    return {
        "mu": [summary(MU, mass.sum(1))],
        "tau": [summary(TAU, mass.sum(0))],
        "theta": [summary(EFFECT, own) for own in thetas],
    }


def normal_funnel(rng):
    theta, true = effects(rng, count := int(rng.integers(4, 20)))
    y = rng.normal(true, sd := rng.uniform(1, 3, count))
    pm.Normal("y", theta, sd, observed=y)
    return hierarchy(stats.norm.logpdf(y[:, None], EFFECT, sd[:, None]))


def binomial_funnel(rng):
    theta, true = effects(rng, int(rng.integers(5, 30)))
    y = rng.binomial(4, special.expit(true))
    pm.Binomial("y", 4, logit_p=theta, observed=y)
    return hierarchy(np.outer(y, EFFECT) - 4 * np.logaddexp(0, EFFECT))


# Robust likelihoods and priors


def outlying_groups(rng):
    """One reading is far out, and may be noise or a true effect."""
    theta, true = effects(rng, count := int(rng.integers(5, 15)))
    y = true + rng.standard_t(3, count).clip(-8, 8) + rng.uniform(4, 10) * (np.arange(count) == 0)
    pm.StudentT("y", nu=3, mu=theta, sigma=1, observed=y)
    return hierarchy(stats.t.logpdf(y[:, None], 3, EFFECT))


def heavy_tailed_effects(rng):
    theta, true = effects(rng, int(rng.integers(5, 15)), nu=4)
    pm.Normal("y", theta, 1, observed=(y := rng.normal(true)))
    return hierarchy(stats.norm.logpdf(y[:, None], EFFECT), nu=4)


def leverage(rng):
    """A line through a few far points competes with that through the others."""
    x = np.r_[rng.normal(size=10), rng.normal(4, 0.3, 2)]
    y = np.where(np.arange(12) < 10, x, -rng.uniform(0, 1) * x) + rng.normal(0, 0.7, 12)
    line = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * x
    pm.StudentT("y", nu=2, mu=line, sigma=pm.Gamma("s", 6, 8), observed=y)

    def log_density(a, b, s):
        rows = (-1.5 * np.log1p(((v - a - b * u) / s) ** 2 / 2) for u, v in zip(x, y, strict=True))
        return sum(rows) - (a**2 + b**2) / 8 + (5 - len(x)) * np.log(s) - 8 * s

    grid = np.linspace(-4, 4, 161)
    return on_grid(log_density, a=grid, b=grid, s=midpoints(0, 3.5, 70))


# Long tails


def sparse_counts(rng):
    """Rates with a wide log-normal prior and next to no data."""
    exposure = rng.uniform(0.05, 1, count := int(rng.integers(4, 12)))
    y = rng.poisson(exposure * rng.lognormal(0, 1, count))
    pm.Poisson("y", exposure * pm.LogNormal("rate", 0, 2, shape=count), observed=y)
    logs = np.linspace(-14, 8, 4001)
    log_mass = np.outer(y, logs) - np.outer(exposure, np.exp(logs)) - logs**2 / 8
    return {"rate": [summary(np.exp(logs), special.softmax(row)) for row in log_mass]}


def unknown_trials(rng):
    """The number of trials trades off against their chance along a curved ridge."""
    y = rng.binomial(rng.integers(20, 80), rng.uniform(0.2, 0.6), 6)
    n = pm.NegativeBinomial("n", mu=60, alpha=2, initval=y.max() + 10)
    pm.Binomial("y", n, pm.Beta("p", 2, 2), observed=y)

    def log_density(n, p):
        ways = sum(special.gammaln(n + 1) - special.gammaln(n - k + 1) for k in y)
        chances = (y.sum() + 1) * np.log(p) + (6 * n - y.sum() + 1) * np.log1p(-p)
        return stats.nbinom.logpmf(n, 2, 2 / 62) + ways + chances

    return on_grid(log_density, n=np.arange(y.max(), 900), p=midpoints(0, 1, 2000))


# Several modes


def frequency(rng):
    t = rng.uniform(0, 10, 10)
    y = np.sin(rng.uniform(0.5, 4) * t) + rng.normal(0, 0.8, 10)
    wave = pm.Normal("a") * pm.math.sin(pm.Uniform("w", 0, 5) * t)
    pm.Normal("y", wave, 0.8, observed=y)

    def log_density(a, w):
        squares = sum((v - a * np.sin(w * u)) ** 2 for u, v in zip(t, y, strict=True))
        return -(a**2) / 2 - squares / (2 * 0.8**2)

    return on_grid(log_density, a=np.linspace(-5, 5, 251), w=midpoints(0, 5, 2000))


def conflicting_effects(rng):
    """Among many effects, one has a reading that conflicts with its heavy-tailed prior."""
    y = rng.normal(size=(count := int(rng.integers(5, 60))))
    y[rng.integers(count)] = rng.uniform(4, 12)
    pm.StudentT("y", nu=4, mu=pm.StudentT("u", nu=4, shape=count), sigma=0.7, observed=y)
    u = np.linspace(-60, 60, 4801)
    mass = stats.t.pdf(u, 4) * stats.t.pdf(y[:, None], 4, u, 0.7)
    return {"u": [summary(u, row) for row in mass]}


# Discrete variables


def mixture_labels(rng):
    """The weights are unequal, so the mode with the labels swapped has a share of its own."""
    y = rng.normal(np.where(rng.random(16) < 0.4, rng.uniform(1, 4), 0))
    a, b, z = pm.Normal("a", 0, 3), pm.Normal("b", 0, 3), pm.Bernoulli("z", 0.4, shape=16)
    pm.Normal("y", pm.math.where(z, a, b), 1, observed=y)

    def log_density(a, b):
        rows = (
            np.logaddexp(np.log(0.4) - (v - a) ** 2 / 2, np.log(0.6) - (v - b) ** 2 / 2) for v in y
        )
        return sum(rows) - (a**2 + b**2) / 18

    grid = np.linspace(-15, 15, 601)
    return on_grid(log_density, a=grid, b=grid)


def changepoint(rng):
    t = np.arange(40)
    y = rng.poisson(np.where(t < rng.integers(5, 35), 3, rng.uniform(1, 3)))
    early, late = pm.Gamma("early", 2, 1), pm.Gamma("late", 2, 1)
    pm.Poisson("y", pm.math.where(t < pm.DiscreteUniform("at", 1, 39), early, late), observed=y)
    at, before, rate = t[1:], np.cumsum(y)[:-1], midpoints(0, 20, 4000)
    parts = {"early": (2 + before, 1 + at), "late": (2 + y.sum() - before, 41 - at)}
    mass = special.softmax(sum(special.gammaln(a) - a * np.log(b) for a, b in parts.values()))
    rates = {k: stats.gamma.pdf(rate[:, None], a, scale=1 / b) for k, (a, b) in parts.items()}
    return {"at": [summary(at, mass, True)]} | {
        k: [summary(rate, x @ mass)] for k, x in rates.items()
    }


def selection(rng):
    """Each of five correlated predictors is in or out."""
    x = rng.normal(size=(25, 5)) + rng.normal(size=(25, 1))
    y = x @ (rng.normal(size=5) * (rng.random(5) < 0.4)) + rng.normal(size=25)
    pm.Normal("y", x @ (pm.Bernoulli("z", 0.4, shape=5) * pm.Normal("b", shape=5)), observed=y)
    log_mass, means, sds = [], [], []
    for z in map(np.array, product([0, 1], repeat=5)):
        evidence = stats.multivariate_normal.logpdf(y, cov=(x * z) @ x.T + np.eye(25))
        log_mass.append(evidence + stats.bernoulli.logpmf(z, 0.4).sum())
        cov = np.linalg.inv((x * z).T @ (x * z) + np.eye(5))
        means.append(cov @ (x * z).T @ y)
        sds.append(np.sqrt(np.diag(cov)))
    mass = special.softmax(log_mass)

    def of_mixture(mean, sd):
        centre = mass @ mean
        ends = [
            optimize.brentq(lambda b, q=q: mass @ stats.norm.cdf(b, mean, sd) - q, -20, 20)
            for q in LEVELS
        ]
        return np.r_[centre, np.sqrt(mass @ (sd**2 + (mean - centre) ** 2)), ends]

    return {"b": list(map(of_mixture, np.transpose(means), np.transpose(sds)))}


HARD = {
    f.__name__: f
    for f in (
        *(normal_funnel, binomial_funnel, outlying_groups, heavy_tailed_effects, leverage),
        *(sparse_counts, unknown_trials, frequency, conflicting_effects),
        *(mixture_labels, changepoint, selection),
    )
}
