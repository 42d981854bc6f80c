"""Read a full conditional off the pieces of the log density, once its links are proved."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pplkit.density.variable import Variable
from pplkit.graph.node import Node, const
from pplkit.graph.ops import draws
from pplkit.graph.ops.linear import scatter, total
from pplkit.graph.ops.moves import gather
from pplkit.graph.rewrite import substitute
from pplkit.structure.basis import Basis
from pplkit.structure.curvature import WIDEST, precision_of
from pplkit.structure.elimination import Factorisation, Root
from pplkit.structure.families import FAMILIES, Coefficients, Family
from pplkit.structure.links import power_link
from pplkit.structure.pieces import Piece
from pplkit.structure.roots import Variances, root_of


def coefficients(variable: Variable, pieces: Sequence[Piece]) -> Coefficients:
    """What multiplies each sufficient statistic of `variable` in the sum of `pieces`."""
    x = variable.node
    found: dict[str | float, Node] = defaultdict(lambda: const(0))

    def add(statistic: str | float, rows: Node, column: Node, size: int) -> None:
        found[statistic] = found[statistic] + scatter(rows, column, x.size, size)

    for piece in pieces:
        if x not in piece.sources:
            continue
        if piece.statistic == "logdet":
            found["logdet"] = found["logdet"] + piece.weight
        elif piece.statistic == "log" and x not in piece.weight.sources:
            link = power_link(piece.arg, x)
            add(
                "log",
                piece.weight * (link.gate - link.flipped) * link.exponent,
                link.column,
                piece.size,
            )
            add("log1m", piece.weight * link.flipped, link.column, piece.size)
        else:
            inside, rest = piece.weight, piece.unweighted()
            inside, rest = (rest, inside) if x in rest.sources else (inside, rest)
            link = power_link(inside, x)
            (factor,) = substitute([inside], {x: 1.0})
            add(link.exponent, (factor * link.gate) * rest, link.column, piece.size)
    return found


class Conjugate:
    """The conditional of one variable in a family other than the normal."""

    def __init__(self, variable: Variable, family: str, pieces: Sequence[Piece]) -> None:
        self.variables, self.name = [variable], family
        kind = FAMILIES[family]
        parameters = kind.solve(variable.shape, coefficients(variable, pieces))
        self.family: Family = kind(variable.shape, parameters)
        self.sources = frozenset().union(*(p.sources for p in parameters))

    def kernel(self) -> Node:
        """The log density at the variable's value, without its normalising constant."""
        x = self.variables[0].node
        return sum((p.total() for p in self.family.pieces(x) if x in p.sources), const(0))

    def centre(self) -> list[Node]:
        return [self.family.centre()]

    def log_density_at_centre(self) -> Node:
        return sum((piece.total() for piece in self.family.pieces(self.family.centre())), const(0))

    def draw(self, in_logs: bool = False) -> list[Node]:
        return [self.family.draw_in_logs() if in_logs else self.family.draw()]


class NormalBlock:
    """The joint conditional of variables that enter only through products of affine terms.

    `precision` and `shift` are in the coordinates of `basis`; `widest` is as in `precision_of`.
    """

    name = "Normal"

    def __init__(
        self,
        variables: Sequence[Variable],
        pieces: Sequence[Piece],
        basis: Basis,
        widest: float = WIDEST,
    ) -> None:
        self.variables, self.basis, self.dim = list(variables), basis, basis.dim
        pieces = [piece for piece in pieces if not piece.sources.isdisjoint(basis.inputs)]
        self.precision = precision_of(pieces, basis, widest=widest)
        self.shift = sum((self._slope_at_zero(piece) for piece in pieces), const(0))
        self.sources = self.precision.sources | self.shift.sources
        self.variance = Variances(self.precision)

    def _slope_at_zero(self, piece: Piece) -> Node:
        arg, other = substitute([piece.arg, piece.other], dict.fromkeys(self.basis.inputs, 0.0))
        if piece.other is piece.arg:
            return self._transposed(piece.arg, piece, 2.0 * arg)
        return self._transposed(piece.arg, piece, other) + self._transposed(piece.other, piece, arg)

    def _transposed(self, side: Node, piece: Piece, factor: Node) -> Node:
        link = self.basis.link(side, piece.size)
        if not link.row.size:
            return const(0)
        terms = link.weight * gather(piece.weight * factor, link.row)
        return scatter(terms, link.column, self.dim, link.row.size)

    @cached_property
    def factorisation(self) -> Factorisation:
        return Factorisation(self.precision)

    @cached_property
    def root(self) -> Root:
        return root_of(self.factorisation)

    def kernel(self) -> Node:
        """The log density at the variables' values, without its normalising constant."""
        y = self.basis.coordinates()
        return total(y * (self.shift - 0.5 * self.precision.times(y)), self.dim)

    def centre(self) -> list[Node]:
        return self.basis.values(self.root.solve(self.shift))

    def log_density_at_centre(self) -> Node:
        constant = 0.5 * self.dim * np.log(2 * np.pi) + self.basis.log_volume
        return 0.5 * self.root.log_determinant - constant

    def draw(self, in_logs: bool = False) -> list[Node]:
        return self.basis.values(self.root.solve(self.shift, draws.standard_normal(self.dim)))


type Conditional = Conjugate | NormalBlock
