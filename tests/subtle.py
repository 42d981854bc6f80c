"""Small models that test how the density is computed.

Each returns `{variable: (mean, sd)}`, worked out without PyMC.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Op
from pytensor.scan.utils import until
from scipy import signal, sparse, special, stats


def weighted(x, log_weight):
    weight = special.softmax(log_weight)
    mean = weight @ x
    return mean, np.sqrt(weight @ (x - mean) ** 2)


def grid(low, high, count=400_000):
    return low + (high - low) * (np.arange(count) + 0.5) / count


def logistic_by_hand():
    """The inverse logit written out, and one outlier whose probability rounds to 1."""
    rng = np.random.RandomState(0)
    x = rng.normal(size=2000)
    y = rng.rand(2000) < special.expit(2 * x)
    x[0], y[0] = 25, False
    pm.Bernoulli("y", 1 / (1 + pt.exp(-pm.Normal("b", 0, 3) * x)), observed=y)
    b = grid(0.5, 3.5, 1500)
    return {"b": weighted(b, special.log_expit(np.outer(b, x * (2 * y - 1))).sum(1) - b**2 / 18)}


def log_sum_exp_by_hand():
    """Two whole-sample likelihoods that underflow when exponentiated."""
    y = np.random.RandomState(0).normal(size=600)
    a = pm.Normal("a")
    each = pt.stack([pm.logp(pm.Normal.dist(a, sd), y).sum() for sd in (1, 1.1)])
    pm.Potential("either", pt.log(pt.exp(each).sum()))
    g = grid(-0.4, 0.4, 800)
    fits = [stats.norm.logpdf(y, g[:, None], sd).sum(1) for sd in (1, 1.1)]
    return {"a": weighted(g, np.logaddexp(*fits) - g**2 / 2)}


def loop_that_stops_early():
    """A scan whose number of steps depends on a parameter."""
    a = pm.Normal("a", 1, 1)
    steps = pytensor.scan(
        lambda count, a: (count + 1, until(count + 1 > a)),
        outputs_info=[pt.zeros((), "float64")],
        non_sequences=[a],
        n_steps=10,
        return_updates=False,
    )
    pm.Normal("y", a + 0.1 * steps[-1], 1, observed=2.0)
    g = grid(-6, 8)
    return {"a": weighted(g, -((g - 1) ** 2 + (2 - g - 0.1 * np.maximum(g // 1 + 1, 1)) ** 2) / 2)}


def complex_spectrum():
    """Whittle's likelihood for an AR(1) series, through complex numbers."""
    series = signal.lfilter([1], [1, -0.6], np.random.RandomState(0).normal(size=200))
    turn = np.exp(-2j * np.pi * np.arange(1, 100) / 200)
    power = np.abs(np.fft.fft(series))[1:100] ** 2 / 200
    pm.Exponential("power", pt.abs(1 - pm.Normal("phi", 0, 0.5) * turn) ** 2, observed=power)
    g = grid(-2, 3, 5000)
    rate = np.abs(1 - g[:, None] * turn) ** 2
    return {"phi": weighted(g, (np.log(rate) - rate * power).sum(1) - 2 * g**2)}


def own_op_with_a_common_name():
    """A user's Op that shares its class name with one of PyTensor's."""

    class Shape(Op):
        itypes = otypes = (pt.dvector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = 3 * inputs[0] + 1

    pm.Normal("y", Shape()(pm.Normal("a") * np.ones(1)), 1, observed=[4.0])
    return {"a": (0.9, 0.1**0.5)}


def sparse_neighbours():
    """A CAR prior whose adjacency matrix is a SciPy sparse matrix."""
    W, y = (
        np.roll(np.eye(4, dtype=int), 1, 0) + np.roll(np.eye(4, dtype=int), -1, 0),
        np.arange(4.0),
    )
    x = pm.CAR("x", mu=np.zeros(4), W=sparse.csr_matrix(W), alpha=0.5, tau=1.0)
    pm.Normal("y", x, 1, observed=y)
    cov = np.linalg.inv(3 * np.eye(4) - 0.5 * W)
    return {"x": (cov @ y, np.sqrt(np.diag(cov)))}


def jeffreys_prior_on_a_shape():
    """A prior written with the trigamma function."""
    y, a = np.arange(1.0, 5), pm.HalfFlat("a")
    pm.Potential("jeffreys", pt.log(pt.tri_gamma(a)) / 2)
    pm.Gamma("y", a, 1, observed=y)
    g = grid(0, 15, 5000)
    fit = stats.gamma.logpdf(y, g[:, None]).sum(1)
    return {"a": weighted(g, fit + np.log(special.polygamma(1, g)) / 2)}


def censoring_bounds_as_data():
    """Infinity in pm.Data is the usual way to say that a row is not censored."""
    time = np.array([1.0, 2.5, 4, 4, 0.3])
    upper = pm.Data("upper", [np.inf, np.inf, 4, 4, np.inf])
    pm.Censored("y", pm.Exponential.dist(pm.Gamma("rate", 2, 1)), None, upper, observed=time)
    return {"rate": (5 / 12.8, 5**0.5 / 12.8)}


SUBTLE = [
    logistic_by_hand,
    log_sum_exp_by_hand,
    loop_that_stops_early,
    complex_spectrum,
    own_op_with_a_common_name,
    sparse_neighbours,
    jeffreys_prior_on_a_shape,
    censoring_bounds_as_data,
]
