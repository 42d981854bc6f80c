"""Applied models on simulated data, written as PyMC users write them: some centred, some not.

`as_written=False` gives the same posterior in coordinates that suit the reference sampler.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.interpolate import BSpline
from scipy.special import expit


def effects(name, mean, sd, dims, centred):
    if centred:
        return pm.Normal(name, mean, sd, dims=dims)
    return pm.Deterministic(name, mean + sd * pm.Normal(f"{name}_z", dims=dims), dims=dims)


def hsgp_counts():
    """Weekly negative binomial counts about a Hilbert-space Gaussian process."""
    rng = np.random.default_rng(1)
    years = np.arange(156) / 52
    mean = np.exp(2.5 + 0.7 * np.sin(3 * years) + 0.3 * np.cos(7 * years))
    cases = rng.negative_binomial(8, 8 / (8 + mean))
    with pm.Model(coords={"week": range(156)}) as model:
        intercept = pm.Normal("intercept", 2, 1)
        ell = pm.InverseGamma("ell", mu=0.6, sigma=0.3)
        eta = pm.HalfNormal("eta", 1)
        gp = pm.gp.HSGP(m=[30], c=2.0, cov_func=eta**2 * pm.gp.cov.Matern52(1, ls=ell))
        f = gp.prior("f", X=years[:, None], dims="week")
        alpha = pm.Gamma("alpha", 2, 0.2)
        pm.NegativeBinomial("y", mu=pt.exp(intercept + f), alpha=alpha, observed=cases, dims="week")
    return model


def spline_logistic(as_written=True):
    """Logistic regression on cubic B-splines whose coefficients take a random walk."""
    rng = np.random.default_rng(2)
    age, treated = rng.uniform(20, 80, 600), rng.integers(0, 2, 600)
    y = rng.binomial(1, expit(1.2 * np.sin((age - 20) / 10) - 0.6 * treated))
    knots = np.r_[[20] * 3, np.linspace(20, 80, 18), [80] * 3]
    basis = BSpline.design_matrix(age, knots, 3).toarray()
    with pm.Model() as model:
        tau = pm.HalfNormal("tau", 1)
        if as_written:
            w = pm.GaussianRandomWalk("w", sigma=tau, init_dist=pm.Normal.dist(0, 2), shape=20)
        else:
            z = pm.Normal("z", shape=20)
            w = pm.Deterministic("w", pt.concatenate([2 * z[:1], tau * z[1:]]).cumsum())
        effect = pm.Normal("effect", 0, 1)
        pm.Bernoulli("y", logit_p=pm.math.dot(basis, w) + effect * treated, observed=y)
    return model


def horseshoe_logistic():
    """Logistic regression with a regularised horseshoe, where 3 of 30 predictors matter."""
    rng = np.random.default_rng(3)
    rows, columns = 200, 30
    x = rng.normal(size=(rows, columns))
    y = rng.binomial(1, expit(-0.4 + x[:, [0, 12, 29]] @ [1.5, -1.0, 0.6]))
    with pm.Model(coords={"predictor": range(columns)}) as model:
        tau = pm.HalfStudentT("tau", nu=2, sigma=3 / (columns - 3) * 2 / np.sqrt(rows))
        lam = pm.HalfCauchy("lam", 1, dims="predictor")
        c2 = pm.InverseGamma("c2", 2, 8)
        z = pm.Normal("z", dims="predictor")
        shrunk = lam * pt.sqrt(c2 / (c2 + tau**2 * lam**2))
        beta = pm.Deterministic("beta", z * tau * shrunk, dims="predictor")
        intercept = pm.Normal("intercept", 0, 2.5)
        pm.Bernoulli("y", logit_p=intercept + pt.dot(x, beta), observed=y)
    return model


def dirichlet_forests():
    """Species counts in forests whose shares are Dirichlet with a learnt concentration."""
    rng = np.random.default_rng(4)
    trees = rng.integers(30, 90, 15)
    counts = rng.multinomial(trees, rng.dirichlet(15 * np.array([0.4, 0.25, 0.15, 0.12, 0.08]), 15))
    coords = {"forest": range(15), "species": ["pine", "oak", "beech", "ash", "yew"]}
    with pm.Model(coords=coords) as model:
        share = pm.Dirichlet("share", np.ones(5), dims="species")
        concentration = pm.LogNormal("concentration", 2, 1)
        p = pm.Dirichlet("p", concentration * share, dims=("forest", "species"))
        pm.Multinomial("y", trees, p, observed=counts, dims=("forest", "species"))
    return model


def autoregressive_counts(as_written=True):
    """Poisson counts whose log rate is an AR(1) process with a learnt coefficient."""
    rng = np.random.default_rng(5)
    path = np.zeros(150)
    for t in range(1, 150):
        path[t] = 0.8 * path[t - 1] + rng.normal(0, 0.35)
    y = rng.poisson(np.exp(1.8 + path))
    with pm.Model() as model:
        mu = pm.Normal("mu", 1, 2)
        rho = pm.Uniform("rho", -1, 1)
        sigma = pm.HalfNormal("sigma", 1)
        process = {"rho": [rho], "sigma": sigma, "init_dist": pm.Normal.dist(0, 0.5), "shape": 150}
        if as_written:
            x = pm.AR("x", **process)
        else:
            x = pm.Deterministic("x", pm.Flat("log_rate", shape=150) - mu)
            pm.Potential("prior", pm.logp(pm.AR.dist(**process), x))
        pm.Poisson("y", pm.math.exp(mu + x), observed=y)
    return model


def football(as_written=True):
    """A season's goals from attack and defence strengths that each sum to zero."""
    rng = np.random.default_rng(6)
    host, guest = np.nonzero(1 - np.eye(20))
    scoring, saving = rng.normal(0, 0.25, 20), rng.normal(0, 0.15, 20)
    host_goals = rng.poisson(np.exp(0.35 + scoring[host] - saving[guest]))
    guest_goals = rng.poisson(np.exp(0.1 + scoring[guest] - saving[host]))

    def strength(name):
        sd = pm.HalfNormal(f"sd_{name}", 0.5)
        if as_written:
            return pm.ZeroSumNormal(name, sigma=sd, dims="team")
        return pm.Deterministic(name, sd * pm.ZeroSumNormal(f"{name}_z", dims="team"), dims="team")

    with pm.Model(coords={"team": range(20)}) as model:
        intercept, home = pm.Normal("intercept", 0, 1), pm.Normal("home", 0, 0.5)
        attack, defence = strength("attack"), strength("defence")
        host_rate = pt.exp(intercept + home + attack[host] - defence[guest])
        guest_rate = pt.exp(intercept + attack[guest] - defence[host])
        pm.Poisson("host_goals", host_rate, observed=host_goals)
        pm.Poisson("guest_goals", guest_rate, observed=guest_goals)
    return model


def correlated_poisson():
    """Poisson counts with LKJ-correlated intercepts and slopes for each patient."""
    rng = np.random.default_rng(7)
    patient, time = np.repeat(np.arange(40), 6), np.tile(np.linspace(-1, 1, 6), 40)
    true = rng.multivariate_normal([1.2, -0.3], [[0.36, 0.1], [0.1, 0.12]], 40, method="cholesky")
    y = rng.poisson(np.exp(true[patient, 0] + true[patient, 1] * time))
    with pm.Model(coords={"patient": range(40), "term": ["intercept", "slope"]}) as model:
        chol, corr, sds = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.Deterministic("rho", corr[0, 1])
        pm.Deterministic("sd", sds, dims="term")
        beta = pm.Normal("beta", 0, 2, dims="term")
        z = pm.Normal("z", dims=("term", "patient"))
        u = pm.Deterministic("u", pt.dot(chol, z).T, dims=("patient", "term"))
        eta = beta[0] + u[patient, 0] + (beta[1] + u[patient, 1]) * time
        pm.Poisson("y", pt.exp(eta), observed=y)
    return model


def location_scale(as_written=True):
    """Normal outcomes with group effects in both the mean and the log sd."""
    rng = np.random.default_rng(8)
    group = np.repeat(np.arange(30), rng.integers(5, 16, 30))
    x = rng.normal(size=len(group))
    means, sds = rng.normal(5, 1, 30), np.exp(rng.normal(0, 0.35, 30))
    y = rng.normal(means[group] + 0.5 * x, sds[group])
    with pm.Model(coords={"group": range(30)}) as model:
        mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 2)
        level = pm.Normal("level", mu, tau, dims="group")
        nu, omega = pm.Normal("nu", 0, 1), pm.HalfNormal("omega", 0.5)
        log_sd = effects("log_sd", nu, omega, "group", centred=as_written)
        slope = pm.Normal("slope", 0, 2)
        pm.Normal("y", level[group] + slope * x, pt.exp(log_sd[group]), observed=y)
    return model


def robust_meta_analysis(as_written=True):
    """A meta-analysis with Student-t study effects whose degrees of freedom are learnt."""
    rng = np.random.default_rng(9)
    se = rng.uniform(0.08, 0.4, 30)
    y = rng.normal(0.3 + 0.2 * rng.standard_t(3, 30), se)
    with pm.Model(coords={"study": range(30)}) as model:
        mu, tau = pm.Normal("mu", 0, 1), pm.HalfNormal("tau", 0.5)
        nu = pm.Gamma("nu", 2, 0.1)
        if as_written:
            theta = pm.StudentT("theta", nu=nu, mu=mu, sigma=tau, dims="study")
        else:
            z = pm.StudentT("z", nu=nu, dims="study")
            theta = pm.Deterministic("theta", mu + tau * z, dims="study")
        pm.Normal("y", theta, se, observed=y, dims="study")
    return model


def disease_map(as_written=True):
    """Cases on an 8 by 8 map with a proper CAR prior whose dependence and precision are learnt."""
    rng = np.random.default_rng(10)
    line = np.eye(8, k=1) + np.eye(8, k=-1)
    adjacent = np.kron(line, np.eye(8)) + np.kron(np.eye(8), line)
    neighbours = adjacent.sum(axis=1)
    root = np.linalg.cholesky(3 * (np.diag(neighbours) - 0.9 * adjacent))
    risk = np.linalg.solve(root.T, rng.normal(size=64))
    expected, deprivation = rng.gamma(4, 3, 64), rng.normal(size=64)
    y = rng.poisson(expected * np.exp(0.3 * deprivation + risk))
    with pm.Model(coords={"area": range(64)}) as model:
        slope = pm.Normal("slope", 0, 1)
        alpha, tau = pm.Beta("alpha", 1, 1), pm.Gamma("tau", 2, 0.5)
        if as_written:
            intercept = pm.Normal("intercept", 0, 1)
            phi = pm.CAR("phi", mu=np.zeros(64), W=adjacent, alpha=alpha, tau=tau, dims="area")
        else:
            values, vectors = np.linalg.eigh(adjacent / np.sqrt(np.outer(neighbours, neighbours)))
            shapes = vectors / np.sqrt(neighbours)[:, None]
            sds = 1 / pt.sqrt(tau * (1 - alpha * values))
            # The last shape is constant, so the data see only its sum with the intercept.
            variance = (shapes[0, -1] * sds[-1]) ** 2
            total = pm.Normal("total", 0, pt.sqrt(1 + variance))
            spread = pt.sqrt(variance / (1 + variance))
            intercept = effects("intercept", total / (1 + variance), spread, None, centred=False)
            rest = pt.dot(shapes[:, :-1], sds[:-1] * pm.Normal("z", shape=63))
            phi = pm.Deterministic("phi", total - intercept + rest, dims="area")
        pm.Poisson("y", expected * pt.exp(intercept + slope * deprivation + phi), observed=y)
    return model


MODELS = {
    factory.__name__: factory
    for factory in (
        hsgp_counts,
        spline_logistic,
        horseshoe_logistic,
        dirichlet_forests,
        autoregressive_counts,
        football,
        correlated_poisson,
        location_scale,
        robust_meta_analysis,
        disease_map,
    )
}
