"""Lengthen a model's variables by random draws: for groups not yet seen, and for the future."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from pplkit.cache import cached
from pplkit.density.model import Density
from pplkit.density.predictions import drawn
from pplkit.density.variable import Variable, family_of
from pplkit.errors import InputError, NotApplicableError
from pplkit.graph.lowering.lower import Lowering
from pplkit.graph.lowering.tensor import Shape, Tensor, broadcast
from pplkit.graph.node import Node, const
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops.draws import standard_normal
from pplkit.graph.ops.linear import running
from pplkit.graph.ops.moves import concat, gather, restrict
from pplkit.numerics.arrays import Array
from pplkit.structure.dependence import pattern

# For each variable, the axis to lengthen and by how much.
type Plan = dict[Variable, tuple[int, int]]


@dataclass(frozen=True)
class Unseen:
    """The new `data` index `table` along `axis`, up to `count` groups past those it has."""

    data: str
    table: Tensor
    axis: int
    count: int


def unseen_groups(density: Density, variable: Any, new: Mapping[Any, Array]) -> Iterator[Unseen]:
    """Behind a variable, or the priors of the free ones."""
    roots = [x for rv in (variable, *density.graphs.free) for x in rv.owner.inputs]
    lower = density.lowering(new)
    for found in ancestors(roots, blockers=density.graphs.values):
        if not (apply := found.owner) or not isinstance(apply.op, AdvancedSubtensor):
            continue
        for place, index in enumerate(apply.inputs[1:]):
            given = [x.name for x in ancestors([index]) if x in new and x.name]
            if given and index.dtype != "bool" and (values := lower(index).node).constant:
                table, axis = density.lower(apply.inputs[0]), apply.op.idx_list.index(place)
                count = int(values.data.max()) + 1 - table.shape[axis]
                if count > 0 and table.node.sources:
                    yield Unseen(given[0], table, axis, count)


@cached
def looked_up(density: Density) -> set[Node]:
    """The variables in tables that are indexed by more places than they have, as groups' are."""
    found: set[Node] = set()
    for x in ancestors(density.graphs.terms.values()):
        if x.owner and isinstance(x.owner.op, AdvancedSubtensor):
            table = density.lower(x.owner.inputs[0])
            found |= table.node.sources if density.lower(x).size > table.size else set()
    return found


def of_each_group(density: Density, value: Tensor, axis: int) -> Iterator[tuple[Variable, int]]:
    """The variables, each with its axis, that give each place along `axis` elements of its own."""
    place = np.indices(value.shape)[axis].ravel()
    for v in (v for v in density.variables if v.node in value.node.sources):
        rows, columns = pattern(value.node, value.size, v.node).nonzero()
        for own, index in enumerate(np.indices(v.shape)):
            if v.shape[own] == value.shape[axis] and (index.ravel()[columns] == place[rows]).all():
                yield v, own
                break


def with_parents(density: Density, plan: Plan) -> Plan:
    """With the variables that give each of those groups a prior of its own."""
    for v in reversed(density.variables):
        if v in plan and not v.rv.owner.op.ndim_supp:
            axis, count = plan[v]
            for parameter in v.rv.owner.op.dist_params(v.rv.owner):
                value = Tensor(broadcast(density.lower(parameter), v.shape), v.shape)
                plan |= {w: (own, count) for w, own in of_each_group(density, value, axis)}
    return plan


def time_axis(rv: Any) -> int | None:
    """Of a series."""
    family = family_of(rv)
    if family == "RandomWalk":
        return rv.ndim - 1 - rv.owner.inputs[1].owner.op.ndim_supp
    return rv.ndim - 1 if family in ("AutoRegressive", "GARCH11", "EulerMaruyama") else None


def lengthened(density: Density, plan: Plan, new: Mapping[Any, Any]) -> dict[Any, Any]:
    """`new`, with the longer value of each variable in the plan."""
    known = dict(new)
    for v in (v for v in density.variables if v in plan):
        value = continued(density.lowering(known), v.rv, Tensor(v.node, v.shape), *plan[v])
        known |= dict.fromkeys([v.rv, density.graphs.values[v.rv]], value)
    return known


def continued(lower: Lowering, rv: Any, past: Tensor, axis: int, count: int) -> Tensor:
    """`past` with `count` more places along an axis, drawn from the distribution of `rv`."""
    length = past.shape[axis]
    shape = _with_length(past.shape, axis, length + count)
    ids = np.take(np.arange(np.prod(shape)).reshape(shape), length + np.arange(count), axis)
    try:
        node = _continuation(lower, rv, past, axis, shape, ids)
    except (ValueError, IndexError) as error:
        raise InputError(
            f"The prior of {rv.name} reads values for its {length:,} fitted places only. Put them "
            f"in pm.Data, and give them for all {length + count:,} ({error})."
        ) from error
    if node is None:
        raise NotApplicableError(f"{rv.name} is {family_of(rv)}, which cannot be lengthened.")
    places = np.concatenate([past.ids, past.size + np.arange(ids.size).reshape(ids.shape)], axis)
    return Tensor(gather(concat([(past.node, past.size), (node, ids.size)]), places), shape)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _continuation(
    lower: Lowering, rv: Any, past: Tensor, axis: int, shape: Shape, ids: Array
) -> Node | None:
    family, inputs = family_of(rv), rv.owner.inputs
    if family == "ZeroSumNormal":  # the new effects are free of the old ones' constraint
        (sd, *_) = rv.owner.op.dist_params(rv.owner)
        return restrict(broadcast(lower(sd), shape), ids.ravel()) * standard_normal(ids.size)
    if time_axis(rv) != axis:
        is_own_axis = axis >= rv.ndim - rv.owner.op.ndim_supp
        return None if is_own_axis else drawn(lower, rv, shape, ids)
    if family == "AutoRegressive":
        return _autoregression(rv.owner.op, lower(inputs[0]), lower(inputs[1]), past, ids.shape[-1])
    if family != "RandomWalk":
        return None
    steps = _with_length(shape, axis, shape[axis] - 1)
    last = np.take(np.arange(np.prod(steps)).reshape(steps), np.arange(-ids.shape[axis], 0), axis)
    if (changes := drawn(lower, inputs[1], steps, last)) is None:
        return None
    end = np.broadcast_to(np.take(past.ids, [-1], axis), ids.shape)
    return gather(past.node, end) + running(fn.add, changes, ids.shape, axis)


def _autoregression(op: Any, rho: Tensor, sd: Tensor, past: Tensor, count: int) -> Node:
    batch = past.shape[:-1]
    size, full = int(np.prod(batch, dtype=int)), (*batch, rho.shape[-1])
    rho = Tensor(broadcast(rho, full), full)
    weights = [gather(rho.node, rho.ids[..., i]) for i in range(full[-1])]
    level = weights.pop(0) if op.constant_term else const(0)
    values = [gather(past.node, past.ids[..., -lag]) for lag in range(len(weights), 0, -1)]
    noise = Tensor(standard_normal(count * size), (count, size))
    for row in noise.ids:
        lagged = (weight * x for weight, x in zip(weights, reversed(values), strict=False))
        values.append(sum(lagged, level) + broadcast(sd, batch) * gather(noise.node, row))
    joined = concat([(x, size) for x in values[-count:]])
    return gather(joined, noise.ids.T)
