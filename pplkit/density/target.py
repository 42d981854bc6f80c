"""A target that is a graph, with exact first and second derivatives."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from pplkit.density.interface import Expression, Target
from pplkit.density.variable import Variable
from pplkit.graph.derivatives import gradient
from pplkit.graph.evaluators.program import Program
from pplkit.graph.node import Node, const, symbol
from pplkit.graph.ops.moves import concat, parts_of
from pplkit.graph.rewrite import substitute
from pplkit.numerics.arrays import Array


class GraphTarget(Target):
    """`node` as a function of the variables' `free` coordinates, joined end to end.

    `promised` holds, by name, the quantities whose means and sds are promised, and their lengths.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        node: Node,
        promised: Mapping[str, tuple[Node, int]],
        start: Array,
        soundness: Node | None = None,
    ) -> None:
        self.soundness_node = soundness or const(1)
        self.node, self.promised = node, dict(promised)
        self.inputs = [v.free for v in variables]
        self._sizes = [x.size for x in self.inputs]
        super().__init__(variables, self._sizes, start)

    @property
    def graph(self) -> Expression:
        return Expression(self.inputs, self.node, self.promised)

    @cached_property
    def _logp(self) -> Program:
        return Program(self.inputs, [(self.node, 1)])

    @property
    def work(self) -> float:
        return self._logp.work

    def _by_continuous(self, outputs: list[tuple[Node, Node]]) -> list[tuple[Node, int]]:
        """Derivatives by each input, taken as zero for the discrete ones."""
        inputs = [v.free for v in self.variables if not v.discrete]
        found = dict(zip(inputs, gradient(outputs, inputs), strict=True))
        return [(found.get(x, const(0)), x.size) for x in self.inputs]

    @cached_property
    def _slopes(self) -> list[tuple[Node, int]]:
        return self._by_continuous([(self.node, const(1))])

    @cached_property
    def gradient_program(self) -> Program:
        return Program(self.inputs, [(self.node, 1), (concat(self._slopes), self.dim)])

    @cached_property
    def _curvature(self) -> Program:
        direction = symbol("direction", self.dim)
        pairs = zip(self._slopes, parts_of(direction, self._sizes), strict=True)
        second = self._by_continuous([(slope, part) for (slope, _), part in pairs])
        return Program([*self.inputs, direction], second)

    @cached_property
    def _promised(self) -> Program:
        return Program(self.inputs, list(self.promised.values()))

    def logp(self, points: Array) -> Array:
        values = self._logp(*self.split(points), rows=len(points))[0][:, 0]
        return np.where(np.isfinite(values), values, -np.inf)

    def logp_and_gradient(self, points: Array) -> tuple[Array, Array]:
        values, slopes = self.gradient_program(*self.split(points))
        valid = np.isfinite(values[:, 0]) & np.isfinite(slopes).all(axis=1)
        slopes[~valid] = 0
        return np.where(valid, values[:, 0], -np.inf), slopes

    def curvature(self, points: Array, directions: Array) -> Array:
        return -np.hstack(self._curvature(*self.split(points), directions))

    def promised_values(self, points: Array) -> Array:
        return np.hstack(self._promised(*self.split(points), rows=len(points)))

    def soundness(self, points: Array) -> Array:
        program = Program(self.inputs, [(self.soundness_node, 1)])
        return program(*self.split(points), rows=len(points))[0][:, 0]

    def expression(self, x: Node) -> tuple[Node, Node]:
        parts = dict(zip(self.inputs, parts_of(x, self._sizes), strict=True))
        value, slopes = substitute([self.node, concat(self._slopes)], parts)
        return value, slopes
