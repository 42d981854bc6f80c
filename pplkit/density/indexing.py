"""Lower the PyTensor ops that only move elements about.

Such an op is run once on the elements' positions; its result is then the index of a `gather`.
"""

from typing import Any

import numpy as np
from pytensor.tensor.subtensor import indices_from_subtensor

from pplkit.density.algebra import apply, concat, gather, take
from pplkit.density.foreign import Tensor, perform
from pplkit.density.linear import scatter
from pplkit.density.node import Array, Node, const

# Which inputs of each op are the data; the others say where they go.
_DATA_INPUTS = {
    "DimShuffle": slice(1),
    "Reshape": slice(1),
    "Alloc": slice(1),
    "Split": slice(1),
    "Repeat": slice(1),
    "ExtractDiag": slice(1),
    "Subtensor": slice(1),
    "AdvancedSubtensor": slice(1),
    "AdvancedSubtensor1": slice(1),
    "IncSubtensor": slice(2),
    "AdvancedIncSubtensor": slice(2),
    "AdvancedIncSubtensor1": slice(2),
    "MakeVector": slice(None),
    "Join": slice(None),
}


class VaryingShapeError(Exception):
    """The shape of a value depends on a parameter."""


def tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(const(value), np.shape(value))


def broadcast(x: Tensor, shape: tuple[int, ...]) -> Node:
    if x.shape == shape or (x.node.size == 1 and 0 not in shape):
        return x.node
    return gather(x.node, np.broadcast_to(x.ids, shape))


def row(x: Any, i: int) -> Any:
    if not isinstance(x, Tensor):
        return x[i]
    width = x.size // x.shape[0]
    return Tensor(gather(x.node, i * width + np.arange(width)), x.shape[1:])


def stack(rows: list[Any]) -> Tensor:
    tensors = [tensor(value) for value in rows]
    return Tensor(concat([(t.node, t.size) for t in tensors]), (len(rows), *tensors[0].shape))


def moved(node: Any, values: list[Any]) -> list[Tensor] | None:
    """The outputs of an op that moves elements, or None for any other op."""
    name = type(getattr(node.op, "core_op", node.op)).__name__
    if name in ("ARange", "Nonzero", "AllocEmpty", "Eye", "Unique"):
        raise VaryingShapeError
    if name not in _DATA_INPUTS:
        return None
    data = range(len(values))[_DATA_INPUTS[name]]
    if name == "Join" and node.inputs[0].ndim == 0:
        data = data[1:]  # the axis is an input in some PyTensor versions
    if any(isinstance(value, Tensor) for i, value in enumerate(values) if i not in data):
        if "Inc" in name:
            return None
        if name in ("Subtensor", "AdvancedSubtensor") and hasattr(node.op, "idx_list"):
            return [_looked_up(node, values)]
        raise VaryingShapeError
    if "Inc" in name and not getattr(node.op, "core_op", node.op).set_instead_of_inc:
        return _incremented(node, values)
    tensors = [tensor(values[i]) for i in data]
    positions, start = list(values), 0
    for i, t in zip(data, tensors, strict=True):
        positions[i], start = start + t.ids, start + t.size
    joined = concat([(t.node, t.size) for t in tensors])
    return [Tensor(gather(joined, ids), ids.shape) for ids in _run(node, positions, data)]


def _run(node: Any, positions: list[Any], data: range) -> list[Array]:
    if any(node.inputs[i].dtype not in ("float64", "int64") for i in data):
        # A narrow type could not hold the positions.
        if type(node.op).__name__ == "MakeVector":
            return [np.array(positions)]
        inputs = [v.astype("int64") if i in data else v for i, v in enumerate(node.inputs)]
        node = node.op.make_node(*inputs)
    return [np.asarray(ids, dtype=np.intp) for ids in perform(node, positions)]


def _incremented(node: Any, values: list[Any]) -> list[Tensor] | None:
    if not hasattr(node.op, "idx_list") or getattr(node.op, "ignore_duplicates", False):
        return None
    x, y = tensor(values[0]), tensor(values[1])
    places = np.asarray(x.ids[indices_from_subtensor(values[2:], node.op.idx_list)])
    added = scatter(broadcast(y, places.shape), places, x.size, places.size)
    return [Tensor(x.node + added, x.shape)]


def _looked_up(node: Any, values: list[Any]) -> Tensor:
    """Index by discrete parameters: the position is linear in each of them."""
    x = tensor(values[0])
    index = list(indices_from_subtensor(values[1:], node.op.idx_list))
    varying = {axis: entry for axis, entry in enumerate(index) if isinstance(entry, Tensor)}
    masks = any(getattr(variable, "dtype", "") == "bool" for variable in node.inputs[1:])
    if masks or len(varying) < sum(isinstance(value, Tensor) for value in values[1:]):
        raise VaryingShapeError
    for axis, entry in varying.items():
        index[axis] = np.zeros(entry.shape, np.intp)
    first = np.asarray(x.ids[tuple(index)])
    position = const(first)
    for axis, entry in varying.items():
        # Indexing a ramp with the index's own positions shows which element goes where.
        ramp = np.arange(entry.size).reshape(-1, *[1] * (len(x.shape) - axis - 1))
        ramp = np.broadcast_to(ramp, (*x.shape[:axis], entry.size, *x.shape[axis + 1 :]))
        chosen = gather(entry.node, ramp[(*index[:axis], entry.ids, *index[axis + 1 :])])
        wrapped = chosen + x.shape[axis] * apply("lt", chosen, 0.0)
        position = position + wrapped * float(np.prod(x.shape[axis + 1 :]))
    return Tensor(take(x.node, position), first.shape)
