import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import QUIET, SCHOOLS, built, eight_schools
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import pplkit as pk
from pplkit.testing import assert_matches

PROBABILITIES = np.array([0.001, 0.05, 0.5, 0.9, 0.999])


def assert_same_law(marginal, law, tolerance=1e-8):
    x = law.ppf(PROBABILITIES)
    np.testing.assert_allclose(marginal.cdf(x), PROBABILITIES, atol=tolerance)
    np.testing.assert_allclose(marginal.pdf(x), law.pdf(x), rtol=1e4 * tolerance)
    np.testing.assert_allclose(law.cdf(marginal.ppf(PROBABILITIES)), PROBABILITIES, atol=tolerance)
    if np.isfinite(law.std()):
        np.testing.assert_allclose(
            [marginal.mean(), marginal.std()], [law.mean(), law.std()], atol=tolerance * law.std()
        )


@pytest.mark.parametrize(
    ("declare", "law"),
    [
        (lambda: pm.Weibull("x", 0.7, 1e5), stats.weibull_min(0.7, scale=1e5)),
        (lambda: pm.StudentT("x", 3, mu=170, sigma=0.01), stats.t(3, 170, 0.01)),
        (lambda: pm.Cauchy("x", -5, 2), stats.cauchy(-5, 2)),
        (lambda: pm.TruncatedNormal("x", 0, 1, upper=-2), stats.truncnorm(-np.inf, -2)),
        (lambda: pm.Uniform("x", -3, 5), stats.uniform(-3, 8)),
        (
            lambda: pm.Potential(
                "p", pt.switch(pm.Normal("x", initval=2) > 1, -stats.norm.logsf(1), -np.inf)
            ),
            stats.truncnorm(1, np.inf),
        ),
        (
            lambda: pm.Potential(
                "p", pt.switch(pm.Normal("x", initval=-2) < -1, -stats.norm.logsf(1), -np.inf)
            ),
            stats.truncnorm(-np.inf, -1),
        ),
    ],
)
def test_one_dimension_to_eight_digits(declare, law):
    fit = pk.exact(built(declare)[0], **QUIET)
    assert_same_law(fit["x"], law)
    assert abs(fit.log_evidence) < 1e-8
    assert fit.evidence.error < 1e-8
    assert_matches(fit.idata, law, false_alarm=1e-4)


@given(st.floats(-0.999, 0.999), st.integers(-5, 5))
def test_two_correlated_dimensions_to_eight_digits(rho, power):
    sd = np.array([10.0**power, 3])
    model, _ = built(
        lambda: pm.MvStudentT("x", nu=6, mu=40 * sd, scale=np.outer(sd, sd) * [[1, rho], [rho, 1]])
    )
    fit = pk.exact(model, **QUIET)
    for i in (0, 1):
        assert_same_law(fit["x"][i], stats.t(6, 40 * sd[i], sd[i]))
    assert abs(fit.log_evidence) < 1e-8


def test_three_dimensions_are_within_their_error_estimate():
    fit = pk.exact(built(lambda: pm.Weibull("x", [1.5, 2, 4], 2))[0], **QUIET)
    assert abs(fit.log_evidence) <= fit.evidence.error < 0.01
    assert_matches(fit, stats.weibull_min([1.5, 2, 4], scale=2))


def test_a_gap_in_the_support():
    model, _ = built(
        lambda: pm.Potential("p", pt.switch(abs(pm.Normal("x", initval=2)) > 1, 0, -np.inf))
    )
    fit = pk.exact(model, **QUIET)
    assert fit.log_evidence == pytest.approx(np.log(2 * stats.norm.sf(1)), abs=1e-4)
    assert fit["x"].cdf(0) == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(
    ("declare", "law"),
    [
        (lambda: pm.Poisson("k", 1e6), stats.poisson(1e6)),
        (lambda: pm.Geometric("k", 0.001), stats.geom(0.001)),
        (
            lambda: pm.Binomial("y", pm.Poisson("k", 30, initval=9), 0.2, observed=5),
            stats.poisson(24, loc=5),
        ),
        (lambda: pm.Poisson("k", pm.Gamma("rate", 3, 0.5)), stats.nbinom(3, 1 / 3)),
        (lambda: pm.Bernoulli("k", [0.2, 0.7, 0.5]), stats.bernoulli([0.2, 0.7, 0.5])),
    ],
)
def test_summation(declare, law):
    fit = pk.exact(built(declare)[0], **QUIET)
    assert_matches(fit, law, "k")
    np.testing.assert_allclose(fit["k"].pmf(law.median()), law.pmf(law.median()), rtol=1e-7)
    assert fit.idata["posterior"]["k"].dtype.kind == "i"


@pytest.mark.parametrize("centred", [True, False])
def test_eight_schools_has_a_marginal_for_every_effect(centred):
    y, se = SCHOOLS

    def given_tau(tau):
        prior = 25 + tau**2 * np.eye(8)
        gain = np.linalg.solve(prior + np.diag(se**2), prior)
        mean, sd = y @ gain, np.sqrt(np.diag(prior - prior @ gain))
        weight = stats.multivariate_normal(cov=prior + np.diag(se**2)).pdf(
            y
        ) * stats.halfcauchy.pdf(tau, scale=5)
        return weight * np.r_[1, mean, special.ndtr((10 - mean) / sd)]

    mass, *rest = integrate.quad_vec(given_tau, 0, 2000, epsabs=0, epsrel=1e-9, points=[5, 50])[0]
    fit = pk.exact(eight_schools(centred), **QUIET)
    np.testing.assert_allclose(
        np.r_[fit["theta"].mean(), fit["theta"].cdf(10)], np.array(rest) / mass, rtol=1e-5
    )
    assert fit.log_evidence == pytest.approx(np.log(mass), abs=1e-5)
    np.testing.assert_allclose(fit["theta"].cdf(fit["theta"].ppf(0.9)), 0.9)


def test_regression_with_a_flat_prior_gives_the_classical_intervals():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(20), rng.normal(2000, 5, 20), rng.normal(size=20)])
    y = rng.normal(x @ [3, 0.1, 1])
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Flat("b", shape=3), pt.exp(pm.Flat("log_sigma")), observed=y)
    estimate, (squares,), *_ = np.linalg.lstsq(x, y)
    assert_matches(
        pk.exact(model, **QUIET),
        stats.t(17, estimate, np.sqrt(squares / 17 * np.diag(np.linalg.inv(x.T @ x)))),
        "b",
    )


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: pm.Logistic("x", shape=4), "4 dimensions"),
        (lambda: pm.Bernoulli("x", 0.5, shape=40), "combinations"),
    ],
)
def test_limits(declare, cause):
    with pytest.raises(pk.TooLargeError, match=cause):
        pk.exact(built(declare)[0])


def test_a_long_tailed_deterministic_is_analytic_or_refined():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2.5, shape=2)
        pm.Deterministic("odds", pt.exp(x))
        pm.Deterministic("rare", x[0] > 9)
        fit = pk.exact(model, **QUIET)
        assert fit.trusted
        assert_matches(fit, stats.lognorm(2.5), "odds")
        pm.Deterministic("total", pt.exp(x).sum())
        sd = pk.exact(model, **QUIET)["total"].std()
        assert sd == pytest.approx(2**0.5 * stats.lognorm(2.5).std(), rel=0.1)


def test_a_variance_that_converges_too_slowly_for_floats_is_not_trusted():
    assert not pk.exact(built(lambda: pm.Pareto("x", 2.005, 1))[0], **QUIET).trusted


@pytest.mark.parametrize("unknown_scale", [False, True])
def test_distant_modes_of_a_whole_number_are_all_summed(unknown_scale):
    y = np.array([2_000_100.0, 500_000_000, 800_000_000])
    with pm.Model():
        n = pm.DiscreteUniform("n", 0, 10**9)
        sd = pm.LogNormal("sd", 2, 0.1) if unknown_scale else 20
        pm.Potential("near", pm.logp(pm.NormalMixture.dist([0.2, 0.3, 0.5], y, sd), n))
        found = pk.exact(**QUIET)["n"]
    np.testing.assert_allclose(found.cdf(y + 1000), [0.2, 0.5, 1], atol=1e-6)
