import numpy as np
import pymc as pm
import pytest
from helpers import QUIET, built
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import pplkit as pk
from pplkit import models


@pytest.mark.parametrize(
    ("method", "how"),
    [
        (pk.exact, "closed form"),
        (pk.laplace, "closed form"),
        (pk.gibbs, "bridge sampling"),
        (pk.nuts, "bridge sampling"),
    ],
)
def test_evidence_from_any_fit(method, how):
    found = pk.evidence(method(models.normal_gamma(), **QUIET))
    assert found.method == how
    assert found.error < 0.02
    assert abs(found.value - models.normal_gamma_exact().log_evidence) < 4 * found.error + 1e-10


def test_evidence_by_importance_sampling():
    model, _ = built(lambda: pm.Logistic("x", np.arange(5), 2))
    found = pk.evidence(pk.advi(model, **QUIET))
    assert found.method == "importance sampling"
    assert abs(found.value) < 4 * found.error < 0.05


def test_bridge_sampling_error_is_the_spread_over_seeds():
    model, right = models.poisson_gamma(), models.poisson_gamma_exact().log_evidence
    found = [pk.evidence(pk.gibbs(model, random_seed=seed), random_seed=seed) for seed in range(40)]
    assert stats.kstest([(e.value - right) / e.error for e in found], "norm").pvalue > 0.001


def coin(a, y=(1, 1, 1, 0, 1, 1)):
    return built(lambda: pm.Bernoulli("y", pm.Beta("p", a, a), observed=y))[0]


def test_bayes_factor():
    right = special.betaln(6, 2) - (special.betaln(25, 21) - special.betaln(20, 20))
    found = pk.bayes_factor(pk.fit(coin(1)), pk.gibbs(coin(20), **QUIET))
    assert abs(found.log_value - right) < 4 * found.error
    assert "first model" in repr(found)


def test_an_ordered_prior_is_normalised():
    ordered = pm.distributions.transforms.ordered
    pair = [
        built(
            lambda t=t: pm.Normal(
                "y", pm.Normal("x", shape=2, transform=t, initval=[0, 1]).sum(), observed=1
            )
        )[0]
        for t in ([ordered, pm.util.UNSET])
    ]
    assert pk.bayes_factor(*map(pk.fit, pair)).value == pytest.approx(1)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: models.bernoulli_logit([1, 1, 1, 0, 1, 1]), "beta has an improper prior"),
        (lambda: models.bernoulli_haldane([1, 1, 1, 0, 1, 1]), "Potential haldane"),
        (lambda: coin(1, [1, 1, 1, 0, 1, 0]), "different data"),
        (lambda: models.normal_normal([1, 1, 1, 0, 1, 1]), "discrete"),
    ],
)
def test_bayes_factor_refusals(other, cause):
    with pytest.raises(pk.InputError, match=cause):
        pk.bayes_factor(pk.fit(coin(1)), pk.fit(other()))


@given(
    st.sampled_from(
        ["Normal", "Laplace", "Logistic", "LogNormal", "Gamma", "InverseGamma", "Weibull", "Beta"]
    ),
    st.sampled_from(["mean", "median"]),
    st.sampled_from([("above", 0.45), ("below", 0.2)]),
    st.sampled_from([1e-4, 0.01, 0.1]),
    st.integers(-6, 6),
)
def test_elicited_priors_meet_both_conditions(family, kind, tail, probability, power):
    unit = 1 if family == "Beta" else 10.0**power
    prior = pk.elicit(
        family, **{kind: 0.3 * unit, tail[0]: tail[1] * unit}, probability=probability
    )
    with pm.Model():  # PyMC's own cdf is the judge
        x = prior.to_pymc("x")
    below = np.exp(pm.logcdf(x, np.array([0.3, tail[1]]) * unit).eval(mode="FAST_COMPILE"))
    assert (1 - below[1] if tail[0] == "above" else below[1]) == pytest.approx(
        probability, rel=1e-5
    )
    assert (
        below[0] == pytest.approx(0.5)
        if kind == "median"
        else prior.mean() == pytest.approx(0.3 * unit)
    )


@pytest.mark.parametrize(
    ("family", "beliefs", "cause"),
    [
        ("Normal", {"mean": 2, "above": 3, "probability": 0.6}, "No Normal"),
        ("Gamma", {"mean": 1, "above": 100, "probability": 0.05}, "No Gamma"),
        ("Cauchy", {"mean": 0, "above": 3, "probability": 0.1}, "give a median"),
        (pm.Beta, {"mean": 2, "above": 3, "probability": 0.1}, r"lie in \(0, 1\)"),
        ("Normal", {"mean": 2, "median": 2, "above": 3, "probability": 0.1}, "exactly one"),
        ("Normal", {"mean": 2, "above": 3, "probability": 1}, "between 0 and 1"),
        ("Zipf", {"mean": 2, "above": 3, "probability": 0.1}, "Choose from"),
    ],
)
def test_impossible_beliefs_are_refused(family, beliefs, cause):
    with pytest.raises(pk.InputError, match=cause):
        pk.elicit(family, **beliefs)


@pytest.mark.parametrize(
    "unused",
    [
        lambda: pm.CAR("w", np.zeros(3), np.eye(3, k=1) + np.eye(3, k=-1), alpha=0.5, tau=2.0),
        lambda: pm.CustomDist("w", logp=lambda x: -(x**4)),
        lambda: pm.LKJCholeskyCov("w", 2, 2, pm.Gamma.dist(9, 3), compute_corr=False),
    ],
)
def test_a_priors_missing_constant_is_supplied(unused):
    def fit(extra):
        with pm.Model():
            extra()
            pm.Normal("y", pm.Normal("m"), 1, observed=[1.0, 2])
            return pk.fit(**QUIET)

    found = pk.bayes_factor(fit(unused), fit(lambda: None))
    assert abs(found.log_value) < 1e-6 + 4 * found.error < 0.1


@pytest.mark.parametrize("family", ["Normal", "Cauchy", "LogNormal", "Gamma", "Weibull", "Beta"])
def test_an_interval_is_elicited_with_equal_tails(family):
    prior = pk.elicit(family, interval=(0.1, 0.6), probability=0.9)
    np.testing.assert_allclose(prior.cdf(np.array([0.1, 0.6])), [0.05, 0.95], rtol=1e-6)


def test_a_bayes_factor_against_a_point(tmp_path):
    with pm.Model():
        pm.Binomial("y", 4, pm.Beta("p", 2, 2), observed=3)
        free = pk.fit(**QUIET)
    with pm.Model():
        pm.Binomial("y", 4, 0.5, observed=3)
        point = pk.load(pk.fit(**QUIET).save(tmp_path / "point.nc"))
    assert not list(point)
    assert pk.bayes_factor(free, point).value == pytest.approx(32 / 35)
