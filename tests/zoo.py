"""Models that between them use most of what PyMC and PyTensor offer."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

ZOO = {}


def specimen(declare):
    def build():
        with pm.Model() as model:
            declare(np.random.default_rng(0))
        return model

    ZOO[declare.__name__] = build
    return build


@specimen
def regression(rng):
    x = pm.Data("x", rng.normal(size=(40, 3)))
    group = rng.integers(4, size=40)
    mean = x @ pm.Normal("b", shape=3) + pm.Normal("a", shape=4)[group]
    pm.Normal("y", mean, pm.HalfNormal("s", shape=4)[group], observed=rng.normal(size=40))


@specimen
def logistic(rng):
    x = rng.normal(size=(30, 2))
    eta = pm.StudentT("a", 3) + pt.dot(x, pm.Laplace("b", 0, 1, shape=2))
    pm.Bernoulli("y", logit_p=eta, observed=rng.integers(2, size=30))
    pm.Binomial("k", 5, pm.math.invprobit(eta), observed=rng.integers(6, size=30))


@specimen
def counts(rng):
    rate = pt.exp(pm.Normal("a", shape=3))[rng.integers(3, size=20)] * rng.uniform(1, 2, 20)
    y = rng.poisson(2, 20)
    pm.Poisson("y", rate, observed=y)
    pm.NegativeBinomial("n", mu=rate, alpha=pm.Gamma("alpha", 2, 1), observed=y)
    pm.ZeroInflatedPoisson("z", pm.Beta("psi", 2, 2), rate, observed=y)


@specimen
def transforms(rng):
    low = pm.Uniform("low", -2, 1)
    pm.Uniform("inner", low, 3)
    pm.TruncatedNormal("t", low, 1, upper=2, shape=2)
    pm.ZeroSumNormal("z", pm.InverseGamma("v", 3, 2), shape=(2, 3))
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", [-1, 0, 1], 1, transform=ordered)
    pm.OrderedLogistic("y", low, cuts, observed=rng.integers(4, size=12), compute_p=False)
    pm.Multinomial("m", 6, pm.Dirichlet("w", np.ones((2, 3))), observed=[[1, 2, 3], [6, 0, 0]])


@specimen
def lkj(rng):
    chol, _, _ = pm.LKJCholeskyCov("c", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", pm.Normal("mu", shape=3), chol=chol, observed=rng.normal(size=(8, 3)))


@specimen
def wishart(rng):
    precision = pm.Wishart("w", nu=4, V=np.eye(2))
    pm.MvNormal("y", pm.Normal("mu", shape=2), tau=precision, observed=rng.normal(size=(8, 2)))


@specimen
def gaussian_process(rng):
    x = np.linspace(0, 3, 6)[:, None]
    kernel = pm.HalfNormal("a") ** 2 * pm.gp.cov.Matern52(1, ls=pm.Gamma("ls", 3, 3))
    gp = pm.gp.Marginal(cov_func=kernel)
    gp.marginal_likelihood("y", x, rng.normal(size=6), sigma=pm.HalfNormal("s"))


@specimen
def mixtures(rng):
    w = pm.Dirichlet("w", np.ones(2))
    pm.NormalMixture("y", w, pm.Normal("mu", [-1, 1]), 1, observed=rng.normal(size=15))
    logits = rng.normal(size=(10, 2)) @ pm.Normal("b", shape=(2, 3))
    pm.Categorical("c", p=pm.math.softmax(logits, axis=1), observed=rng.integers(3, size=10))


@specimen
def time_series(rng):
    y = rng.normal(size=12)
    rho, sigma = pm.Normal("rho", 0, 0.5, shape=2), pm.HalfNormal("sigma")
    pm.AR("ar", rho, sigma, init_dist=pm.Normal.dist(shape=2), observed=y)
    walk = pm.GaussianRandomWalk("walk", sigma=sigma, init_dist=pm.Normal.dist(), steps=11)
    pm.Normal("y", walk + pm.Normal("steps", shape=12).cumsum(), 1, observed=y)
    pm.GARCH11("g", pm.HalfNormal("omega"), pm.Uniform("a", 0, 0.5), 0.3, 1.0, observed=y)


@specimen
def scan(rng):
    y = rng.normal(size=10)
    states = pytensor.scan(
        lambda shock, older, old, a: a * pt.tanh(old) - 0.2 * older + shock,
        sequences=[pm.Normal("shocks", shape=10)],
        outputs_info=[{"initial": pm.Normal("first", shape=2), "taps": [-2, -1]}],
        non_sequences=[pm.Normal("a")],
        return_updates=False,
    )
    pm.Normal("y", states, 1, observed=y)


@specimen
def survival(rng):
    times = np.minimum(rng.exponential(size=10), 1.5)
    law = pm.Weibull.dist(pm.LogNormal("k", 0, 0.3), pm.LogNormal("scale"))
    pm.Censored("t", law, lower=None, upper=1.5, observed=times)
    pm.Truncated("u", pm.Normal.dist(pm.Normal("m"), 1), lower=0, observed=times)
    pm.Normal("missing", pm.Cauchy("c", 0, 1), 1, observed=np.array([1, np.nan, 2]))


@specimen
def odd_operations(rng):
    v = pm.Normal("v", shape=4)
    matrix = pt.outer(v[:2], v[2:]) + 4 * pt.eye(2)
    pm.Potential("det", pt.log(pt.linalg.det(matrix) ** 2) + pt.linalg.solve(matrix, v[:2]).sum())
    bumped = pt.inc_subtensor(v[[0, 0, 2]], v[1:] ** 2)
    pm.Potential("rest", -pt.arctan(bumped).max() - pt.prod(pt.cos(v)) - pt.sort(v)[0])
    pm.Potential("branch", pt.switch(v > 0, pt.sqrt(v), v).sum())


@specimen
def discrete(rng):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=6)
    k = pm.DiscreteUniform("k", 1, 5)
    mu = pm.Normal("mu", shape=(3, 2))
    pm.Normal("y", mu[z] + pt.switch(np.arange(6) < k, 1, 0)[:, None], 1, observed=np.ones((6, 2)))
    pm.Normal("first", pm.Normal("v", shape=6)[:k].sum(), 1, observed=0.3)


@specimen
def areas(rng):
    neighbours = np.eye(3, k=1) + np.eye(3, k=-1)
    pm.CAR("x", np.zeros(3), neighbours, pm.Beta("alpha", 2, 2), pm.Gamma("tau", 2, 1))


@specimen
def partly_infinite_bounds(rng):
    bounds = {"lower": np.array([-np.inf, 0, 1]), "upper": np.array([1, np.inf, 3])}
    u = pm.Normal("u")
    pm.TruncatedNormal("y", u, pm.HalfNormal("s"), **bounds, observed=[0.3, 1.2, 2.5])
    pm.Potential("logic", pt.xor(u > -5, u > 5) + pt.clip(u, 0.5, -0.5))
