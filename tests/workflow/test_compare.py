import numpy as np
import pymc as pm
import pytest
from helpers import QUIET, built, correlated, logistic
from scipy import stats

import pplkit as pk
from pplkit import models


def test_every_column_for_a_known_approximation():
    """For Gamma(34, 6) the textbook normal has mean 33/6 and variance 33/36."""
    found = pk.compare(models.poisson_gamma(), tails={"theta": 7}, **QUIET)
    law, normal = stats.gamma(34, scale=1 / 6), stats.norm(5.5, 33**0.5 / 6)
    x, row = np.linspace(2, 10, 5000), found.table.set_index("method").loc["laplace_natural"]
    expected = {
        "mean_error": (5.5 - law.mean()) / law.std(),
        "sd_ratio": normal.std() / law.std(),
        "q05_error": (normal.ppf(0.05) - law.ppf(0.05)) / law.std(),
        "q95_error": (normal.ppf(0.95) - law.ppf(0.95)) / law.std(),
        "P(theta > 7) error": normal.sf(7) - law.sf(7),
        "distance": np.abs(normal.cdf(x) - law.cdf(x)).max(),
        "mcse": 0,
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)
    assert len(found.table) == len(found.fits) == 8
    assert found.reference_name == "the exact posterior"
    assert repr(found).startswith(found.conclusion)
    assert "laplace_natural, whose mean of theta is off by 0.17 sd" in found.conclusion


def test_the_reference_falls_back_to_nuts_and_refusals_are_rows():
    found = pk.compare(logistic(), ["exact", "laplace", "cavi"], **QUIET)
    assert found.reference_name == "nuts"
    assert list(found.fits) == ["laplace"]
    assert found.table.verdict[found.table.method == "cavi"].item().startswith("does not apply")


def test_a_closed_form_with_array_parameters_and_draws_from_elsewhere():
    law = stats.norm(np.full(2, 100 / 201), np.sqrt(101 / 201))
    found = pk.compare(
        correlated(),
        {"ours": "exact", "theirs": pk.advi(correlated(), **QUIET).idata},
        {"b": law},
        **QUIET,
    )
    np.testing.assert_allclose(found.table.sd_ratio, [1, 1, 1 / 7.12, 1 / 7.12], rtol=0.05)
    assert len(found.plot().axes) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": ["vi"]}, "no method 'vi'"),
        ({"reference": {"c": stats.norm()}}, "'c'"),
        ({"reference": {"b": 3}}, "SciPy"),
        ({"tails": {"c": 1}}, "'c'"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(pk.InputError, match=cause):
        pk.compare(correlated(), **options)


def test_no_posterior_means_no_comparison():
    with pytest.raises(pk.ImproperPosteriorError):
        pk.compare(built(lambda: pm.Flat("x"))[0])
