"""Prove from the priors that a quantity has every moment.

If a prior moment is finite, so is the posterior's for all data but a set of probability zero.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from pplkit.cache import cached
from pplkit.density.distribution import distribution_of, family_of
from pplkit.density.model import Density
from pplkit.density.prior import unguarded
from pplkit.graph.node import Node, Range, ancestry
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops.matrices import Cholesky
from pplkit.graph.ops.moves import Take
from pplkit.numerics.arrays import Array


class Tail(IntEnum):
    """The heaviest that a quantity's tails can be."""

    BOUNDED = 0
    GAUSSIAN = 1  # so its exp has every moment too
    LIGHT = 2  # it has every moment
    UNKNOWN = 3

    def times(self, other: "Tail") -> "Tail":
        return max(self, other, Tail(min(self + other, Tail.LIGHT)))

    def exp(self) -> "Tail":
        return Tail(min(2 * self, Tail.UNKNOWN))


_BOUNDED = ("Beta", "Dirichlet", "Kumaraswamy", "Bernoulli", "Categorical", "VonMises")
# Families whose last parameter scales a variable with this tail. The others add no more than their
# own.
_SCALED = {
    **dict.fromkeys(("Normal", "HalfNormal", "MvNormal", "LogNormal"), Tail.GAUSSIAN),
    **dict.fromkeys(("Exponential", "Gamma", "Laplace", "Logistic"), Tail.LIGHT),
    "Uniform": Tail.BOUNDED,
}
# Families with every moment as long as their parameters are fixed.
_IF_FIXED = ("TruncatedNormal", "Weibull", "Wishart", "Triangular", "Poisson", "Binomial")
# No larger than a sum of their arguments' sizes, and a constant.
_SUBLINEAR = (fn.absolute, fn.maximum, fn.minimum, fn.softplus)


@cached
def with_every_moment(density: Density) -> Array:
    """For each promised column, whether it is proved to."""
    proved = [has_every_moment(density, node) for node, _ in density.promised.values()]
    return np.repeat(proved, [size for _, size in density.promised.values()])


def has_every_moment(density: Density, node: Node) -> bool:
    """Whether a function of the variables is proved to."""
    return _tail(node, dict(_of_variables(density))) < Tail.UNKNOWN


@cached
def _of_variables(density: Density) -> dict[Node, Tail]:
    tails: dict[Node, Tail] = {}
    is_proper = not unguarded(density)
    for v in density.variables:
        law = _law(density, v.rv, tails) if is_proper or v.family in _BOUNDED else Tail.UNKNOWN
        tails[v.node] = Tail.BOUNDED if v.node.range == Range.UNIT else law
    return tails


def _law(density: Density, rv: Any, tails: dict[Node, Tail]) -> Tail:
    family, apply = family_of(rv).strip("_"), distribution_of(rv).owner
    if family in _BOUNDED:
        return Tail.BOUNDED
    if family == "RandomWalk":
        return max(_law(density, part, tails) for part in apply.inputs[:2])
    if family == "AutoRegressive":  # a polynomial in its coefficients and its noise
        rho, sd = (_tail(density.lower(x).node, tails) for x in apply.inputs[:2])
        tail = max(_law(density, apply.inputs[2], tails), Tail.GAUSSIAN.times(sd))
        return tail if rho == Tail.BOUNDED else max(tail, rho, Tail.LIGHT)
    if family == "LKJCholeskyCov":  # no element is larger than an sd
        return _law(density, apply.inputs[-1], tails)
    if family not in (*_SCALED, *_IF_FIXED, "ZeroSumNormal"):
        return Tail.UNKNOWN
    given = [density.lower(parameter).node for parameter in apply.op.dist_params(apply)]
    if family in _IF_FIXED:
        return Tail.LIGHT if all(node.constant for node in given) else Tail.UNKNOWN
    if family == "ZeroSumNormal":
        return Tail.GAUSSIAN.times(max(_tail(node, tails) for node in given))
    *others, scale = (_tail(node, tails) for node in given)
    tail = max([*others, scale.times(_SCALED[family])])
    return tail.exp() if family == "LogNormal" else tail


def _tail(output: Node, tails: dict[Node, Tail]) -> Tail:
    for node in ancestry([output], stop_at=tails):
        tails[node] = _step(node, [tails[arg] for arg in node.args])
    return tails[output]


def _step(node: Node, args: list[Tail]) -> Tail:
    op = node.op
    if node.range == Range.UNIT or op in fn.COMPARISONS or (node.constant and node.finite):
        return Tail.BOUNDED
    if op is fn.switch or isinstance(op, Take):
        return max(args[1:]) if op is fn.switch else args[0]
    if op.linear or op in _SUBLINEAR or isinstance(op, Cholesky):
        return max(args)
    if op.bilinear:
        return args[0].times(args[1])
    if isinstance(op, fn.Power) and op.exponent > 0:
        return args[0] if op.exponent <= 1 else args[0].times(args[0])
    return args[0].exp() if op is fn.exp else Tail.UNKNOWN
