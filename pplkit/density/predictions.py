"""A new observation as a random node of the model's variables."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pymc.distributions.distribution import PartialObservedRV
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor
from scipy import stats

from pplkit.density.model import Density
from pplkit.density.simulate import is_vectorised, parameters, simulate, whole
from pplkit.density.variable import family_of
from pplkit.graph.lowering.tensor import Shape, broadcast
from pplkit.graph.node import Node
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops.draws import FromScipy, Random
from pplkit.numerics.arrays import Array


def _placed(loc: Node, scale: Node) -> dict[str, Node]:
    return {"loc": loc, "scale": scale}


# By family: SciPy's distribution, and its arguments from the parameters in PyMC's graph.
_IN_SCIPY: dict[str, tuple[Any, Callable[..., dict[str, Node]]]] = {
    "Normal": (stats.norm, _placed),
    "HalfNormal": (stats.halfnorm, _placed),
    "Cauchy": (stats.cauchy, _placed),
    "Laplace": (stats.laplace, _placed),
    "Logistic": (stats.logistic, _placed),
    "Gumbel": (stats.gumbel_r, _placed),
    "Uniform": (stats.uniform, lambda low, high: _placed(low, high - low)),
    "StudentT": (stats.t, lambda df, loc, scale: {"df": df, **_placed(loc, scale)}),
    "LogNormal": (stats.lognorm, lambda mu, s: {"s": s, "scale": fn.exp(mu)}),
    "HalfCauchy": (stats.halfcauchy, lambda scale: {"scale": scale}),
    "Exponential": (stats.expon, lambda scale: {"scale": scale}),
    "Gamma": (stats.gamma, lambda a, scale: {"a": a, "scale": scale}),
    "InverseGamma": (stats.invgamma, lambda a, scale: {"a": a, "scale": scale}),
    "WeibullBeta": (stats.weibull_min, lambda c, scale: {"c": c, "scale": scale}),
    "Pareto": (stats.pareto, lambda b, scale: {"b": b, "scale": scale}),
    "Beta": (stats.beta, lambda a, b: {"a": a, "b": b}),
    "Poisson": (stats.poisson, lambda mu: {"mu": mu}),
    "NegativeBinomial": (stats.nbinom, lambda n, p: {"n": n, "p": p}),
    "Geometric": (stats.geom, lambda p: {"p": p}),
    "Bernoulli": (stats.bernoulli, lambda p: {"p": p}),
    "Binomial": (stats.binom, lambda n, p: {"n": n, "p": p}),
    "BetaBinomial": (stats.betabinom, lambda n, a, b: {"n": n, "a": a, "b": b}),
}
_BOUNDED = ("beta", "bernoulli", "binom", "betabinom")
# Families whose every value depends on those before it.
_SERIES = ("AutoRegressive", "RandomWalk", "GARCH11", "EulerMaruyama")
# The work in a draw that PyTensor makes for one point at a time.
_SLOW_DRAW = 2e5


class _Simulated(Random):
    """By PyMC's own sampler, from the values of all the free variables."""

    def __init__(self, density: Density, rv: Any, shape: Shape, data: Mapping[Any, Array]) -> None:
        self.name, self.density, self.rv, self.shape, self.data = rv.name, density, rv, shape, data

    def draw(self, shape: tuple[int, int], rng: Any, *args: Array) -> Array:
        values = [np.broadcast_to(x, (shape[0], x.shape[1])) for x in args]
        return simulate(self.density, self.rv, self.shape, values, rng, self.data)

    def work(self, node: Node) -> float:
        return node.size + _SLOW_DRAW * (not is_vectorised(whole(self.rv)))


def prediction(density: Density, rv: Any, shape: Shape, data: Mapping[Any, Array]) -> Node:
    """A draw of that shape, with `data` in place of the model's."""
    size, family = int(np.prod(shape, dtype=int)), family_of(whole(rv))
    if family not in _IN_SCIPY:
        return _Simulated(density, rv, shape, data)(size, *(v.node for v in density.variables))
    distribution, arguments = _IN_SCIPY[family]
    given = arguments(*(broadcast(x, shape) for x in parameters(density, whole(rv), data)))
    return FromScipy(distribution, list(given))(size, *given.values())


def growth(node: Node) -> list[tuple[Node, int]]:
    """What a prediction grows with, and so has no more moments than; or than the number given."""
    if not isinstance(op := node.op, FromScipy) or op.name in _BOUNDED:
        return []
    if op.name in ("lognorm", "nbinom", "geom"):
        return [(op.mean(*node.args), 0), (op.variance(*node.args) ** 0.5, 1)]
    named = zip(op.names, node.args, strict=True)
    return [(arg, 0) for name, arg in named if name in ("loc", "scale", "mu")]


def is_series(rv: Any) -> bool:
    return family_of(whole(rv)) in _SERIES


def before_masking(density: Density, variable: Any) -> Any:
    """The distribution of an outcome with missing values, which PyMC split in two; else None."""
    seen = next((rv for rv in density.observed if rv.name == f"{variable.name}_observed"), None)
    if seen is None or seen not in ancestors([variable]):
        return None
    node = seen.owner
    if isinstance(node.op, PartialObservedRV):
        rv = node.inputs[0].owner.clone().outputs[node.inputs[0].index]
    else:
        given = map(_unmasked, node.op.dist_params(node))
        rv = node.op.make_node(node.inputs[0], None, *given).outputs[1]
    rv.name = variable.name
    return rv


def _unmasked(parameter: Any) -> Any:
    node = parameter.owner
    is_masked = node and isinstance(node.op, AdvancedSubtensor) and node.inputs[1].dtype == "bool"
    return node.inputs[0] if is_masked else parameter
