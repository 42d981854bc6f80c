"""A log density on unconstrained coordinates, with its derivatives, for batches of points."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pplkit.density.algebra import concat, gather
from pplkit.density.backends import Batched
from pplkit.density.derivatives import gradient
from pplkit.density.node import Array, Node, const, symbol
from pplkit.density.program import Program
from pplkit.density.rewrite import substitute
from pplkit.density.variable import Variable

# The most coordinates for which a dense Hessian is formed: 200 MB, and seconds to factorise.
MAX_DENSE = 5000
# Checks follow this many evenly spaced elements of a longer Deterministic.
MAX_WATCHED = 256


def watched(size: int) -> Array:
    """The elements of a Deterministic that the checks follow."""
    return np.unique(np.linspace(0, size - 1, min(size, MAX_WATCHED)).astype(np.intp))


class Target:
    """`node` as a function of the variables' `free` coordinates, joined end to end.

    `watch` holds, by name, the quantities whose means and sds are promised, and their lengths.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        node: Node,
        watch: Mapping[str, tuple[Node, int]],
        start: Array,
    ) -> None:
        self.variables, self.node, self.watch = list(variables), node, dict(watch)
        self.start = start
        self.inputs = [v.free for v in variables]
        sizes = [x.size for x in self.inputs]
        ends = np.cumsum(sizes, dtype=int)
        self.dim = sum(sizes)
        self.slices = {
            v: slice(end - size, end) for v, size, end in zip(variables, sizes, ends, strict=True)
        }
        self.owner = np.repeat(np.arange(len(sizes)), sizes)
        self.transformed = self.mask([v for v in variables if v.transform])
        self.discrete = self.mask([v for v in variables if v.discrete])
        self.memo: dict[str, Any] = {}  # what later layers have worked out about this target

    def split(self, points: Array) -> list[Array]:
        return [points[:, part] for part in self.slices.values()]

    def mask(self, variables: Sequence[Variable]) -> Array:
        """Which coordinates belong to these variables."""
        return np.array([v in variables for v in self.variables], bool)[self.owner]

    def names(self, coordinates: Any) -> list[str]:
        """The variables that own some coordinates."""
        return [self.variables[i].name for i in np.unique(self.owner[coordinates])]

    def holding(self, held: Sequence[Variable], point: Array) -> "Target":
        """This density over the other variables, with `held` at their values in `point`."""
        values = {v.free: point[self.slices[v]] for v in held}
        rest = [v for v in self.variables if v not in held]
        node, *nodes = substitute([self.node, *(n for n, _ in self.watch.values())], values)
        watch = {k: (n, size) for (k, (_, size)), n in zip(self.watch.items(), nodes, strict=True)}
        start = np.concatenate([np.empty(0), *(point[self.slices[v]] for v in rest)])
        return Target(rest, node, watch, start)

    @cached_property
    def _logp(self) -> Program:
        return Batched(self.inputs, [(self.node, 1)])

    @property
    def work(self) -> float:
        """Roughly the elementwise operations in one evaluation."""
        return self._logp.work

    def _by_continuous(self, outputs: list[tuple[Node, Node]]) -> list[Node]:
        """Derivatives by each input, taken as zero for the discrete ones."""
        inputs = [v.free for v in self.variables if not v.discrete]
        found = dict(zip(inputs, gradient(outputs, inputs), strict=True))
        return [found.get(x, const(0)) for x in self.inputs]

    @cached_property
    def _slopes(self) -> list[Node]:
        return self._by_continuous([(self.node, const(1))])

    @cached_property
    def gradient_node(self) -> Node:
        return concat([(g, x.size) for g, x in zip(self._slopes, self.inputs, strict=True)])

    @cached_property
    def gradient_program(self) -> Program:
        return Batched(self.inputs, [(self.node, 1), (self.gradient_node, self.dim)])

    @cached_property
    def _curvature(self) -> Program:
        direction = symbol("direction", self.dim)
        parts = [gather(direction, np.arange(self.dim)[part]) for part in self.slices.values()]
        second = self._by_continuous(list(zip(self._slopes, parts, strict=True)))
        sized = [(h, x.size) for h, x in zip(second, self.inputs, strict=True)]
        return Batched([*self.inputs, direction], sized)

    @cached_property
    def _watch(self) -> Program:
        return Program(self.inputs, list(self.watch.values()))

    def logp(self, points: Array) -> Array:
        """Minus infinity wherever the density is zero or cannot be computed."""
        values = self._logp(*self.split(points), rows=len(points))[0][:, 0]
        return np.where(np.isfinite(values), values, -np.inf)

    def logp_and_gradient(self, points: Array) -> tuple[Array, Array]:
        values, slopes = self.gradient_program(*self.split(points))
        valid = np.isfinite(values[:, 0]) & np.isfinite(slopes).all(axis=1)
        slopes[~valid] = 0
        return np.where(valid, values[:, 0], -np.inf), slopes

    def curvature(self, points: Array, directions: Array) -> Array:
        """Minus the Hessian at each point, times each direction."""
        return -np.hstack(self._curvature(*self.split(points), directions))

    def precision(self, point: Array) -> Array:
        """Minus the exact Hessian."""
        matrix = self.curvature(point[None], np.eye(self.dim))
        return (matrix + matrix.T) / 2

    def diagonal_precision(self, point: Array) -> Array:
        """Its diagonal in linear time: exact for short variables, by random signs for long ones."""
        out = np.empty(self.dim)
        for part in self.slices.values():
            size = part.stop - part.start
            signs = np.random.default_rng(0).choice([-1.0, 1.0], (16, size))
            probes = np.eye(size) if size <= 32 else signs / 4
            directions = np.zeros((len(probes), self.dim))
            directions[:, part] = probes
            out[part] = (self.curvature(point[None], directions)[:, part] * probes).sum(0)
        return out

    def values(self, points: Array) -> Array:
        """The watched quantities, joined end to end."""
        return np.hstack(self._watch(*self.split(points), rows=len(points)))
