"""Keep the digits of log Γ(a + k) − log Γ(a), which are all lost once a is large."""

from collections.abc import Sequence

import numpy as np

from pplkit.graph.derivatives import gradient
from pplkit.graph.node import Node, ancestry, const, symbol
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.rewrite import rebuilt, substitute

# Past this the first term left out of Stirling's series is below 1e-14.
_STIRLING = 1e4


def log_rising(a: Node, k: Node) -> Node:
    """Return log Γ(a + k) - log Γ(a); for large `a` by Stirling's series, whose big terms cancel."""
    series = (a - 0.5) * fn.log1p(k / a) + k * (fn.log(a + k) - 1.0) - k / (12.0 * a * (a + k))
    return fn.switch(fn.lt(a, _STIRLING), fn.gammaln(a + k) - fn.gammaln(a), series)


def without_cancelling_gammas(rows: Node) -> Node:
    """Return the same rows by way of `log_rising`, if all their log Γ terms pair off so.

    A search that strays to a concentration of 1e17 would otherwise find peaks in the rounding
    error. One concentration for all rows is left alone: it has a log scale, where steps are short.
    """
    gammas = [node for node in ancestry([rows]) if node.op is fn.gammaln]
    shifted = {node: node.args[0].args for node in gammas if _is_shifted(node.args[0])}
    if not shifted or any(node.size == 1 for node in gammas):
        return rows
    stand_ins = {node: symbol("log gamma", node.size) for node in gammas if node not in shifted}

    def rule(node: Node, args: Sequence[Node]) -> Node | None:
        if node not in shifted:
            return stand_ins.get(node)
        k, a = shifted[node]
        return rebuilt([fn.gammaln(a)], lambda x, _: stand_ins.get(x))[0] + log_rising(a, k)

    (paired,) = rebuilt([rows], rule)
    weights = const(np.random.default_rng(0).uniform(1, 2, paired.size))
    slopes = gradient([(paired, weights)], list(stand_ins.values()))
    if not (slopes and all(x.constant and np.allclose(x.data, 0) for x in slopes)):
        return rows
    return substitute([paired], dict.fromkeys(stand_ins.values(), 0.0))[0]


def _is_shifted(x: Node) -> bool:
    return x.op is fn.add and x.args[0].constant
