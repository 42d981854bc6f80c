"""Reverse-mode differentiation, by chaining each op's own rule."""

from collections.abc import Sequence

from pplkit.clock import check_time
from pplkit.graph.node import Node, ancestry, const
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops import linear


def gradient(
    outputs: Sequence[tuple[Node, Node]], inputs: Sequence[Node], careful: bool = False
) -> list[Node]:
    """The derivative of sum(weight * output) over (output, weight) pairs, by each input.

    If `careful`, an output may be NaN without harm wherever its weight is zero.
    """
    weights: dict[Node, Node] = {}
    for output, weight in outputs:
        share = linear.total(weight) if output.size == 1 else weight
        weights[output] = weights.get(output, const(0)) + share
    order = ancestry(weights, through=inputs)
    varying = set(order)
    # Where a zero weight may meet an infinite slope: at unused elements and infinite bounds.
    doubtful = _past_infinite_constants(order) | (set(weights) if careful else set())
    for node in reversed(order):
        if node not in weights:
            continue
        check_time()
        weight, wanted = weights[node], [arg in varying for arg in node.args]
        passes_all = weight.constant and fn.is_guard(node)
        if node in doubtful or (not passes_all and node.op.skips_elements(node)):
            doubtful.update(node.args)
        for i, share in node.op.pull_back(node, weight, wanted, node in doubtful):
            if wanted[i]:
                arg = node.args[i]
                weights[arg] = weights[arg] + share if arg in weights else share
    return [weights.get(x, const(0)) for x in inputs]


def _past_infinite_constants(order: Sequence[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in order:
        infinite = any(arg.constant and not arg.finite for arg in node.args)
        own = infinite and not fn.is_guard(node) and node.op not in fn.COMPARISONS
        if own or not found.isdisjoint(node.args):
            found.add(node)
    return found
