"""More models that are easy to get wrong, in the form of those in `traps`.

Each answer is worked out in NumPy, by a formula or on a grid, without PyMC or pplkit.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import special, stats
from traps import Refusal, linear_gaussian, of, on_grid

AWKWARD = []


def awkward(declare):
    AWKWARD.append(declare)
    return declare


def on_mesh(log_density, count=300, **ranges):
    """Means and sds by the midpoint rule in several dimensions."""
    axes = [low + (np.arange(count) + 0.5) * (high - low) / count for low, high in ranges.values()]
    mesh = np.meshgrid(*axes, indexing="ij")
    weights = special.softmax(log_density(*mesh))
    means = [(weights * x).sum() for x in mesh]
    return {
        k: (m, np.sqrt((weights * (x - m) ** 2).sum()))
        for k, m, x in zip(ranges, means, mesh, strict=True)
    }


def over_effects(log_likelihood, mu, sigma):
    """The log likelihood of groups with Normal(mu, sigma) effects, each integrated out."""
    z = np.linspace(-6, 6, 121)
    effects = (mu[..., None] + sigma[..., None] * z)[..., None]
    return special.logsumexp(log_likelihood(effects) - z[:, None] ** 2 / 2, axis=-2).sum(-1)


@awkward
def hierarchical_poisson():
    y = np.array([2, 9, 4, 0, 14, 6, 3, 7, 1, 11, 5, 5])
    mu, sigma = pm.Normal("mu", 0, 3), pm.HalfNormal("sigma", 1)
    pm.Poisson("y", pt.exp(pm.Normal("a", mu, sigma, shape=12)), observed=y)
    return on_mesh(
        lambda m, s: over_effects(lambda a: y * a - np.exp(a), m, s) - m**2 / 18 - s**2 / 2,
        70,
        mu=(-0.5, 3.2),
        sigma=(0, 3),
    )


@awkward
def hierarchical_logistic_with_little_spread():
    y = np.array([5, 7, 6, 4, 8, 6, 5, 7, 9, 6])
    mu, sigma = pm.Normal("mu", 0, 2), pm.HalfNormal("sigma", 1)
    pm.Binomial("y", 20, logit_p=mu + sigma * pm.Normal("z", shape=10), observed=y)
    return on_mesh(
        lambda m, s: (
            over_effects(lambda a: y * a - 20 * np.logaddexp(0, a), m, s) - m**2 / 8 - s**2 / 2
        ),
        70,
        mu=(-2.2, 0.5),
        sigma=(0, 1.8),
    )


@awkward
def beta_binomial_hierarchy():
    y = np.array([1, 3, 0, 5, 2, 2, 7, 1])
    mean, size = pm.Beta("mean", 2, 2), pm.Gamma("size", 3, 0.3)
    pm.Binomial("y", 12, pm.Beta("p", mean * size, (1 - mean) * size, shape=8), observed=y)

    def log_density(m, k):
        groups = stats.betabinom.logpmf(y, 12, (m * k)[..., None], ((1 - m) * k)[..., None]).sum(-1)
        return groups + np.log(m * (1 - m)) + 2 * np.log(k) - 0.3 * k

    return on_mesh(log_density, mean=(0, 1), size=(0, 70))


@awkward
def four_variance_components():
    """Two independent hierarchies: more scales than quadrature takes."""
    rng, truth = np.random.default_rng(1), {}
    for k in "12":
        y = rng.normal(rng.normal(0, 0.7, (7, 1)), 1, (7, 4))
        between, within = pm.HalfNormal(f"between{k}"), pm.HalfNormal(f"within{k}")
        pm.Normal(f"y{k}", pm.Normal(f"a{k}", 0, between, shape=(7, 1)), within, observed=y)

        def log_density(b, w, y=y):
            total = b**2 + w**2 / 4
            inside = ((y - y.mean(1, keepdims=True)) ** 2).sum() / w**2 + 42 * np.log(w)
            return -(inside + (y.mean(1) ** 2).sum() / total + 7 * np.log(total) + b**2 + w**2) / 2

        truth |= on_mesh(log_density, **{f"between{k}": (0, 3.5), f"within{k}": (0.2, 2.5)})
    return truth


@awkward
def latent_autoregression_by_scan():
    y = np.random.default_rng(2).normal(size=40).cumsum() / 2
    shocks = pm.Normal("shocks", shape=40)
    states = pytensor.scan(
        lambda e, x: 0.8 * x + e,
        sequences=[shocks],
        outputs_info=[pt.zeros(())],
        return_updates=False,
    )
    pm.Normal("y", states, 0.5, observed=y)
    lags = np.subtract.outer(np.arange(40), np.arange(40))
    return {"shocks": linear_gaussian(np.tril(0.8 ** np.abs(lags)), y, 1, 0.5)}


@awkward
def moving_average_by_scan():
    noise = np.random.default_rng(3).normal(size=81)
    y = noise[1:] + 0.6 * noise[:-1]
    theta, sigma = pm.Uniform("theta", -1, 1), pm.HalfNormal("sigma", 2)
    errors = pytensor.scan(
        lambda seen, e, t: seen - t * e,
        sequences=[pt.as_tensor(y)],
        outputs_info=[pt.zeros(())],
        non_sequences=[theta],
        return_updates=False,
    )
    pm.Potential("likelihood", pm.logp(pm.Normal.dist(0, sigma), errors))

    def log_density(t, s):
        error, total = 0, 0
        for seen in y:
            error = seen - t * error
            total = total + error**2
        return -total / (2 * s**2) - 80 * np.log(s) - s**2 / 8

    return on_mesh(log_density, theta=(-1, 1), sigma=(0.5, 2))


@awkward
def random_walk_with_unknown_step():
    rng = np.random.default_rng(4)
    y = rng.normal(rng.normal(0, 0.6, 30).cumsum(), 0.5)
    step = pm.HalfNormal("step", 1)
    walk = pm.GaussianRandomWalk("walk", sigma=step, init_dist=pm.Normal.dist(0, 1), steps=29)
    pm.Normal("y", walk, 0.5, observed=y)
    shared = np.minimum.outer(np.arange(30), np.arange(30))
    likelihood = np.vectorize(
        lambda s: stats.multivariate_normal(cov=1 + s**2 * shared + np.eye(30) / 4).logpdf(y)
    )
    return on_mesh(lambda s: likelihood(s) - s**2 / 2, step=(0, 2))


@awkward
def lkj_prior_alone():
    _, corr, sds = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Gamma.dist(4, 2))
    pm.Deterministic("r", corr[[0, 0, 1], [1, 2, 2]])
    pm.Deterministic("sds", sds)
    return {"r": (0, 6**-0.5), "sds": (2, 1)}


@awkward
def lkj_with_data():
    y = np.random.default_rng(5).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 12)
    chol, corr, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.LogNormal.dist(0, 0.4))
    pm.Deterministic("r", corr[0, 1])
    pm.MvNormal("y", np.zeros(2), chol=chol, observed=y)
    s = y.T @ y

    def log_density(r, a, b):
        form = (
            s[0, 0] * np.exp(-2 * a) - 2 * r * s[0, 1] * np.exp(-a - b) + s[1, 1] * np.exp(-2 * b)
        ) / (1 - r**2)
        return -form / 2 - 12 * (a + b) - 5 * np.log(1 - r**2) - (a**2 + b**2) / 0.32

    return {"r": on_mesh(log_density, 90, r=(-1, 1), a=(-1.3, 1.3), b=(-1.3, 1.3))["r"]}


@awkward
def lasso():
    y = np.array([0, 0.3, -0.8, 1.5, -3, 0.1, 2.2, -0.4])
    pm.Normal("y", pm.Laplace("b", 0, 0.5, shape=8), 1, observed=y)
    return {
        "b": tuple(
            np.transpose([on_grid(lambda b, v=v: -2 * abs(b) - (b - v) ** 2 / 2, -8, 8) for v in y])
        )
    }


@awkward
def median_regression():
    x = np.linspace(0, 3, 15)
    y = 1 + x + np.random.default_rng(6).laplace(size=15)
    pm.Laplace("y", pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x, 1, observed=y)
    return on_mesh(
        lambda a, b: -np.abs(y - a[..., None] - b[..., None] * x).sum(-1) - (a**2 + b**2) / 50,
        a=(-5, 7),
        b=(-3, 5),
    )


@awkward
def upper_bound_of_a_uniform():
    pm.Uniform("y", 0, pm.Exponential("top", 0.01), observed=[310.0, 120, 480, 75, 260])
    return {"top": on_grid(lambda t: -5 * np.log(t) - t / 100, 480, 4000)}


@awkward
def both_bounds_of_a_uniform():
    y = np.array([2.1, 3.4, 2.8, 4.9, 3.9, 2.5])
    pm.Uniform("y", pm.Normal("low", 0, 3), pm.Normal("high", 5, 3), observed=y)
    return on_mesh(
        lambda a, b: -6 * np.log(b - a) - (a**2 + (b - 5) ** 2) / 18,
        600,
        low=(-9, 2.1),
        high=(4.9, 16),
    )


@awkward
def many_upper_bounds():
    y = np.random.default_rng(7).uniform(0, np.arange(1, 7), (8, 6))
    pm.Uniform("y", 0, pm.Pareto("top", 2, 0.1, shape=6), observed=y)
    return {"top": of(stats.pareto(10, scale=y.max(0)))}


@awkward
def bound_set_by_another_variable():
    top = pm.Uniform("top", 0, 4)
    pm.Normal("y", pm.Uniform("x", 0, top), 0.7, observed=1.0)
    found = on_mesh(lambda t, share: -((t * share - 1) ** 2) / 0.98, top=(0, 4), share=(0, 1))
    return {"top": found["top"]}


@awkward
def diagonal_wall():
    x = pm.Normal("x", shape=2, initval=np.array([0.0, 1.0]))
    pm.Potential("order", pt.switch(x[0] < x[1], 0, -np.inf))
    return {"x": (np.array([-1, 1]) / np.sqrt(np.pi), np.sqrt(1 - 1 / np.pi))}


def _two_clouds(dim, share, gap, width):
    clouds = [
        pm.MvNormal.dist(np.zeros(dim), np.eye(dim)),
        pm.MvNormal.dist(np.full(dim, gap), width**2 * np.eye(dim)),
    ]
    pm.Mixture("x", [1 - share, share], clouds)
    return {
        "x": (share * gap, np.sqrt(1 - share + share * width**2 + share * (1 - share) * gap**2))
    }


@awkward
def unequal_modes_in_ten_dimensions():
    return _two_clouds(10, 0.25, 6.0, 0.5)


@awkward
def slight_far_mode_in_five_dimensions():
    return _two_clouds(5, 0.01, 40.0, 1.0)


@awkward
def narrow_far_mode():
    pm.NormalMixture("x", [0.8, 0.2], [0, 60], [1, 0.02])
    return {"x": (12, np.sqrt(0.8 + 0.2 * 0.02**2 + 0.16 * 3600))}


@awkward
def sixteen_modes():
    pm.Normal("y", pm.Normal("x", 0.3, 2, shape=4) ** 2, 0.3, observed=np.full(4, 3.0))
    return {"x": on_grid(lambda x: -((x - 0.3) ** 2) / 8 - (3 - x**2) ** 2 / 0.18, -4, 4)}


@awkward
def sign_of_a_factor():
    """Thirty coordinates that flip together."""
    scale = pm.Normal("scale", 0.4, 1)
    y = np.random.default_rng(8).normal(0, 3, 30)
    pm.Normal("y", scale * pm.Normal("f", shape=30), 1, observed=y)
    return {
        "scale": on_grid(
            lambda s: -((s - 0.4) ** 2) / 2 - 15 * np.log1p(s**2) - y @ y / (2 + 2 * s**2), -8, 8
        )
    }


@awkward
def unknown_frequency():
    t = np.random.default_rng(9).uniform(0, 10, 7)
    y = np.sin(7.3 * t) + np.random.default_rng(9).normal(0, 0.6, 7)
    pm.Normal("y", pt.sin(pm.Uniform("w", 0, 12) * t), 0.6, observed=y)
    return {"w": on_grid(lambda w: -((y - np.sin(w[:, None] * t)) ** 2).sum(1) / 0.72, 0, 12)}


@awkward
def label_switching():
    y = np.random.default_rng(10).normal(np.repeat([-3, 3], 15), 1)
    mu = pm.Normal("mu", 0, 5, shape=2)
    pm.Normal("y", mu[pm.Bernoulli("z", 0.5, shape=30)], 1, observed=y)

    def log_density(a, b):
        return (
            np.logaddexp(-((y - a[..., None]) ** 2) / 2, -((y - b[..., None]) ** 2) / 2).sum(-1)
            - (a**2 + b**2) / 50
        )

    return {"mu": on_mesh(log_density, a=(-6, 6), b=(-6, 6))["a"]}


@awkward
def far_modes_chosen_by_a_label():
    z = pm.Bernoulli("z", 0.3)
    pm.Normal("y", pm.StudentT("m", 5, sigma=30) + 50 * z, 0.01, observed=20.0)
    p = special.expit(np.log(0.3 / 0.7) + stats.t.logpdf(-1, 5) - stats.t.logpdf(2 / 3, 5))
    return {"z": of(stats.bernoulli(p)), "m": (20 - 50 * p, 50 * np.sqrt(p * (1 - p)))}


@awkward
def unknown_number_of_trials():
    y = np.array([16, 18, 22, 25, 27])
    pm.Binomial("y", pm.Poisson("n", 60), pm.Beta("p", 2, 2), observed=y)
    return {
        "n": on_mesh(
            lambda n, p: (
                stats.binom.logpmf(y, n[..., None].round(), p[..., None]).sum(-1)
                + stats.poisson.logpmf(n.round(), 60)
                + np.log(p * (1 - p))
            ),
            200,
            n=(0.5, 200.5),
            p=(0, 1),
        )["n"]
    }


@awkward
def hidden_markov_chain():
    y = np.random.default_rng(11).normal(np.repeat([0, 1.5, 0], 10), 1)
    z = pm.Bernoulli("z", 0.5, shape=30)
    pm.Potential("sticky", 1.5 * pt.eq(z[1:], z[:-1]))
    pm.Normal("y", 1.5 * z, 1, observed=y)
    pm.Deterministic("total", z.sum())
    counts = np.zeros((2, 31))
    counts[:, 0] = 1
    for seen in y:
        counts = np.exp(1.5 * np.eye(2)) @ counts * stats.norm.pdf(seen, [[0], [1.5]])
        counts[1] = np.roll(counts[1], 1)
    return {"total": of(stats.rv_discrete(values=(range(31), counts.sum(0) / counts.sum()))())}


@awkward
def banana():
    x = pm.Normal("x", shape=2)
    pm.Normal("bent", x**2, 0.3)
    return {"bent": (1, np.sqrt(2.09))}


@awkward
def tiny_units():
    y = np.array([3.1, 2.7, 3.6, 2.9, 3.3, 2.5]) * 1e-9
    pm.StudentT("y", 4, mu=pm.Normal("m", 0, 1e-8), sigma=pm.HalfNormal("s", 1e-9), observed=y)
    return on_mesh(
        lambda m, s: (
            stats.t.logpdf(y, 4, m[..., None], s[..., None]).sum(-1) - m**2 / 2e-16 - s**2 / 2e-18
        ),
        500,
        m=(-1e-9, 7e-9),
        s=(0, 4e-9),
    )


@awkward
def separation_with_a_proper_prior():
    x = np.linspace(-2, 2, 20)
    pm.Bernoulli("y", logit_p=pm.Normal("slope", 0, 50) * x, observed=x > 0)
    return {
        "slope": on_grid(
            lambda b: special.log_expit(b[:, None] * abs(x)).sum(1) - b**2 / 5000, -5, 400
        )
    }


@awkward
def log_uniform_group_scale():
    scale = pm.HalfFlat("scale")
    pm.Potential("jeffreys", -pt.log(scale))
    pm.Normal("y", pm.Normal("a", 0, scale, shape=8), 1, observed=np.arange(8.0) - 3)
    return Refusal("scale")


@awkward
def flat_scale_with_two_points():
    pm.Normal("y", pm.Flat("m"), pm.HalfFlat("s"), observed=[1.0, 2.0])
    return Refusal("s")


@awkward
def identical_observations():
    pm.Normal("y", pm.Normal("m", 0, 5), pm.HalfNormal("s"), observed=[1.5] * 4)
    return Refusal("s")


@awkward
def product_of_flat_variables():
    pm.Normal("y", pm.Flat("a") * pm.Flat("b"), 1, observed=[2.0, 3.0])
    return Refusal("a")


@awkward
def flat_mean_of_a_component():
    pm.NormalMixture("y", [0.5, 0.5], pt.stack([0.0, pm.Flat("far")]), 1, observed=[0.1, 4.0, 5.0])
    return Refusal("far")


@awkward
def category_with_no_successes():
    design = np.column_stack([np.ones(12), np.repeat([0, 1, 0], 4), np.repeat([0, 0, 1], 4)])
    pm.Bernoulli(
        "y", logit_p=design @ pm.Flat("b", shape=3), observed=[0, 0, 0, 0, 1, 0, 1, 0, 1, 1, 0, 1]
    )
    return Refusal("b")


@awkward
def collinear_flat_coefficients():
    x = np.random.default_rng(12).normal(size=(30, 4))
    design = np.column_stack([x, x[:, 0] - 2 * x[:, 1]])
    pm.Poisson("y", pt.exp(design @ pm.Flat("b", shape=5)), observed=np.arange(30) % 4)
    return Refusal("b")


@awkward
def flat_degrees_of_freedom():
    pm.StudentT("y", pm.HalfFlat("nu"), observed=[0.3, -1.2, 4.0, 0.8])
    return Refusal("nu")


@awkward
def unused_flat_variable():
    pm.Flat("spare", shape=2)
    pm.Normal("y", pm.Normal("m"), 1, observed=1.0)
    return Refusal("spare")


@awkward
def spike_and_slab():
    parts = [pm.MvNormal.dist(np.zeros(6), variance * np.eye(6)) for variance in (1e-4, 1)]
    pm.Mixture("x", [0.5, 0.5], parts)
    return {"x": (0, np.sqrt(0.50005))}


@awkward
def rare_wide_component():
    pm.NormalMixture("x", [0.999, 0.001], [0, 0], [1, 100])
    return {"x": (0, np.sqrt(10.999))}


@awkward
def rare_label_that_widens_everything():
    pm.StudentT("x", 30, sigma=pt.switch(pm.Bernoulli("z", 0.02), 100, 1), shape=8)
    return {"x": (0, np.sqrt(200.98 * 30 / 28))}


@awkward
def counts_with_an_empty_gap():
    pm.Mixture("n", [0.5, 0.5], pm.Poisson.dist([5, 5000]))
    return {"n": (2502.5, np.sqrt(2502.5 + 2497.5**2))}


@awkward
def inflated_zero_far_from_the_rest():
    pm.ZeroInflatedPoisson("n", 0.9, 5000)
    return {"n": (4500, np.sqrt(4500 + 0.09 * 5000**2))}


@awkward
def support_in_two_pieces():
    pieces = [pm.Uniform.dist(0, 1), pm.Uniform.dist(100, 101)]
    pm.Mixture("x", [0.5, 0.5], pieces, initval=0.5, default_transform=None)
    return {"x": (50.5, np.sqrt(2500 + 1 / 12))}


@awkward
def division_of_whole_numbers():
    pm.Deterministic("whole", pt.floor(pm.DiscreteUniform("z", 48, 49) / 49))
    return {"whole": (0.5, 0.5)}


@awkward
def division_with_no_pole():
    x, w = pm.Normal("x"), pm.Normal("w")
    pm.Deterministic("angle", pt.arctan(w / x))
    return {"angle": of(stats.uniform(-np.pi / 2, np.pi))}


@awkward
def wide_plateau():
    pm.Laplace("y", pm.Flat("x"), 1, observed=[-1e6, 1e6])
    return {"x": of(stats.uniform(-1e6, 2e6))}


@awkward
def flat_prior_with_a_distant_wall():
    pm.Potential("wall", pt.switch(pm.HalfFlat("x") < 1e9, 0, -np.inf))
    return {"x": of(stats.uniform(0, 1e9))}


@awkward
def direction():
    kappa = pm.HalfNormal("kappa", 3)
    y = np.array([2.9, -3.0, 2.5, 3.1, -2.6])
    pm.VonMises("y", pm.VonMises("mu", 3, 1), kappa, observed=y)

    def log_density(m, k):
        return (
            k * np.cos(y - m[..., None]).sum(-1)
            - 5 * np.log(special.i0(k))
            + np.cos(m - 3)
            - k**2 / 18
        )

    return on_mesh(log_density, 600, mu=(-np.pi, np.pi), kappa=(0, 16))


@awkward
def spike_within_a_mode():
    pm.NormalMixture("x", [0.5, 0.5], [0, 0.5], [1, 1e-5])
    return {"x": (0.25, 0.75)}
