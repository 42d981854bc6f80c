"""Models on simulated data. Those for Gibbs sampling come with the same model for JAGS."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def regression():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(1000), rng.normal(50, 10, (1000, 5))])
    with pm.Model() as model:
        mean = x @ pm.Normal("b", 0, 10, shape=6)
        pm.Normal(
            "y", mean, pm.HalfNormal("sigma", 5), observed=rng.normal(x @ np.linspace(-1, 1, 6), 3)
        )
    return model


def logistic(rows=1000, columns=5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = (rng.logistic(size=rows) < x @ np.linspace(-0.5, 0.5, columns)).astype(int)
    with pm.Model() as model:
        eta = pm.Data("x", x) @ pm.Normal("b", 0, 2.5, shape=columns)
        pm.Bernoulli("y", logit_p=eta, observed=pm.Data("seen", y), shape=eta.shape)
    return model


def robust():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    with pm.Model() as model:
        mean, sigma = x @ pm.Normal("b", 0, 5, shape=2), pm.HalfNormal("sigma", 3)
        pm.StudentT(
            "y",
            pm.Gamma("nu", 2, 0.1),
            mu=mean,
            sigma=sigma,
            observed=x @ [1, -2] + rng.standard_t(4, 300),
        )
    return model


def _grouped(groups, each):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), each)
    return rng, group, rng.normal(1, 0.7, groups)[group], rng.normal(size=group.size)


def random_intercepts(groups=60):
    rng, group, effect, x = _grouped(groups, 8)
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu", 0, 10), tau=pm.Gamma("tau_a", 2, 1), shape=groups)
        mean = a[group] + pm.Normal("slope", 0, 10) * x
        pm.Normal("y", mean, tau=pm.Gamma("tau_y", 2, 1), observed=rng.normal(effect + x / 2))
    return model


def grouped_counts():
    """No conditional is conjugate and the posterior is far from normal, so `fit` ends in NUTS."""
    rng, group, effect, x = _grouped(100, 3)
    with pm.Model() as model:
        a = pm.Normal("mu", 0, 3) + pm.HalfNormal("sigma") * pm.Normal("z", shape=100)
        pm.Poisson(
            "y",
            pm.math.exp(a[group] + pm.Normal("slope") * x),
            observed=rng.poisson(np.exp(effect - 1 + x / 2)),
        )
    return model


def scalars(count):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        for i in range(count):
            pm.Poisson(f"y{i}", pt.exp(pm.Normal(f"a{i}")), observed=rng.poisson(3, 5))
    return model


def crossed(levels):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        mean, y = pm.Normal("mean"), rng.normal(size=20 * levels)
        for name in "uv":
            level = rng.integers(levels, size=y.size)
            mean += pm.Normal(name, 0, pm.HalfNormal(f"tau_{name}"), shape=levels)[level]
            y += rng.normal(size=levels)[level]
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
    return model


def _with_intercepts(groups, each):
    rng, group, effect, x = _grouped(groups, each)
    u = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=groups)
    return rng, pm.Normal("a") + pm.Normal("b") * x + u[group], effect + 0.3 * x


def poisson_groups(groups):
    with pm.Model() as model:
        rng, eta, truth = _with_intercepts(groups, 5)
        pm.Poisson("y", pt.exp(eta), observed=rng.poisson(np.exp(truth)))
    return model


def normal_groups(groups):
    with pm.Model() as model:
        rng, mean, truth = _with_intercepts(groups, 10)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rng.normal(truth))
    return model


def _series(steps):
    rng = np.random.default_rng(0)
    return rng.normal(rng.normal(0, 0.3, steps).cumsum())


def random_walk(steps):
    with pm.Model() as model:
        first, tau = pm.Normal.dist(0, 5), pm.HalfNormal("tau")
        level = pm.GaussianRandomWalk("level", 0, tau, init_dist=first, shape=steps)
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=_series(steps))
    return model


def smoothing(steps):
    y = _series(steps)
    with pm.Model() as model:
        level = pytensor.scan(
            lambda seen, level, share: share * seen + (1 - share) * level,
            sequences=[pt.as_tensor(y[:-1])],
            outputs_info=[pt.as_tensor(y[0])],
            non_sequences=[pm.Beta("share", 2, 2)],
            return_updates=False,
        )
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=y[1:])
    return model


def wide_logistic(columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5 * columns, columns)) / np.sqrt(columns)
    y = rng.logistic(size=len(x)) < x @ rng.normal(size=columns)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("b", shape=columns), observed=y)
    return model


def normal_gamma():
    y = np.random.default_rng(0).normal(size=100)
    with pm.Model() as model:
        tau = pm.Gamma("tau", 1, 1)
        pm.Normal("y", pm.Normal("mu", 0, tau=tau), tau=tau, observed=y)
    return model


def failure_rates():
    rng = np.random.default_rng(0)
    hours = rng.uniform(1, 100, 10)
    with pm.Model() as model:
        theta = pm.Gamma("theta", pm.Exponential("alpha", 1), pm.Gamma("beta", 0.1, 1), shape=10)
        pm.Poisson(
            "y", theta * pm.Data("t", hours), observed=rng.poisson(rng.gamma(1, 0.5, 10) * hours)
        )
    return model


def change_point():
    t = np.arange(100)
    with pm.Model() as model:
        before = t < pm.DiscreteUniform("k", 1, 99)
        rate = pm.math.switch(before, pm.Exponential("early", 1), pm.Exponential("late", 1))
        pm.Poisson("y", rate, observed=np.random.default_rng(0).poisson(np.where(t < 40, 3, 1)))
    return model


def mixture():
    rng, centres = np.random.default_rng(0), np.array([-4.0, 0, 4])
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=300)
        mean = pm.Normal("mu", centres, 0.5)[z]
        pm.Normal(
            "y", mean, tau=pm.Gamma("tau", 2, 2), observed=rng.normal(rng.choice(centres, 300))
        )
    return model


# By problem: the model for JAGS, its data besides y, and the variables to monitor.
JAGS = {
    "normal_gamma": (
        """tau ~ dgamma(1, 1); mu ~ dnorm(0, tau)
        for (i in 1:100) { y[i] ~ dnorm(mu, tau) }""",
        lambda model: {},
        ["mu", "tau"],
    ),
    "failure_rates": (
        """alpha ~ dexp(1); beta ~ dgamma(0.1, 1)
        for (i in 1:10) { theta[i] ~ dgamma(alpha, beta); y[i] ~ dpois(theta[i] * t[i]) }""",
        lambda model: {"t": model["t"].get_value()},
        ["alpha", "beta", "theta"],
    ),
    "random_intercepts": (
        """mu ~ dnorm(0, 0.01); slope ~ dnorm(0, 0.01); tau_a ~ dgamma(2, 1); tau_y ~ dgamma(2, 1)
        for (j in 1:60) { a[j] ~ dnorm(mu, tau_a) }
        for (i in 1:480) { y[i] ~ dnorm(a[g[i]] + slope * x[i], tau_y) }""",
        lambda model: {"g": _grouped(60, 8)[1] + 1, "x": _grouped(60, 8)[3]},
        ["mu", "slope", "tau_a", "tau_y"],
    ),
    "change_point": (
        """k ~ dcat(rep(1, 99)); early ~ dexp(1); late ~ dexp(1)
        for (i in 1:100) { y[i] ~ dpois(ifelse(i <= k, early, late)) }""",
        lambda model: {},
        ["k", "early", "late"],
    ),
    "mixture": (
        """w ~ ddirch(rep(1, 3)); tau ~ dgamma(2, 2)
        for (j in 1:3) { mu[j] ~ dnorm(4 * (j - 2), 4) }
        for (i in 1:300) { z[i] ~ dcat(w); y[i] ~ dnorm(mu[z[i]], tau) }""",
        lambda model: {},
        ["w", "mu", "tau"],
    ),
}
