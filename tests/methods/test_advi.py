import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import QUIET, built, correlated, gaussian, logistic
from hypothesis import given
from hypothesis import strategies as st

import pplkit as pk
from pplkit.testing import assert_matches


@given(st.integers(1, 12), st.integers(-6, 6), st.sampled_from([0, 170, -1e5]), st.integers(0, 99))
def test_optimum_on_a_gaussian_at_any_location_and_scale(dim, power, location, seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(dim, dim + 1)) * 10.0 ** (power + rng.uniform(-2, 2, (dim, 1)))
    cov = root @ root.T
    sd = np.sqrt(np.diag(cov))
    model = gaussian(location * sd, cov)
    meanfield, fullrank = (pk.advi(model, family=f, **QUIET) for f in ("meanfield", "fullrank"))
    for fit in (meanfield, fullrank):
        np.testing.assert_allclose(fit.gaussian.mean / sd, location, atol=1e-4)
    np.testing.assert_allclose(
        meanfield.gaussian.sd, np.diag(np.linalg.inv(cov)) ** -0.5, rtol=1e-4
    )
    np.testing.assert_allclose(meanfield.gaussian.linear_response_sd, sd, rtol=1e-4)
    np.testing.assert_allclose(
        fullrank.gaussian.cov / np.outer(sd, sd), cov / np.outer(sd, sd), atol=1e-4
    )
    assert fullrank.elbo[-1] == pytest.approx(0, abs=1e-6)
    assert fullrank.trusted


@pytest.mark.parametrize("family", ["meanfield", "fullrank"])
def test_optimum_on_a_gamma(family):
    """For log x with x ~ Gamma(a, b), the best normal has variance 1/a and mean log(a/b) - 1/2a."""
    a, b = np.array([2.0, 30.0]), np.array([1e-3, 7.0])
    fit = pk.advi(built(lambda: pm.Gamma("x", a, b))[0], family=family, **QUIET)
    np.testing.assert_allclose(fit.gaussian.sd, a**-0.5, rtol=0.01)
    np.testing.assert_allclose((fit.gaussian.mean - np.log(a / b) + 0.5 / a) * a**0.5, 0, atol=0.01)
    assert (np.diff(fit.elbo) > -1e-10).all()


def test_verdict_says_how_wrong_and_what_to_do():
    with pytest.warns(pk.UntrustedFitWarning) as caught:
        fit = pk.advi(correlated(), **QUIET)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert repr(fit).startswith("not reliable: the sd of b[")
    assert fit.verdict.endswith("is 7.1 times too small; use family='fullrank'")
    np.testing.assert_allclose(fit.summary().sd_linear_response, np.sqrt(101 / 201))


def test_fullrank_on_a_logistic_regression_agrees_with_nuts():
    assert_matches(
        pk.advi(logistic(), family="fullrank", **QUIET),
        pk.nuts(logistic(), **QUIET),
        tolerance=0.05,
    )


def test_a_wall_in_the_mass_is_refused():
    model, _ = built(
        lambda: pm.Potential("p", pt.switch(pm.Normal("x", initval=1) > 0, 0, -np.inf))
    )
    with pytest.raises(pk.NotApplicableError, match="zero on part"):
        pk.advi(model, **QUIET)
