"""Prove a log density concave, by the composition rules of disciplined convex programming."""

from scipy import sparse

from pplkit.density.node import Node, ancestry

# What is proved of a node: (convex, concave). An affine node is both.
type Shape = tuple[bool, bool]


def is_concave(output: Node) -> bool:
    """If so the density has one mode and tails no heavier than exponential."""
    shapes: dict[Node, Shape] = {}
    for node in ancestry([output]):
        shapes[node] = _shape(node, [shapes[arg] for arg in node.args])
    return shapes[output][1]


def _shape(node: Node, args: list[Shape]) -> Shape:
    if not args:
        return True, True
    if node.kind in ("gather", "concat") or node.is_map("add"):
        return all(arg[0] for arg in args), all(arg[1] for arg in args)
    if node.is_map("sub"):
        return args[0][0] and args[1][1], args[0][1] and args[1][0]
    if node.kind == "linear" or (node.is_map("mul") and node.args[0].constant):
        weights = node.data if node.kind == "linear" else node.args[0].data
        weights = weights.data if sparse.issparse(weights) else weights
        shape = args[-1]
        if all(shape) or weights.min() >= 0:
            return shape
        return (shape[1], shape[0]) if weights.max() <= 0 else (False, False)
    if node.kind == "matmul" and any(arg.constant for arg in node.args):
        affine = all(all(arg) for arg in args)
        return affine, affine
    if node.is_map("abs") or (node.kind == "power" and node.data == 2):
        return all(args[0]), False
    if node.is_map("exp", "softplus"):
        return args[0][0], False
    return False, node.is_map("log", "log1p") and args[0][1]
