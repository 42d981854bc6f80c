"""A target that is a graph, with exact first and second derivatives."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from pplkit.cache import cached
from pplkit.density.interface import Expression, Target
from pplkit.density.variable import Variable
from pplkit.graph.cancellation import rounding_error
from pplkit.graph.derivatives import gradient
from pplkit.graph.evaluators.program import Program
from pplkit.graph.node import Node, const, symbol
from pplkit.graph.ops.moves import concat, parts_of
from pplkit.graph.rewrite import substitute
from pplkit.numerics.arrays import Array

# The work in a block of the Hessian that repays building a program for it alone.
_WORTH_A_PROGRAM = 3e6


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

    def _derivatives(self, outputs: list[tuple[Node, Node]], by: Sequence[Variable]) -> list[Node]:
        """They are taken as zero for the discrete variables."""
        inputs = [v.free for v in by if not v.discrete]
        found = dict(zip(inputs, gradient(outputs, inputs), strict=True))
        return [found.get(v.free, const(0)) for v in by]

    @cached_property
    def _slopes(self) -> dict[Node, Node]:
        found = self._derivatives([(self.node, const(1))], self.variables)
        return dict(zip(self.inputs, found, strict=True))

    @cached_property
    def _gradient(self) -> Node:
        return concat([(slope, x.size) for x, slope in self._slopes.items()])

    @cached_property
    def gradient_program(self) -> Program:
        return Program(self.inputs, [(self.node, 1), (self._gradient, self.dim)])

    @cached
    def _curvature(self, among: tuple[Variable, ...]) -> Program:
        """The Hessian's block for those variables, times a direction."""
        sizes, inputs = [v.free.size for v in among], [v.free for v in among]
        direction, slopes = symbol("direction", sum(sizes)), self._slopes
        pairs = zip(inputs, parts_of(direction, sizes), strict=True)
        second = self._derivatives([(slopes[x], part) for x, part in pairs], among)
        return Program([*self.inputs, direction], list(zip(second, sizes, strict=True)))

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
        return -np.hstack(self._curvature(tuple(self.variables))(*self.split(points), directions))

    def precision_among(self, point: Array, among: Array) -> Array:
        """Plain coordinates go apart, as they leave alone the dear parts, like a GP's factor."""
        plain = self.mask([v for v in self.variables if not v.transform])
        block = among & plain
        if block.sum() * self.work < _WORTH_A_PROGRAM or plain.all():
            return super().precision_among(point, among)
        program, matrix = self._curvature(tuple(self.owners(plain))), np.zeros((self.dim,) * 2)
        found = program(*self.split(point[None]), np.eye(self.dim)[block][:, plain])
        matrix[np.ix_(block, plain)] = -np.hstack(found)
        if (others := among & ~plain).any():
            matrix[others] = self.curvature(point[None], np.eye(self.dim)[others])
            matrix[:, others] = matrix[others].T
        matrix = matrix[np.ix_(among, among)]
        return (matrix + matrix.T) / 2

    def promised_values(self, points: Array) -> Array:
        return np.hstack(self._promised(*self.split(points), rows=len(points)))

    def soundness(self, points: Array) -> Array:
        program = Program(self.inputs, [(self.soundness_node, 1)])
        return program(*self.split(points), rows=len(points))[0][:, 0]

    def rounding(self, points: Array) -> Array:
        return self._rounding(*self.split(points), rows=len(points))[0][:, 0]

    @cached_property
    def _rounding(self) -> Program:
        return Program(self.inputs, [(rounding_error(self.node), 1)])

    def expression(self, x: Node) -> tuple[Node, Node]:
        parts = dict(zip(self.inputs, parts_of(x, self._sizes), strict=True))
        value, slopes = substitute([self.node, self._gradient], parts)
        return value, slopes
