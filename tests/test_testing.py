import arviz as az
import numpy as np
import pytest
from helpers import QUIET, correlated
from scipy import signal, stats

import pplkit as pk
from pplkit import models
from pplkit.testing import assert_matches, assert_trusted


def tree(draws):
    return az.from_dict({"posterior": {"x": draws}})


def test_false_alarms_are_no_more_than_stated_on_autocorrelated_draws():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(150):
        chains = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(4, 1100)))[:, 100:]
        try:
            assert_matches(tree(chains), stats.norm(), false_alarm=0.05)
        except AssertionError:
            alarms += 1
    assert alarms <= stats.binom(150, 0.05).ppf(0.999)


@pytest.mark.parametrize(
    ("law", "statistic"),
    [
        (stats.norm(0.1), "mean"),
        (stats.norm(0, 1.08), "sd"),
        (stats.uniform(-(3**0.5), 12**0.5), "cdf"),
    ],
)
def test_a_wrong_answer_fails_and_shows_the_numbers(law, statistic):
    with pytest.raises(AssertionError, match=rf"x\s+{statistic}.*\d\.\d+"):
        assert_matches(tree(np.random.default_rng(0).normal(size=(4, 2500))), law)


def test_analytic_fits_get_no_monte_carlo_allowance():
    fit = pk.exact(models.poisson_gamma())
    assert_matches(fit, models.poisson_gamma_exact())
    with pytest.raises(AssertionError):
        assert_matches(fit, stats.gamma(34.001, scale=1 / 6))
    assert_matches(fit, stats.gamma(34.001, scale=1 / 6), tolerance=0.001)


def test_against_another_fit():
    wrong, right = pk.advi(correlated(), **QUIET), pk.gibbs(correlated(), **QUIET)
    with pytest.raises(AssertionError, match=r"b\[0\]\s+sd"):
        assert_matches(wrong, right)
    with pytest.raises(AssertionError, match="times too small"):
        assert_trusted(wrong)


def test_nothing_passes_by_default():
    fit = pk.exact(models.normal_gamma())
    for expected, cause in (
        (stats.norm(), "var_names"),
        ({}, "var_names"),
        ({"sigma": stats.norm()}, "sigma"),
    ):
        with pytest.raises(pk.InputError, match=cause):
            assert_matches(fit, expected)
    with pytest.raises(AssertionError):
        assert_matches(tree(np.full((2, 500), np.nan)), stats.norm())
