"""The unit in which log densities are analysed: a weight times a sufficient statistic."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pplkit.graph.node import Node, Operand, const
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops import matrices
from pplkit.graph.ops.linear import total
from pplkit.graph.rewrite import substitute


@dataclass(frozen=True)
class Piece:
    """`size` rows of `weight` times a statistic: arg, log(arg), arg * other, or log det arg."""

    size: int
    weight: Node
    statistic: Literal["linear", "log", "product", "logdet"]
    arg: Node
    other: Node = field(default_factory=lambda: const(1))

    @property
    def sources(self) -> frozenset[Node]:
        return self.weight.sources | self.arg.sources | self.other.sources

    def given(self, values: Mapping[Node, Operand]) -> "Piece":
        weight, arg, other = substitute([self.weight, self.arg, self.other], values)
        return replace(self, weight=weight, arg=arg, other=other)

    def times(self, factor: float) -> "Piece":
        return replace(self, weight=factor * self.weight)

    def unweighted(self) -> Node:
        if self.statistic == "logdet":
            return matrices.log_determinant(self.arg, round(self.arg.size**0.5))
        return fn.log(self.arg) if self.statistic == "log" else self.arg * self.other

    def total(self) -> Node:
        rows = self.unweighted()
        impossible = rows.constant and not rows.finite  # a case that may well have no weight
        return total((fn.chain if impossible else fn.mul)(self.weight, rows), self.size)
