"""The elementwise functions: how NumPy computes each, and which PyTensor op it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import pytensor.scalar as ps
from scipy import special

from pplkit.density.node import Array


@dataclass(frozen=True, eq=False)
class Function:
    """`op` supplies the derivative; it is None for a step function."""

    name: str
    compute: Callable[..., Array]
    op: Any = None


def _sigmoid(x: Array) -> Array:
    # Built from exp, which NumPy vectorises, this is several times quicker than SciPy's expit.
    out = np.negative(x)
    np.exp(out, out=out)
    out += 1
    return np.reciprocal(out, out=out)


def _softplus(x: Array) -> Array:
    out = np.abs(x)
    np.negative(out, out=out)
    np.exp(out, out=out)
    np.log1p(out, out=out)
    out += np.maximum(x, 0)
    return out


def _log1mexp(x: Array) -> Array:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _chain(weight: Array, slope: Array) -> Array:
    """A product in which zero wins, so a branch not taken cannot spread NaN."""
    out = weight * slope
    return np.where((weight == 0) | (slope == 0), 0.0, out) if np.isnan(out.sum()) else out


def _test(ufunc: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: ufunc(*args).astype(float)


FUNCTIONS = {
    function.name: function
    for function in (
        Function("add", np.add, ps.add),
        Function("sub", np.subtract, ps.sub),
        Function("mul", np.multiply, ps.mul),
        Function("chain", _chain, ps.mul),
        Function("div", np.divide, ps.true_div),
        Function("pow", np.power, ps.pow),
        Function("maximum", np.maximum, ps.maximum),
        Function("minimum", np.minimum, ps.minimum),
        Function("switch", lambda test, a, b: np.where(test != 0, a, b), ps.switch),
        Function("exp", np.exp, ps.exp),
        Function("log", np.log, ps.log),
        Function("log1p", np.log1p, ps.log1p),
        Function("expm1", np.expm1, ps.expm1),
        Function("sigmoid", _sigmoid, ps.sigmoid),
        Function("softplus", _softplus, ps.softplus),
        Function("log1mexp", _log1mexp, ps.log1mexp),
        Function("gammaln", special.gammaln, ps.gammaln),
        Function("psi", special.psi, ps.psi),
        Function("abs", np.abs, ps.abs),
        Function("tanh", np.tanh, ps.tanh),
        Function("erf", special.erf, ps.erf),
        Function("erfc", special.erfc, ps.erfc),
        Function("erfcx", special.erfcx, ps.erfcx),
        Function("sin", np.sin, ps.sin),
        Function("cos", np.cos, ps.cos),
        Function("sign", np.sign),
        Function("floor", np.floor),
        Function("trunc", np.trunc),
        Function("isnan", _test(np.isnan)),
        Function("isinf", _test(np.isinf)),
        Function("lt", _test(np.less)),
        Function("le", _test(np.less_equal)),
        Function("eq", _test(np.equal)),
    )
}
TESTS = ("isnan", "isinf", "lt", "le", "eq")


@cache
def function_of(op: Any) -> Function:
    """The function for any PyTensor scalar op, in the table or not."""
    for function in FUNCTIONS.values():
        if type(function.op) is type(op):
            return function
    spec = getattr(op, "nfunc_spec", None)
    if spec is None:
        return Function(str(op).lower(), np.vectorize(op.impl, otypes=[float]), op)
    module, _, name = spec[0].rpartition(".")
    ufunc = getattr(import_module(module or "numpy"), name)
    return Function(name, lambda *args: np.asarray(ufunc(*args), dtype=float), op)
