"""A new observation as a random node of the model's variables."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pymc.distributions.distribution import PartialObservedRV
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor
from scipy import stats

from pplkit.density.model import Density
from pplkit.density.simulate import is_vectorised, simulate, whole
from pplkit.density.variable import family_of
from pplkit.errors import NotApplicableError
from pplkit.graph.lowering.lower import Lowering
from pplkit.graph.lowering.tensor import Shape, Tensor, broadcast
from pplkit.graph.node import Node, const
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops import matrices
from pplkit.graph.ops.draws import Random, category, standard_normal
from pplkit.graph.ops.moves import gather, restrict, spread
from pplkit.graph.ops.outcomes import FromScipy, censored, mixture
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


def prediction(
    density: Density, rv: Any, shape: Shape, data: Mapping[Any, Any], ids: Array
) -> Node:
    """The elements `ids` of a draw of that shape, with `data` in place of the model's values."""
    if node := drawn(density.lowering(data), whole(rv), shape, ids, bool(data)):
        return node
    if any(isinstance(value, Tensor) for value in data.values()):
        raise NotApplicableError(
            f"{rv.name} is {family_of(whole(rv))}, which can be predicted only for the groups and "
            "times that were fitted. Predict its parameters as Deterministics."
        )
    size, variables = int(np.prod(shape, dtype=int)), (v.node for v in density.variables)
    return gather(_Simulated(density, rv, shape, data)(size, *variables), ids)


def drawn(lower: Lowering, rv: Any, shape: Shape, ids: Array, is_new: bool = False) -> Node | None:
    """The same of a distribution whose parameters `lower` gives; None if there is no rule for it.

    Rows that are new are not censored by bounds that belong to the old ones.
    """
    family, apply, ids = family_of(rv).strip("_"), rv.owner, np.ravel(ids)

    def own(parameter: Any, more: Shape = ()) -> Node:
        """With the elements' own rows, if it has `more` axes of its own."""
        count = int(np.prod(more, dtype=int))
        rows = (ids[:, None] * count + np.arange(count)).ravel()
        return restrict(broadcast(lower(parameter), shape + more), rows)

    if family in _IN_SCIPY:
        distribution, arguments = _IN_SCIPY[family]
        given = arguments(*map(own, apply.op.dist_params(apply)))
        return FromScipy(distribution, list(given))(ids.size, *given.values())
    if family == "DiracDelta":
        return own(apply.inputs[-1])
    if family == "Categorical":
        (p,) = apply.op.dist_params(apply)
        return _chosen(own(p, more := lower(p).shape[-1:]), ids.size, *more)
    if family == "Censored":
        inner, *bounds = apply.inputs
        low, high = (
            const(end) if is_new and lower(x).node.size > 1 and not _reads_data(x) else own(x)
            for x, end in zip(bounds, (-np.inf, np.inf), strict=True)
        )
        node = drawn(lower, inner, shape, ids, is_new)
        if node and isinstance(node.op, FromScipy):
            return censored(ids.size, node, low, high)
        return node and fn.minimum(fn.maximum(node, low), high)
    if family in ("Mixture", "Hurdle") and not apply.op.ndim_supp:
        _, weights, *parts = apply.inputs
        (count,) = more = lower(weights).shape[-1:]
        places = [ids * count + k for k in range(count)]
        if len(parts) == 1:
            nodes = [drawn(lower, parts[0], shape + more, at) for at in places]
        else:
            nodes = [drawn(lower, part, shape, ids) for part in parts]
        shares = [restrict(broadcast(lower(weights), shape + more), at) for at in places]
        return mixture(ids.size, *shares, *filter(None, nodes)) if all(nodes) else None
    if family == "MvNormal":
        mean, cov = map(lower, apply.op.dist_params(apply))
        return _multivariate_normal(mean, cov, shape, ids)
    return None


def _reads_data(variable: Any) -> bool:
    return any(isinstance(x, SharedVariable) for x in ancestors([variable]))


def _chosen(probabilities: Node, count: int, kinds: int) -> Node:
    """A category for each of `count` rows of them."""
    ids = np.arange(count * kinds).reshape(count, kinds)
    return category(count, spread(gather(fn.log(probabilities), ids.T), ids.size))


def _multivariate_normal(mean: Tensor, cov: Tensor, shape: Shape, ids: Array) -> Node | None:
    d, (rows, row_of) = shape[-1], np.unique(ids // shape[-1], return_inverse=True)
    if cov.size != d * d:
        return None
    root = matrices.transpose(matrices.cholesky(cov.node, 1, d), 1, d, d)
    noise = matrices.matmul(standard_normal(rows.size * d), root, (1, rows.size, d, d))
    return restrict(broadcast(mean, shape), ids) + gather(noise, row_of * d + ids % d)


def growth(node: Node) -> list[tuple[Node, int]]:
    """What a prediction grows with, and so has no more moments than; or than the number given."""
    if node.op is mixture:
        return [each for part in node.args[len(node.args) // 2 :] for each in growth(part)]
    if node.op is censored and not all(bound.finite for bound in node.args[1:]):
        return growth(node.args[0])
    if not isinstance(op := node.op, FromScipy) or op.name in _BOUNDED:
        return []
    if op.name in ("lognorm", "nbinom", "geom"):
        mean, variance = op.moments(node.size, *node.args)
        return [(mean, 0), (variance**0.5, 1)]
    named = zip(op.names, node.args, strict=True)
    return [(arg, 0) for name, arg in named if name in ("loc", "scale", "mu")]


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
