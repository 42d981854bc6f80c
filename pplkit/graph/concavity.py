"""Prove a log density concave, by the composition rules of disciplined convex programming."""

from pplkit.graph.node import Bend, Node, ancestry


def is_concave(output: Node) -> bool:
    """If so the density has one mode and tails no heavier than exponential."""
    bends: dict[Node, Bend] = {}
    for node in ancestry([output]):
        bends[node] = node.op.bend(node, [bends[arg] for arg in node.args])
    return bends[output].concave
