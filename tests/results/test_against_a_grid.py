"""No trusted number of a generated model disagrees with a brute-force grid."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import QUIET
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pplkit as pk

PRIORS = {
    "normal": (lambda name: pm.Normal(name, 0.5, 1), stats.norm(0.5)),
    "logistic": (lambda name: pm.Logistic(name, 0, 0.5), stats.logistic(0, 0.5)),
    "student": (lambda name: pm.StudentT(name, 8, sigma=0.7), stats.t(8, scale=0.7)),
    "gamma": (lambda name: pm.Gamma(name, 2, 3), stats.gamma(2, scale=1 / 3)),
    "half": (lambda name: pm.HalfNormal(name), stats.halfnorm()),
    "beta": (lambda name: pm.Beta(name, 2, 4), stats.beta(2, 4)),
}
# How each sees the variables, with NumPy or PyTensor, and its likelihood in PyMC and SciPy.
DATA = {
    "sum": (
        lambda m, x: sum(x),
        lambda mu: pm.Normal("y", mu, 1, observed=[1.5, 0.4]),
        lambda mu: stats.norm.logpdf(1.5, mu) + stats.norm.logpdf(0.4, mu),
    ),
    "count": (
        lambda m, x: m.logaddexp(0, x[0] + 0.5 * x[-1]),
        lambda mu: pm.Poisson("y", mu, observed=3),
        lambda mu: stats.poisson.logpmf(3, mu),
    ),
    "product": (
        lambda m, x: x[0] * x[-1],
        lambda mu: pm.StudentT("y", 4, mu=mu, sigma=0.7, observed=1.2),
        lambda mu: stats.t.logpdf(1.2, 4, mu, 0.7),
    ),
}
FUNCTIONS = {
    "contrast": lambda m, x: 1.3 * x[0] - 0.4 * x[-1],
    "squares": lambda m, x: sum((i + 1) * v**2 for i, v in enumerate(x)) ** 0.5,
    "excess": lambda m, x: m.maximum(sum(x) - 2, 0),
    "curved": lambda m, x: m.tanh(x[0]) + m.logaddexp(0, x[-1]),
}
TAILS = np.array([0.1, 1e-2, 1e-4])


class Grid:
    """The law of values on a grid, each standing for the mass on both sides of it."""

    def __init__(self, values, weights):
        values = np.broadcast_to(values, weights.shape).ravel()
        self.points, place = np.unique(values, return_inverse=True)
        self.weights = np.bincount(place, weights.ravel())
        self.mean = self.weights @ self.points
        self.sd = np.sqrt(self.weights @ (self.points - self.mean) ** 2)

    def isf(self, tail):
        beyond = np.cumsum(self.weights[::-1]) - self.weights[::-1] / 2
        return np.interp(np.log(tail), np.log(beyond + 1e-300), self.points[::-1])


def on_a_grid(priors, data, function):
    z = np.linspace(-7, 7, {1: 20_001, 2: 701, 3: 141}[len(priors)])
    axes = [
        np.where(z > 0, PRIORS[p][1].isf(special.ndtr(-z)), PRIORS[p][1].ppf(special.ndtr(z)))
        for p in priors
    ]
    x, scores = (np.meshgrid(*a, sparse=True) for a in (axes, [z] * len(priors)))
    link, _, log_likelihood = DATA[data]
    weights = special.softmax(log_likelihood(link(np, x)) - sum(s**2 for s in scores) / 2)
    return {"x0": Grid(x[0], weights), "f": Grid(FUNCTIONS[function](np, x), weights)}


@pytest.mark.filterwarnings("ignore::pplkit.UntrustedFitWarning")
@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(list(PRIORS)), min_size=1, max_size=3),
    st.sampled_from(list(DATA)),
    st.sampled_from(list(FUNCTIONS)),
)
def test_every_trusted_number_agrees_with_a_grid(priors, data, function):
    with pm.Model():
        x = [PRIORS[prior][0](f"x{i}") for i, prior in enumerate(priors)]
        DATA[data][1](DATA[data][0](pt, x))
        pm.Deterministic("f", FUNCTIONS[function](pt, x))
        fits = [method(**QUIET) for method in (pk.fit, pk.nuts, pk.advi)]
    for name, right in on_a_grid(priors, data, function).items():
        for fit in (fit for fit in fits if fit.trusted and right.sd > 1e-4):
            found = fit[name]
            assert abs(found.mean() - right.mean) < 0.1 * right.sd
            assert abs(found.std() - right.sd) < 0.1 * right.sd
            ends = right.isf(np.array([0.95, 0.05]))
            assert np.abs(np.array(found.interval(0.9)) - ends).max() < 0.2 * right.sd
        for tail, point in zip(TAILS, right.isf(TAILS), strict=True):
            if point > right.points[1]:  # past the atom that an excess has at zero
                assert pk.probability(fits[0][name] > point).value == pytest.approx(tail, rel=0.1)
                if fits[0].method in ("exact", "importance"):
                    assert fits[0][name].sf(point) == pytest.approx(tail, rel=0.1)
