"""The steps of a Gibbs sweep: a draw from the conditional where it is known, else a slice step."""

from dataclasses import dataclass

import numpy as np

from pplkit.density.variable import Variable
from pplkit.graph.node import Node, symbol
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops.moves import concat, gather
from pplkit.graph.rewrite import substitute
from pplkit.numerics.arrays import Array
from pplkit.structure.analysis import Structure
from pplkit.structure.conditionals import Conditional, NormalBlock
from pplkit.structure.dependence import blanket, locality
from pplkit.structure.indicators import flipped
from pplkit.structure.labels import enumerated
from pplkit.structure.links import LinkError

# Variables are drawn jointly only if that leaves a dense factorisation no larger than this.
_MAX_JOINT_DENSE = 100


@dataclass(frozen=True)
class Draw:
    """New values for some variables."""

    variables: list[Variable]
    values: list[Node]


@dataclass(frozen=True)
class Slice:
    """Slice steps on `position`, of which the variable's `value` is a function.

    `logp` and `colours` are as in `Locality`. If the variable's bounds move with other variables,
    `refresh` gives its position from its value.
    """

    variable: Variable
    position: Node
    value: Node
    logp: Node
    colours: list[Array]
    refresh: Node | None


def updates(structure: Structure) -> list[Draw | Slice]:
    """Discrete variables come first, so that dispersed starts of the others tell."""
    density = structure.density
    steps: list[Draw | Slice] = []
    for v in density.discrete:
        sets = enumerated(density, v)
        for labels in sets or []:
            places = np.arange(v.size)
            places[labels.elements] = v.size + np.arange(labels.elements.size)
            both = concat([(v.node, v.size), (labels.draw(), labels.elements.size)])
            steps.append(Draw([v], [gather(both, places)]))
        if sets is None:
            steps.append(_slice(structure, v))
        for block in structure.normal_blocks:
            if flips := flipped(structure, v, block):
                steps += [Draw([v], [flips]), Draw(block.variables, block.draw())]
    done = set(density.discrete)
    for conditional in _conditionals(structure):
        steps.append(Draw(conditional.variables, conditional.draw()))
        done.update(conditional.variables)
    return steps + [_slice(structure, v) for v in density.variables if v not in done]


def _conditionals(structure: Structure) -> list[Conditional]:
    found: list[Conditional] = []
    for block in structure.normal_blocks:
        alone = [structure.conditionals[v] for v in block.variables]
        dense = _dense_size(block)
        worthwhile = dense <= max(_MAX_JOINT_DENSE, *map(_dense_size, alone)) and dense < np.inf
        found += [block] if worthwhile else [c for c in alone if _dense_size(c) < np.inf]
    return found + [c for c in structure.conditionals.values() if not isinstance(c, NormalBlock)]


def _dense_size(conditional: Conditional) -> float:
    try:
        return conditional.factorisation.dense if isinstance(conditional, NormalBlock) else 0
    except LinkError:
        return np.inf


def _slice(structure: Structure, v: Variable) -> Slice:
    density = structure.density
    rows = blanket(density, v)
    for other in density.variables:
        if other is not v and v.node in other.backward.sources:  # it must stay within its bounds
            inside = fn.lt(fn.absolute(other.forward), np.inf)
            rows.append((fn.switch(inside, 0.0, -np.inf), other.free.size))
    if v.discrete:  # a whole number is the floor of a continuous position
        position = symbol(v.name, v.size)
        value = fn.floor(position)
    else:
        position = symbol(v.name, v.free.size)
        value, jacobian = substitute([v.backward, v.log_jacobian.node], {v.free: position})
    nodes = substitute([node for node, _ in rows], {v.node: value})
    rows = [(node, size) for node, (_, size) in zip(nodes, rows, strict=True)]
    if v.transform:
        rows.append((jacobian, v.log_jacobian.size))
    local = locality(rows, position)
    refresh = v.forward if v.backward.sources - {v.free} else None
    return Slice(v, position, value, local.logp, local.colours, refresh)
