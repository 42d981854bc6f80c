"""Parts of a quantity that draws seldom show, against their closed forms."""

import numpy as np
import pymc as pm
import pytest
from helpers import QUIET, built
from scipy import special, stats

import pplkit as pk

TAIL = stats.norm.sf(4.3)
EXCESS = stats.truncnorm(4.3, np.inf, loc=-4.3)
OUTCOMES = {
    "wide part": (lambda m: pm.NormalMixture("y", [1 - 1e-4, 1e-4], m, [1, 300], observed=0), 10),
    "zeros": (lambda m: pm.ZeroInflatedPoisson("y", 1e-4, 50 + m, observed=0), 0.255),
    "hurdle": (lambda m: pm.HurdleGamma("y", 1e-4, 2 + m, 1, observed=0), 6e-4),
    "censored": (
        lambda m: pm.Censored("y", pm.Normal.dist(m - 4.3), 0, None, observed=0),
        TAIL * EXCESS.moment(2),
    ),
    "heavy part": (
        lambda m: pm.Mixture(
            "y", [0.999, 0.001], [pm.Normal.dist(m), pm.StudentT.dist(1.5, mu=m)], observed=0
        ),
        np.inf,
    ),
}


@pytest.mark.parametrize("kind", OUTCOMES)
def test_the_variance_of_a_prediction(kind):
    declare, variance = OUTCOMES[kind]
    model, _ = built(lambda: declare(pm.Normal("m", 0, 1e-3)))
    assert pk.predictive(pk.fit(model, **QUIET)).std() == pytest.approx(variance**0.5, rel=0.1)


@pytest.fixture(scope="module")
def fit():
    with pm.Model():
        pm.Normal("a")
        pm.Dirichlet("d", np.array([0.01, 1, 1]))
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[0, 1, 0])
        return pk.fit(**QUIET)


def test_rounding_hides_nothing(fit):
    for rounded in (np.floor(abs(fit["a"]) / 4.3), np.rint(fit["a"] / 8.6), abs(fit["a"]) // 4.3):
        assert (1e5 * rounded).std() == pytest.approx(1e5 * (2 * TAIL) ** 0.5, rel=0.1)


def test_a_stop_loss_on_a_count(fit):
    right = stats.nbinom(3, 0.8).expect(lambda y: np.maximum(y - 8, 0) ** 2) ** 0.5
    assert np.maximum(pk.predictive(fit)[0] - 8, 0).std() == pytest.approx(right, rel=0.1)


def test_the_log_of_one_element_that_underflows(fit):
    right = (special.polygamma(1, 0.01) - special.polygamma(1, 2.01)) ** 0.5
    assert np.log(fit["d"][0]).std() == pytest.approx(right, rel=0.1)


def test_no_mean_is_made_up(fit):
    assert np.tan(fit["a"]).mean() == np.inf
    with pytest.raises(pk.NotApplicableError, match="NaN on part of the posterior"):
        np.sqrt(fit["a"]).mean()


def test_numpys_functions_work_or_are_refused(fit):
    assert np.cumsum(fit["d"]).mean() == pytest.approx(np.cumsum([0.01, 1, 1]) / 2.01, abs=0.005)
    assert np.where(fit["a"] > 0, fit["a"], 0).mean() == pytest.approx(stats.norm.pdf(0), abs=0.01)
    for refused in (np.mean, lambda x: divmod(x, 2)):
        with pytest.raises(pk.InputError):
            refused(fit["a"])


def test_a_trusted_approximation_warns_of_a_tail_that_it_cannot_refine():
    found = pk.advi(built(lambda: pm.Normal("u", shape=3))[0], **QUIET)
    with pytest.warns(pk.UntrustedFitWarning, match="hangs on a few draws"):
        np.exp(2.5 * found["u"][0]).std()
