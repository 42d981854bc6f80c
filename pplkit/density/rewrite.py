"""Rebuild an expression with other nodes in place of its inputs."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from pplkit.density.algebra import apply, concat, gather, spread, take
from pplkit.density.foreign import Foreign
from pplkit.density.linear import linear, scatter
from pplkit.density.matrices import cholesky, matmul, solve
from pplkit.density.node import Node, Operand, ancestry, as_node, const, shared


def substitute(outputs: Sequence[Node], values: Mapping[Node, Operand]) -> list[Node]:
    """`outputs` with each input in `values` replaced, simplified anew."""
    new = {old: as_node(value) for old, value in values.items()}
    for node in ancestry(outputs, through=values):
        if node not in new:
            new[node] = rebuild(node, [new.get(arg, arg) for arg in node.args])
    return [new.get(node, node) for node in outputs]


def call(operation: Foreign, args: Sequence[tuple[Node, int]], size: int) -> Node:
    """A node that runs `operation.compute` on the full arguments."""
    full = tuple(spread(node, length) for node, length in args)
    if all(arg.constant for arg in full):
        return const(operation.compute(*(arg.data[None] for arg in full)))
    return shared("call", full, size, operation, id(operation))


def random(law: str, size: int, *args: Node) -> Node:
    """Standard "normal" draws, "gamma" draws by shape, or a "category" per row of log weights."""
    return Node("random", args, size, law, finite=True)


def rebuild(node: Node, args: list[Node]) -> Node:
    """The operation of `node` on other arguments."""
    sized = [(arg, old.size) for arg, old in zip(args, node.args, strict=True)]
    match node.kind:
        case "map":
            return apply(node.data, *args)
        case "power":
            return args[0] ** node.data
        case "gather":
            return gather(args[0], node.data)
        case "concat":
            return concat(sized)
        case "linear":
            return linear(node.data, args[0])
        case "take":
            return take(args[0], args[1])
        case "scatter":
            return scatter(args[0], args[1], node.size, node.args[0].size)
        case "matmul":
            return matmul(args[0], args[1], node.data)
        case "cholesky":
            return cholesky(args[0], *node.data)
        case "solve":
            return solve(args[0], args[1], node.data[:3], node.data[3])
        case "random":
            return random(node.data, node.size, *(spread(*pair) for pair in sized))
    return call(node.data, sized, node.size)


def in_each_case(
    outputs: Sequence[tuple[Node, int]], x: Node, cases: Node, count: int
) -> list[Node]:
    """Each (node, length) for `count` values of `x`, which `cases` holds one after another.

    This is `substitute` run `count` times and joined, at the cost of building it once.
    """
    new = {x: cases}

    def copies(node: Node, size: int) -> Node:
        if node not in new:
            return gather(node, np.tile(np.arange(size), count))
        return new[node] if node.size == size else gather(new[node], np.repeat(range(count), size))

    def starts(stride: int, length: int) -> np.ndarray:
        return np.repeat(np.arange(count) * stride, length)

    for node in ancestry([node for node, _ in outputs], through=[x])[1:]:
        first = node.args[0]
        if node.kind in ("map", "power"):
            out = rebuild(node, [copies(arg, node.size) for arg in node.args])
        elif node.kind == "gather":
            out = gather(new[first], np.tile(node.data, count) + starts(first.size, node.size))
        elif node.kind == "linear":
            out = linear(sparse.kron(sparse.eye_array(count), node.data, "csr"), new[first])
        elif node.kind == "take" and first not in new:
            out = take(first, new[node.args[1]])
        elif node.kind == "concat":
            joined = concat([(copies(arg, arg.size), count * arg.size) for arg in node.args])
            ends = np.cumsum([count * arg.size for arg in node.args])
            blocks = np.split(np.arange(ends[-1]), ends[:-1])
            out = gather(joined, np.hstack([block.reshape(count, -1) for block in blocks]))
        else:
            one_by_one = []
            for case in range(count):
                args = [
                    gather(new[a], case * a.size + np.arange(a.size)) if a in new else a
                    for a in node.args
                ]
                one_by_one.append((rebuild(node, args), node.size))
            out = concat(one_by_one)
        new[node] = out
    return [copies(node, size) for node, size in outputs]
