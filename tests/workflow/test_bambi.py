import bambi
import numpy as np
import pandas as pd
import pytest
from helpers import QUIET

import pplkit as pk


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    group, x = np.arange(120) % 8, rng.normal(30, 3, 120)
    y = 2 * x + rng.normal(0, 3, 8)[group] + rng.normal(size=120)
    return pd.DataFrame({"g": [f"g{i}" for i in group], "x": x, "y": y})


@pytest.fixture(scope="module")
def mixed(rows):
    model = bambi.Model("y ~ x + (1|g)", rows)
    return model, pk.fit(model, **QUIET)


def test_the_intercept_is_that_of_the_predictors_as_given(rows):
    fit = pk.fit(bambi.Model("y ~ x", rows), **QUIET)
    assert set(fit) == {"Intercept", "x", "sigma"}
    for name, least_squares in zip(["x", "Intercept"], np.polyfit(rows.x, rows.y, 1), strict=True):
        assert abs(fit[name].mean() - least_squares) < 0.1 * fit[name].std()


def test_predictions_are_bambis_own(mixed):
    model, fit = mixed
    new = pd.DataFrame({"x": [25.0, 35.0], "g": ["g1", "g5"]}, index=["low", "high"])
    theirs = model.predict(fit.idata, data=new, inplace=False)["posterior"]["mu"]
    ours, sd = pk.predictive(fit, "mu", new), theirs.std(("chain", "draw")).values
    assert (np.abs(ours.mean() - theirs.mean(("chain", "draw")).values) < 0.1 * sd).all()
    assert ours["high"].std() == pytest.approx(sd[1], rel=0.1)


def test_a_new_group_adds_the_spread_of_the_groups(mixed):
    fit, new = mixed[1], {"x": [30.0], "g": ["other"]}
    with pytest.raises(pk.DataError, match="new_levels=True"):
        pk.predictive(fit, data=new)
    line = fit["Intercept"] + 30 * fit["x"]
    variance = line.var() + (fit["1|g_sigma"] ** 2 + fit["sigma"] ** 2).mean()
    found = pk.predictive(fit, data=new, new_levels=True)[0]
    assert found.std() == pytest.approx(variance**0.5, rel=0.1)


def test_draws_in_bambis_names_are_checked_saved_and_reported(mixed, tmp_path):
    model, fit = mixed
    assert not any(name.endswith(("_offset", "_centered")) for name in fit.idata["posterior"])
    shifted = fit.idata.copy(deep=True)
    shifted["posterior"]["Intercept"] = shifted["posterior"]["Intercept"] + 5
    with pytest.warns(pk.UntrustedFitWarning):
        assert not pk.check(model, shifted, **QUIET).trusted
    again = pk.load(fit.save(tmp_path / "fit.nc"), model)
    assert again["Intercept"].mean() == fit["Intercept"].mean()
    assert "y ~ x + (1|g)" in again.report(tmp_path / "fit.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("count", [2, 120])
def test_new_rows_have_their_own_trials(rows, count):
    trials = rows.assign(n=10, s=np.arange(120) % 7)
    fit = pk.fit(bambi.Model("p(s, n) ~ x", trials, family="binomial"), **QUIET)
    new = trials[:count].assign(n=1000)
    expected = 1000 * pk.predictive(fit, "p", new).mean()
    np.testing.assert_allclose(pk.predictive(fit, data=new).mean(), expected, rtol=0.01)
