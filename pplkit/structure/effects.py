"""Find a model's NormalBlock block: the effects with normal priors, centred or not."""

from collections.abc import Sequence

from pplkit.density.model import Density
from pplkit.density.variable import Variable
from pplkit.graph.node import Node, ancestry
from pplkit.graph.ops.linear import total
from pplkit.graph.rewrite import substitute
from pplkit.structure.quadratic import affine_nodes, decompose

# A variable with at most this many elements is taken for a parameter of the effects, and not for
# one of them, if it is transformed or multiplies them.
_FEW = 4


def gaussian_effects(density: Density) -> list[Variable]:
    """Variables whose joint prior is normal given the rest, if the rest scales some of them."""
    if all(v.free.size == 1 for v in density.variables):
        return []
    totals = density.unconstrained([term.total for term in density.terms], density.variables)
    terms = {term.rv: node for term, node in zip(density.terms, totals, strict=True)}
    priors = {v: terms[v.rv] + _log_jacobian(density, v) for v in density.variables}
    block: list[Variable] = []
    for v in sorted(density.variables, key=lambda v: -v.free.size):
        inputs = [w.free for w in (*block, v)]
        if v.free.size <= _FEW and (_is_bent(v) or _spoils(totals, block, v)):
            continue
        involved = (priors[w] for w in (*block, v) if v.free in priors[w].sources)
        if not any(decompose(prior, inputs).predictors for prior in involved):
            block.append(v)
    scaled = any(_is_scaled(totals, priors[v], block, v) for v in block if v.free.size > 1)
    return [v for v in density.variables if v in block] if scaled else []


def _log_jacobian(density: Density, v: Variable) -> Node:
    node = total(v.log_jacobian.node, v.log_jacobian.size)
    return density.unconstrained([node], density.variables)[0]


def _is_bent(v: Variable) -> bool:
    return v.backward not in affine_nodes([v.backward], [v.free])


def _spoils(totals: Sequence[Node], block: Sequence[Variable], v: Variable) -> bool:
    """Whether something that is affine in the block would not be so if `v` joined it."""
    inputs = [w.free for w in block]
    return not affine_nodes(totals, inputs) <= affine_nodes(totals, [*inputs, v.free])


def _is_scaled(totals: Sequence[Node], prior: Node, block: Sequence[Variable], v: Variable) -> bool:
    """Whether a variable outside the block enters the prior of `v`, or multiplies `v` itself."""
    inputs = frozenset(w.free for w in block)
    if not prior.sources <= inputs:
        return True
    affine, zeros = affine_nodes(totals, [v.free]), dict.fromkeys(inputs, 0.0)
    for node in ancestry(totals, through=[v.free]):
        if node in affine and node.op.bilinear:
            own, other = sorted(node.args, key=lambda arg: arg not in affine)
            # A residual over its scale is no effect, and is told from one by the data in it.
            if not other.sources <= inputs and substitute([own], zeros)[0].equals(0):
                return True
    return False
