"""Lower PyTensor graphs to nodes, by running them on values whose shapes are known."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.random.op import RNGConsumerOp

from pplkit.density import algebra, indexing, matrices
from pplkit.density.algebra import apply, gather, switch
from pplkit.density.elementwise import function_of
from pplkit.density.foreign import Foreign, Tensor, perform, wraps_a_graph
from pplkit.density.graphs import without_labels
from pplkit.density.indexing import VaryingShapeError, broadcast, tensor
from pplkit.density.linear import fold
from pplkit.density.node import Node, const
from pplkit.density.rewrite import call
from pplkit.errors import NotApplicableError


class Lowering:
    """Values of PyTensor variables, given those of some. `rng` permits random draws."""

    def __init__(self, known: Mapping[Any, Any], rng: np.random.Generator | None = None) -> None:
        self.known, self.rng = dict(known), rng
        self._given = set(known)

    def __call__(self, variable: Any) -> Tensor:
        try:
            return tensor(self.value(variable))
        except VaryingShapeError:
            # Some inner shape depends on a parameter, so PyTensor runs the expression whole.
            inputs = [v for v in ancestors([variable], blockers=self._given) if self._is_leaf(v)]
            whole = OpFromGraph(inputs, [variable]).make_node(*inputs)
            return _foreign(whole, [self.value(v) for v in inputs])[0]

    def _is_leaf(self, variable: Any) -> bool:
        return variable in self._given or isinstance(variable, SharedVariable)

    def value(self, variable: Any) -> Any:
        """A `Tensor`, or the concrete value of a variable that depends on none."""
        for node in toposort([variable], blockers=self.known):
            outputs = self._outputs(node, [self._known(v) for v in node.inputs])
            for output, value in zip(node.outputs, outputs, strict=True):
                self.known.setdefault(output, _settled(value, output))
        return self._known(variable)

    def _known(self, variable: Any) -> Any:
        if variable not in self.known:
            if isinstance(variable, Constant):
                return variable.data
            value = variable.get_value()
            is_rng = isinstance(value, np.random.Generator)
            self.known[variable] = self.rng if is_rng else value
        return self.known[variable]

    def _outputs(self, node: Any, values: list[Any]) -> Sequence[Any]:
        op = node.op
        varying = any(isinstance(value, Tensor) for value in values)
        if isinstance(op, CAReduce) and node.inputs[0].ndim == 0 and op.axis:
            return values  # PyTensor lets a scalar be summed along its last axis
        if wraps_a_graph(op):
            return self._inline(*_inner_graph(node), values)
        if ".xtensor." in type(op).__module__:
            if type(op).__name__ in ("TensorFromXTensor", "XTensorFromTensor", "Rename"):
                return values
            return self._inline(*without_labels(node), values)
        if isinstance(op, RNGConsumerOp) and (self.rng is None or varying):
            raise NotApplicableError(
                f"{node.outputs[-1]} is random but is not a variable of the model. Give it a "
                "name in the model instead of using .dist()."
            )
        for kind in type(getattr(op, "core_op", op)).__mro__:
            rule = _RULES.get(kind.__name__)
            if rule and (varying or kind.__name__ in ("Elemwise", "Scan")):
                result = rule(node, *values)
                if result is not NotImplemented:
                    return result if isinstance(result, list) else [result]
        if not varying:
            return perform(node, values)
        return indexing.moved(node, values) or _foreign(node, values)

    def _inline(self, inputs: list[Any], outputs: list[Any], values: list[Any]) -> list[Any]:
        inner = Lowering(dict(zip(inputs, values, strict=True)), self.rng)
        return [inner.value(output) for output in outputs]


def _inner_graph(node: Any) -> tuple[list[Any], list[Any]]:
    op = getattr(node.op, "core_op", node.op)
    if not isinstance(node.op, Blockwise):
        return op.inner_inputs, op.inner_outputs
    batched = [variable.type() for variable in node.inputs]
    replacements = dict(zip(op.inner_inputs, batched, strict=True))
    return batched, vectorize_graph(op.inner_outputs, replacements)


def _settled(value: Any, variable: Any) -> Any:
    """A tensor that has turned out to be constant, as an array."""
    if not (isinstance(value, Tensor) and value.node.constant):
        return value
    array = algebra.spread(value.node, value.size).data.reshape(value.shape)
    # Floats stay in double precision: PyTensor would take the log of an int8 in half precision.
    return array if variable.dtype.startswith("float") else array.astype(variable.dtype)


def _foreign(node: Any, values: Sequence[Any]) -> list[Tensor]:
    operation = Foreign(node, values)
    args = [(values[i].node, values[i].size) for i in operation.varying]
    joined, start, outputs = call(operation, args, operation.size), 0, []
    for shape in operation.shapes:
        ids = start + Tensor(joined, shape).ids
        outputs.append(Tensor(gather(joined, ids), shape))
        start += ids.size
    return outputs


def _is_true(x: Node) -> Node:
    return 1.0 - apply("eq", x, 0.0)


def _cast(op: Any, x: Node) -> Node:
    dtype = op.o_type.dtype
    return x if dtype.startswith("float") else _is_true(x) if dtype == "bool" else apply("trunc", x)


def _or(a: Node, b: Node) -> Node:
    if a.equals(1) or b.equals(0):
        return a
    return b if a.equals(0) or b.equals(1) else apply("maximum", a, b)


def _divided(a: Node, b: Node) -> Node:
    if all(x.whole for x in a.sources | b.sources):
        return apply("div", a, b)  # 49 times the reciprocal of 49 is less than 1
    if a.is_map("add", "sub") and any(x.constant and not x.finite for x in a.args):
        # A standardised bound: as good as infinite, but with no infinity times zero in its slopes.
        a = apply(
            a.data, *(const(np.clip(x.data, -1e50, 1e50)) if x.constant else x for x in a.args)
        )
    return a / b


_SCALAR_RULES: dict[type, Callable[..., Node]] = {
    ps.Add: lambda *args: reduce(Node.__add__, args),
    ps.Mul: lambda *args: reduce(Node.__mul__, args),
    ps.AND: lambda *args: reduce(Node.__mul__, args),
    ps.OR: lambda *args: reduce(_or, args),
    ps.Invert: lambda x: 1.0 - x,
    ps.Neg: Node.__neg__,
    ps.XOR: lambda a, b: 1.0 - apply("eq", a, b),
    ps.TrueDiv: _divided,
    ps.Reciprocal: lambda x: x**-1.0,
    ps.Sqr: lambda x: x**2.0,
    ps.Sqrt: lambda x: x**0.5,
    ps.Identity: lambda x: x,
    ps.Second: lambda _, x: x,
    ps.Clip: lambda x, low, high: switch(
        apply("lt", x, low), low, switch(apply("lt", high, x), high, x)
    ),
    ps.LT: lambda a, b: apply("lt", a, b),
    ps.GT: lambda a, b: apply("lt", b, a),
    ps.LE: lambda a, b: apply("le", a, b),
    ps.GE: lambda a, b: apply("le", b, a),
    ps.EQ: lambda a, b: apply("eq", a, b),
    ps.NEQ: lambda a, b: 1.0 - apply("eq", a, b),
    ps.IsNan: lambda x: apply("isnan", x),
    ps.IsInf: lambda x: apply("isinf", x),
    ps.Sign: lambda x: apply("sign", x),
    ps.Floor: lambda x: apply("floor", x),
    ps.Ceil: lambda x: -apply("floor", -x),
}


def _elementwise(node: Any, *values: Any) -> Any:
    op = getattr(node.op, "scalar_op", node.op)
    dtype = node.outputs[0].dtype
    varying = any(isinstance(value, Tensor) for value in values)
    bitwise = isinstance(op, ps.AND | ps.OR | ps.Invert | ps.XOR) and dtype != "bool"
    if len(node.outputs) > 1 or bitwise or (not varying and "int" in dtype):
        return NotImplemented
    tensors = [tensor(value) for value in values]
    shape = np.broadcast_shapes(*(t.shape for t in tensors))
    args = [broadcast(t, shape) for t in tensors]
    if isinstance(op, ps.Cast):
        whole = "int" in dtype and not node.inputs[0].dtype.startswith("float")
        return Tensor(args[0] if whole else _cast(op, args[0]), shape)
    if isinstance(op, ps.TrueDiv) and not varying:
        with np.errstate(all="ignore"):  # a product with the reciprocal could miss a whole number
            return np.asarray(np.true_divide(*values, dtype=float))
    rule = _SCALAR_RULES.get(type(op))
    return Tensor(rule(*args) if rule else apply(function_of(op), *args), shape)


def _reduction(node: Any, x: Tensor) -> Any:
    axes = range(len(x.shape)) if node.op.axis is None else node.op.axis
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    if x.size == 0:
        return perform(node, [np.zeros(x.shape)])
    ids = x.ids.transpose(*kept, *axes).reshape(int(np.prod(shape, dtype=int)), -1)
    op = node.op.scalar_op
    if isinstance(op, ps.AND | ps.OR):
        truth = x.node if node.inputs[0].dtype == "bool" else _is_true(x.node)
        if truth.size == 1:
            return Tensor(truth, shape)
        if isinstance(op, ps.AND):
            return Tensor(apply("eq", fold("add", truth, ids), ids.shape[1]), shape)
        return Tensor(apply("lt", 0.0, fold("add", truth, ids)), shape)
    name = function_of(op).name
    if name not in ("add", "mul", "maximum", "minimum"):
        return NotImplemented
    return Tensor(fold(name, x.node, ids), shape)


def _cumulative(node: Any, x: Tensor) -> Any:
    """In log n passes, each combining every element with the one 2**pass places before it."""
    if isinstance(node.op, Blockwise) or node.op.axis is None:
        return NotImplemented
    axis, out, step = node.op.axis, x.node, 1
    position = np.indices(x.shape)[axis]
    while step < x.shape[axis]:
        padded = algebra.concat([(out, x.size), (const(node.op.mode == "mul"), 1)])
        earlier = gather(padded, np.where(position >= step, np.roll(x.ids, step, axis), x.size))
        out, step = apply(node.op.mode, out, earlier), 2 * step
    return Tensor(out, x.shape)


def _guard(node: Any, value: Any, *conditions: Any) -> Any:
    """PyMC's parameter checks give minus infinity; other assertions are taken on trust."""
    if not getattr(node.op, "can_be_replaced_by_ninf", False):
        return value
    holds = reduce(Node.__mul__, (tensor(condition).node for condition in conditions))
    return Tensor(switch(holds, tensor(value).node, -np.inf), tensor(value).shape)


def _stacked(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], Node, Node]:
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return stack, broadcast(a, stack + a.shape[-2:]), broadcast(b, stack + b.shape[-2:])


def _product(node: Any, left: Any, right: Any) -> Any:
    if node.outputs[0].dtype == "bool":
        return NotImplemented
    a, b = tensor(left), tensor(right)
    stack, x, y = _stacked(a, b)
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k != b.shape[-2]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    out = matrices.matmul(x, y, (int(np.prod(stack, dtype=int)), m, k, n))
    return Tensor(out, (*stack, m, n))


def _cholesky(node: Any, x: Tensor) -> Any:
    if not getattr(node.op, "core_op", node.op).lower:
        return NotImplemented
    n = x.shape[-1]
    return Tensor(matrices.cholesky(x.node, x.size // n**2, n), x.shape)


def _solve_triangular(node: Any, left: Any, right: Any) -> Any:
    op = getattr(node.op, "core_op", node.op)
    if op.unit_diagonal:
        return NotImplemented
    a, b = tensor(left), tensor(right)
    n = a.shape[-1]
    if not op.lower:
        a = Tensor(gather(a.node, a.ids.swapaxes(-1, -2)), a.shape)
    if op.b_ndim == 1 and a.size == n * n:  # one matrix for many vectors
        k = b.size // n
        out = matrices.solve(a.node, matrices.transpose(b.node, 1, k, n), (1, n, k), not op.lower)
        return Tensor(matrices.transpose(out, 1, n, k), b.shape)
    columns = b.shape[-1:] if op.b_ndim == 2 else ()
    stack, x, y = _stacked(a, b if columns else Tensor(b.node, (*b.shape, 1)))
    shape = (int(np.prod(stack, dtype=int)), n, columns[0] if columns else 1)
    return Tensor(matrices.solve(x, y, shape, not op.lower), (*stack, n, *columns))


def _scan(node: Any, *values: Any) -> Any:
    """Unroll a forward loop of fixed length, so that it needs no compiler."""
    op, given = node.op, list(values)
    if isinstance(op, Blockwise) or op.info.as_while or op.info.n_mit_mot:
        return NotImplemented
    if isinstance(given[0], Tensor):
        raise VaryingShapeError
    taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
    buffers = [*op.outer_mitsot(given), *op.outer_sitsot(given)]
    histories = [
        [indexing.row(buffer, i) for i in range(-min(lags))]
        for buffer, lags in zip(buffers, taps, strict=True)
    ] + [[] for _ in range(op.info.n_nit_sot)]
    carried = list(op.outer_untraced_sit_sot(given))
    for step in range(int(given[0])):
        inputs = [indexing.row(sequence, step) for sequence in op.outer_seqs(given)]
        inputs += [past[lag] for past, lags in zip(histories, taps, strict=False) for lag in lags]
        inputs += carried + list(op.outer_non_seqs(given))
        rng = next((v for v in inputs if isinstance(v, np.random.Generator)), None)
        inner = Lowering(dict(zip(op.inner_inputs, inputs, strict=True)), rng)
        outputs = [inner.value(output) for output in op.inner_outputs]
        for past, output in zip(histories, outputs, strict=False):
            past.append(output)
        carried = outputs[len(histories) :]
    return [indexing.stack(past) for past in histories] + carried


def _either(node: Any, test: Any, *values: Any) -> list[Tensor]:
    branches, count = [tensor(value) for value in values], node.op.n_outs
    pairs = list(zip(branches[:count], branches[count:], strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        raise VaryingShapeError
    return [Tensor(switch(tensor(test).node, a.node, b.node), a.shape) for a, b in pairs]


def _shape(node: Any, x: Tensor) -> Any:
    return np.array(x.shape, dtype=np.int64)[getattr(node.op, "i", ...)]


def _same(node: Any, x: Tensor, *_: Any) -> Tensor:
    return x


# By class name: several of these have moved between modules in the PyTensor versions supported.
_RULES: dict[str, Callable[..., Any]] = {
    "Elemwise": _elementwise,
    "ScalarOp": _elementwise,
    "CAReduce": _reduction,
    "CumOp": _cumulative,
    "CheckAndRaise": _guard,
    "Dot": _product,
    "Cholesky": _cholesky,
    "SolveTriangular": _solve_triangular,
    "Scan": _scan,
    "IfElse": _either,
    "Shape": _shape,
    "Shape_i": _shape,
    "TypeCastingOp": _same,
    "SpecifyShape": _same,
    "ScalarFromTensor": _same,
    "TensorFromScalar": _same,
    "DeepCopyOp": _same,
}
