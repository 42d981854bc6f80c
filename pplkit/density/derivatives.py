"""Reverse-mode differentiation of nodes. PyTensor supplies each op's own derivative."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor.elemwise import Elemwise
from scipy import sparse

from pplkit.density.algebra import apply, concat, gather, log, switch, take
from pplkit.density.foreign import Foreign, Tensor
from pplkit.density.linear import linear, scatter, total
from pplkit.density.lower import Lowering
from pplkit.density.matrices import matmul, solve, transpose
from pplkit.density.node import Node, Operand, Range, ancestry, const
from pplkit.density.rewrite import rebuild

# The relative step for an op with no derivative: small, yet safe to difference a second time.
_STEP = 1e-4


def gradient(outputs: Sequence[tuple[Node, Node]], inputs: Sequence[Node]) -> list[Node]:
    """The derivative of sum(weight * output) over (output, weight) pairs, by each input."""
    weights: dict[Node, Node] = {}
    # Nodes with elements that may be unused, and so may hold NaN without harm.
    partly_used: set[Node] = set()
    for output, weight in outputs:
        share = total(weight) if output.size == 1 else weight
        weights[output] = weights.get(output, const(0)) + share
    order = ancestry([output for output, _ in outputs], through=inputs)
    varying = set(order)
    for node in reversed(order):
        if node not in weights or not node.args:
            continue
        wanted = [arg in varying for arg in node.args]
        for i, share in _shares(node, weights[node], wanted, node in partly_used):
            arg = node.args[i]
            weights[arg] = weights[arg] + share if arg in weights else share
            if node in partly_used or _skips_elements(node):
                partly_used.add(arg)
    return [weights.get(x, const(0)) for x in inputs]


def _skips_elements(node: Node) -> bool:
    if node.is_map("switch"):
        return not any(branch.equals(-np.inf) for branch in node.args[1:])
    if node.kind == "gather" or (node.kind == "linear" and sparse.issparse(node.data)):
        used = node.data if node.kind == "gather" else node.data.indices
        return not np.bincount(used, minlength=node.args[0].size).all()
    return node.kind == "take" or node.is_map("maximum", "minimum", "chain")


def _shares(
    node: Node, weight: Node, wanted: list[bool], careful: bool
) -> Iterator[tuple[int, Node]]:
    """What each wanted argument receives of the weight on `node`."""
    x = node.args[0]
    if node.kind in ("map", "power"):
        for i, arg in enumerate(node.args):
            if wanted[i] and (share := _elementwise_share(node, i, weight, careful)):
                yield i, total(share, node.size) if arg.size == 1 else share
    elif node.kind == "gather":
        yield 0, scatter(weight, node.data, x.size, node.size)
    elif node.kind == "concat":
        start = 0
        for i, arg in enumerate(node.args):
            if wanted[i]:
                yield i, gather(weight, start + np.arange(arg.size))
            start += arg.size
    elif node.kind == "linear":
        yield 0, linear(node.data.T.tocsr() if sparse.issparse(node.data) else node.data.T, weight)
    elif node.kind == "take":
        yield 0, scatter(weight, node.args[1], x.size, node.size)
    elif node.kind == "scatter":
        yield 0, take(weight, node.args[1])
    elif node.kind == "call":
        yield from _foreign_shares(node, weight, wanted)
    else:
        yield from ((i, share) for i, share in _matrix_shares(node, weight) if wanted[i])


def _elementwise_share(node: Node, i: int, weight: Node, careful: bool) -> Node | None:
    if node.kind == "power":
        slope = node.data * node.args[0] ** (node.data - 1)
    elif node.data.op is None or (node.is_map("switch") and i == 0):
        return None
    elif node.is_map("switch"):
        if any(branch.equals(-np.inf) for branch in node.args[1:]):
            return weight  # where the guard fails there is no density to differentiate
        return switch(node.args[0], *((weight, 0.0) if i == 1 else (0.0, weight)))
    elif node.is_map("add", "sub"):
        return -weight if i == 1 and node.is_map("sub") else weight
    elif node.is_map("mul", "chain"):
        slope = node.args[1 - i]
        careful = careful or node.is_map("chain")
    else:
        variables, derivative = _scalar_derivative(node.data.op, len(node.args), i)
        known = {v: Tensor(arg, (node.size,)) for v, arg in zip(variables, node.args, strict=True)}
        slope = Lowering(known)(derivative[0]).node if derivative else _differenced(node, i, 1.0)
    return apply("chain" if careful else "mul", weight, slope)


@cache
def _scalar_derivative(op: Any, arity: int, i: int) -> tuple[list[Any], Any]:
    variables = [pt.dvector() for _ in range(arity)]
    output = Elemwise(op)(*variables)
    return variables, _pullback({output: pt.ones_like(output)}, [variables[i]])


def _pullback(weights: dict[Any, Any], variables: list[Any]) -> list[Any] | None:
    """None if PyTensor has no derivative, as for a black-box likelihood."""
    try:
        return list(grad(None, variables, known_grads=weights, disconnected_inputs="ignore"))
    except (NotImplementedError, MethodNotDefined, NullTypeGradError):
        return None


def _differenced(node: Node, i: int, moved: Operand) -> Node:
    """The central difference of `node` when the elements `moved` of argument i change together."""
    # The floor keeps the step's own size out of the second derivative.
    size = apply("abs", node.args[i]) + float(node.args[i].range < Range.POSITIVE)
    step = _STEP * apply("exp", apply("floor", log(size))) * moved
    sides = (
        [x + sign * step if j == i else x for j, x in enumerate(node.args)] for sign in (1, -1)
    )
    up, down = (rebuild(node, args) for args in sides)
    return (up - down) / (2.0 * (step if node.kind == "map" else total(step, node.args[i].size)))


def _foreign_shares(node: Node, weight: Node, wanted: list[bool]) -> Iterator[tuple[int, Node]]:
    operation: Foreign = node.data
    variables = [variable.type() for variable in operation.apply.inputs]
    known = dict(zip(variables, operation.values, strict=True))
    for position, arg in zip(operation.varying, node.args, strict=True):
        known[variables[position]] = Tensor(arg, operation.values[position].shape)
    weights, start = {}, 0
    outputs = operation.apply.op.make_node(*variables).outputs
    for output, shape in zip(outputs, operation.shapes, strict=True):
        ids = start + Tensor(node, shape).ids
        known[output], start = Tensor(gather(node, ids), shape), start + ids.size
        if output.dtype.startswith("float"):
            weights[output] = output.type()
            known[weights[output]] = Tensor(gather(weight, ids), shape)
    by = {i: variables[p] for i, p in enumerate(operation.varying) if wanted[i]}
    shares = _pullback(weights, list(by.values())) if weights else []
    if shares is not None:
        lowering = Lowering(known)
        yield from ((i, lowering(share).node) for i, share in zip(by, shares, strict=False))
        return
    for i in by:
        slopes = (_differenced(node, i, moved) for moved in np.eye(node.args[i].size))
        yield i, concat([(total(weight * slope, node.size), 1) for slope in slopes])


def _matrix_shares(node: Node, weight: Node) -> Iterator[tuple[int, Node]]:
    if node.kind == "matmul":
        (stack, m, k, n), (a, b) = node.data, node.args
        yield 0, matmul(weight, transpose(b, stack, k, n), (stack, m, n, k))
        yield 1, matmul(transpose(a, stack, m, k), weight, (stack, k, m, n))
        return
    stack, n = node.data[:2]
    lower = np.tile(np.tri(n).ravel(), stack)
    if node.kind == "solve":
        k, transposed = node.data[2:]
        back = solve(node.args[0], weight, (stack, n, k), not transposed)
        left, right = (node, back) if transposed else (back, node)
        yield 0, matmul(left, transpose(right, stack, n, k), (stack, n, k, n)) * -lower
        yield 1, back
        return
    # Murray (2016), Differentiation of the Cholesky decomposition, in its symmetric form.
    shape, halved = (stack, n, n), lower - np.tile(np.eye(n).ravel(), stack) / 2
    inner = matmul(transpose(node, *shape), weight * lower, (stack, n, n, n)) * halved
    once = transpose(solve(node, inner, shape, transposed=True), *shape)
    twice = solve(node, once, shape, transposed=True)
    yield 0, 0.5 * (twice + transpose(twice, *shape))
