"""Our log density and its derivatives, against PyMC and against finite differences."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import QUIET
from hypothesis import given
from hypothesis import strategies as st
from pytensor.graph.op import Op
from scipy import special, stats
from zoo import ZOO

import pplkit as pk
from pplkit.density.algebra import apply
from pplkit.density.backends import pointwise
from pplkit.density.elementwise import FUNCTIONS
from pplkit.density.model import density_of
from pplkit.density.node import symbol
from pplkit.density.opcodes import FUNCTION_NAMES
from pplkit.density.program import Program

# PyMC 6.3 works some of its constants in single precision.
PYMC_PRECISION = 1e-7 if pm.__version__.startswith("6.3") else 1e-11


def points_of(density, count):
    target = density.target
    noise = 0.3 * np.random.default_rng(0).normal(size=(count, target.dim))
    return target.start + np.where(target.discrete, 0, noise)


@pytest.mark.parametrize("name", ZOO)
def test_log_density_is_pymcs(name):
    model = ZOO[name]()
    density = density_of(model)
    points, theirs = points_of(density, 3), model.compile_logp(mode="FAST_COMPILE")
    values = [model.rvs_to_values[v.rv] for v in density.variables]
    shapes = [
        density.lower(t.forward).shape if (t := density.graphs.transforms.get(v.rv)) else v.shape
        for v in density.variables
    ]
    for i, ours in enumerate(density.target.logp(points)):
        parts = zip(values, density.target.split(points), shapes, strict=True)
        point = {value.name: x[i].reshape(shape).astype(value.dtype) for value, x, shape in parts}
        assert ours == pytest.approx(theirs(point), rel=PYMC_PRECISION)


@pytest.mark.parametrize("name", sorted(set(ZOO) - {"discrete"}))
def test_derivatives_on_numpy_and_on_the_kernel(name):
    density = density_of(ZOO[name]())
    target, (point,) = density.target, points_of(density, 1)
    step = 1e-6 * np.eye(target.dim)
    (up, up_slope), (down, down_slope) = (
        target.logp_and_gradient(point + s) for s in (step, -step)
    )
    value, slope = target.logp_and_gradient(point[None])
    np.testing.assert_allclose(slope[0], (up - down) / 2e-6, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(
        target.precision(point), (down_slope - up_slope) / 2e-6, rtol=1e-6, atol=1e-6
    )
    compiled = pointwise(
        target.inputs, [(target.node, 1), (target.gradient_node, target.dim)], np.inf
    )()
    np.testing.assert_allclose(compiled(point), np.r_[value, slope[0]], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", [*FUNCTION_NAMES, "exp", "log"])
def test_kernel_functions_are_numpys(name):
    binary = name in ("chain", "lt", "le", "eq", "maximum", "minimum", "pow", "div")
    x = np.array([-40.3, -2.5, -0.3, 1e-9, 0.7, 3.0, 30.0, 800.0, np.nan])
    inputs = [symbol("x", x.size) for _ in range(1 + binary)]
    for node in inputs:
        node.finite = False
    compiled = pointwise(inputs, [(apply(name, *inputs), x.size)], np.inf)()
    args = [x, x[::-1]][: len(inputs)]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            compiled(np.concatenate(args)), FUNCTIONS[name].compute(*args), rtol=1e-10
        )


STEPS = {
    "reverse": lambda x, m: x[::-1],
    "repeat": lambda x, m: x[np.array([0, 0, 2, 5, 5, 1])],
    "shift": lambda x, m: x - np.arange(6.0),
    "mask": lambda x, m: x * np.array([0, 1, 1, 0, 2, -1]),
    "square": lambda x, m: (x / 3) ** 2,
    "centre": lambda x, m: x - x.mean(),
    "cumsum": lambda x, m: x.cumsum(),
    "matrix": lambda x, m: (np.arange(36.0).reshape(6, 6) % 5 - 2) @ x / 5,
    "transpose": lambda x, m: x.reshape((2, 3)).T.flatten(),
    "outer": lambda x, m: (x[:, None] * x[None, :3]).sum(axis=1) / 9,
    "choose": lambda x, m: m.where(np.arange(6) % 2 == 0, x, m.exp(-(x**2))),
    "clip": lambda x, m: m.where(x > 0.2, x, -x / 2),
    "join": lambda x, m: m.concatenate([x[4:], np.ones(1), x[:3]]),
    "largest": lambda x, m: x - x.max(),
    "soft": lambda x, m: m.log(1 + m.exp(m.tanh(x))),
}


@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=6))
def test_simplifying_never_changes_a_value(steps):
    def chain(x, module):
        for step in steps:
            x = STEPS[step](x, module)
        return ((x * np.arange(1, 7)) ** 2).sum() + x.sum()

    with pm.Model() as model:
        pm.Potential("p", chain(pm.Flat("x", shape=6), pt))
    points = np.random.default_rng(0).normal(size=(3, 6))
    np.testing.assert_allclose(
        density_of(model).target.logp(points), [chain(x, np) for x in points], rtol=1e-9, atol=1e-9
    )


def test_far_tails_are_stable():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.math.invlogit(pm.Flat("x")), observed=[0, 1, 1])
    value, slope = density_of(model).target.logp_and_gradient(np.array([[900.0], [-900.0]]))
    np.testing.assert_allclose([*value, *slope[:, 0]], [-900, -1800, -1, 2])


def test_sums_over_data_are_done_once_and_keep_their_digits():
    def model_of(n):
        y = 1e8 + np.random.default_rng(0).normal(size=n)
        with pm.Model() as model:
            pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
        return density_of(model).target, y

    (small, _), (large, y) = model_of(100), model_of(200_000)
    assert large.work == small.work
    assert large.logp(np.array([[1e8, 0.0]]))[0] == pytest.approx(
        stats.norm.logpdf(y, 1e8).sum(), rel=1e-7
    )


def test_chunks_and_threads_change_nothing():
    x = symbol("x", 3000)
    program, values = (
        Program([x], [(apply("softplus", x) ** 2.0, 3000)]),
        np.random.default_rng(0).normal(size=(4000, 3000)),
    )
    np.testing.assert_allclose(program(values)[0], np.logaddexp(0, values) ** 2)


class BlackBox(Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(special.log_expit(inputs[0]) + special.log_expit(-inputs[0]))


def test_an_op_with_no_gradient_is_differenced():
    with pm.Model() as model:
        pm.Potential("box", BlackBox()(pm.Flat("x") - 3))
    gaussian = pk.laplace(model, **QUIET).gaussian
    np.testing.assert_allclose([gaussian.mean[0], gaussian.precision[0, 0]], [3, 0.5], rtol=1e-5)
    for method in (pk.gibbs, pk.fit):
        pk.testing.assert_matches(method(model, **QUIET), stats.logistic(3))


def test_labelled_tensors():
    import pymc.dims as pmd

    with pm.Model(coords={"group": ["a", "b"]}) as model:
        mean = pmd.Normal("mean", 0, 1, dims="group")
        pmd.Normal(
            "y",
            mean,
            pmd.HalfNormal("sd", 1),
            observed=pmd.Data("seen", np.array([1.0, 3.0]), dims="group"),
        )
    with pm.Model() as plain:
        pm.Normal("y", pm.Normal("mean", shape=2), pm.HalfNormal("sd"), observed=[1.0, 3.0])
    point = np.array([[0.3, -0.2, 0.4]])
    assert density_of(model).target.logp(point) == pytest.approx(
        density_of(plain).target.logp(point)
    )
    assert pk.fit(model, **QUIET).idata["posterior"]["mean"].dims[-1] == "group"


def test_a_long_loop_runs_on_the_kernel():
    y = np.random.default_rng(0).normal(size=1200)
    with pm.Model() as model:
        level = pytensor.scan(
            lambda seen, old, a: old * pt.exp(a * (seen - old) / 50),
            sequences=[pt.as_tensor(y)],
            outputs_info=[pm.HalfFlat("first")],
            non_sequences=[pm.Flat("a")],
            return_updates=False,
        )
        pm.Potential("p", pt.log(level[-1]))
    target, old = density_of(model).target, np.exp(0.2)
    for seen in y:
        old *= np.exp(0.7 * (seen - old) / 50)
    assert target.logp(np.array([[0.2, 0.7]]))[0] == pytest.approx(np.log(old) + 0.2)
    assert "_make" in vars(target._logp)
