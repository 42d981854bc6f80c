import numpy as np
import pymc as pm

QUIET = {"random_seed": 1, "progressbar": False}
SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def built(declare, *args):
    """The model that `declare` fills, and what it returns."""
    with pm.Model() as model:
        return model, declare(*args)


def error(fit, truth):
    """The worst error of a mean in sds, or of an sd as a share."""
    errors = [
        np.max(np.abs([fit[name].mean() - mean, fit[name].std() - sd]) / sd)
        for name, (mean, sd) in truth.items()
    ]
    assert not np.isnan(errors).any()
    return max(errors)


def gaussian(mean, cov):
    with pm.Model() as model:
        pm.MvNormal("x", mean, cov)
    return model


def correlated():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", shape=2).sum(), 0.1, observed=1.0)
    return model


def eight_schools(centred=True):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=8)
        else:
            theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("y", theta, SCHOOLS[1], observed=SCHOOLS[0])
    return model


def logistic(rows=200, columns=4):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = rng.random(rows) < 1 / (1 + np.exp(-x @ np.linspace(-1, 1, columns)))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Data("x", x) @ pm.Normal("b", 0, 2, shape=columns), observed=y)
    return model


def agrees(found, mean, variance):
    """A marginal is within the promise of these moments."""
    assert found.shape == np.broadcast_shapes(found.shape, np.shape(mean), np.shape(variance))
    assert np.all(np.abs(found.mean() - mean) < 0.1 * np.sqrt(variance))
    np.testing.assert_allclose(
        found.std(), np.broadcast_to(np.sqrt(variance), found.shape), rtol=0.1
    )
