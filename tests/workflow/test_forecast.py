"""The future and unseen groups, against the Kalman filter and other closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import QUIET

import pplkit as pk

SERIES = np.random.default_rng(0).normal(size=30).cumsum()


def agrees(found, mean, variance):
    """Within the promise."""
    assert np.all(np.abs(found.mean() - mean) < 0.1 * np.sqrt(variance))
    np.testing.assert_allclose(found.std(), np.sqrt(variance), rtol=0.1)


def kalman(y, rho, drift, noise, steps):
    """The means and variances of the next observations, for a first state of sd 3."""
    mean, variance, ahead = 0.0, 9.0, []
    for value in [*y, *[None] * steps]:
        if value is None:
            ahead.append((mean, variance + noise**2))
        else:
            gain = variance / (variance + noise**2)
            mean, variance = mean + gain * (value - mean), (1 - gain) * variance
        mean, variance = rho * mean, rho**2 * variance + drift**2
    return np.transpose(ahead)


LEVELS = {
    "walk": lambda start: pm.GaussianRandomWalk("x", 0, 0.7, init_dist=start, shape=30),
    "autoregression": lambda start: pm.AR("x", [0.8], 0.7, init_dist=start, shape=30),
    "cumsum": lambda _: (
        pm.Normal("first", 0, (9 - 0.7**2) ** 0.5) + 0.7 * pm.Normal("z", shape=30).cumsum()
    ),
}


@pytest.mark.parametrize("form", LEVELS)
def test_a_latent_series_is_continued_as_by_a_kalman_filter(form):
    days = pd.date_range("2024-01-01", periods=30)
    promoted = np.arange(30) % 4 == 0
    with pm.Model(coords={"day": days}):
        mean = LEVELS[form](pm.Normal.dist(0, 3)) + 5 * pm.Data("promoted", promoted)
        pm.Normal("y", mean, 0.5, observed=SERIES + 5 * promoted, dims="day")
        fit = pk.fit(**QUIET)
    ahead = pk.forecast(fit, "y", 3, {"promoted": [0, 1, 0]})
    mean, variance = kalman(SERIES, 0.8 if form == "autoregression" else 1, 0.7, 0.5, 3)
    agrees(ahead, mean + np.array([0, 5, 0]), variance)
    agrees(ahead["2024-02-01"], mean[1] + 5, variance[1])
    with pytest.raises(pk.InputError, match="next 3 values of promoted"):
        pk.forecast(fit, "y", 3)


def test_an_observed_autoregression_keeps_the_dependence_of_its_steps():
    with pm.Model():
        rho = pm.Normal("rho", [1, 0.5, -0.2], 1e-4)
        pm.AR("y", rho, 2, constant=True, init_dist=pm.Normal.dist(0, 3, shape=2), observed=SERIES)
        ahead = pk.forecast(pk.fit(**QUIET), "y", 2)
    first = 1 + 0.5 * SERIES[-1] - 0.2 * SERIES[-2]
    second = 1 + 0.5 * first - 0.2 * SERIES[-1]
    agrees(ahead, [first, second], np.array([4, 5]))
    agrees(ahead.sum(), first + second, 4 * (1.5**2 + 1))


@pytest.mark.parametrize("centred", [True, False])
def test_each_new_group_is_one_draw_from_the_population(centred):
    with pm.Model():
        mean = pm.Normal("mean", 0, 1000)
        effect = pm.Normal("u", mean, 2, shape=3) if centred else mean + 2 * pm.Normal("z", shape=3)
        pm.Normal("y", effect[pm.Data("group", [0, 0, 1, 1, 2, 2])], observed=[1.0, 2, 3, 4, 8, 9])
        fit = pk.fit(**QUIET)
    with pytest.raises(pk.DataError, match="new_levels=True"):
        pk.predictive(fit, "y", {"group": [3]})
    new = pk.predictive(fit, "y", {"group": [3, 3, 4]}, {"row": list("abc")}, new_levels=True)
    agrees(new, 4.5, 4.5 / 3 + 4 + 1)
    agrees(new["a"] - new["b"], 0, 2)
    agrees(new["a"] - new["c"], 0, 2 + 2 * 4)


@pytest.mark.parametrize("centred", ["covariate", "level"])
def test_a_model_whose_past_would_change_is_refused(centred):
    with pm.Model():
        level, x = LEVELS["walk"](pm.Normal.dist()), pm.Data("time", np.arange(30.0))
        shift = x.mean() if centred == "covariate" else level.mean()
        pm.Normal("y", level + x - shift, observed=SERIES)
        fit = pk.fit(**QUIET)
    with pytest.raises(pk.NotApplicableError, match="change the past of y"):
        pk.forecast(fit, "y", 2, {"time": [30, 31]})
