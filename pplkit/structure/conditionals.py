"""Read a full conditional off the pieces of the log density, once its links are proved."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pplkit.density.variable import Variable
from pplkit.graph.node import Node, const
from pplkit.graph.ops import draws
from pplkit.graph.ops.linear import scatter, total
from pplkit.graph.ops.moves import concat, gather
from pplkit.graph.rewrite import substitute
from pplkit.structure.curvature import curvature
from pplkit.structure.elimination import (
    Factorisation,
    Precision,
    covariance_by_row,
    covariances,
    key_of,
    pairs_in_rows,
)
from pplkit.structure.families import FAMILIES, Coefficients, Family
from pplkit.structure.links import Affine, affine_link, power_link
from pplkit.structure.pieces import Piece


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

    def draw(self) -> list[Node]:
        return [self.family.draw()]


class NormalBlock:
    """The joint conditional of variables that enter only through products of affine terms."""

    name = "Normal"

    def __init__(self, variables: Sequence[Variable], pieces: Sequence[Piece]) -> None:
        self.variables = list(variables)
        ends = np.cumsum([v.size for v in variables])
        self.offsets = {v.node: int(end - v.size) for v, end in zip(variables, ends, strict=True)}
        self.dim = int(ends[-1])
        parts, self.shift = [], const(0)
        for piece in pieces:
            if piece.sources.isdisjoint(self.offsets):
                continue
            a = affine_link(piece.arg, self.offsets).widened(piece.size)
            is_square = piece.other is piece.arg
            b = a if is_square else affine_link(piece.other, self.offsets).widened(piece.size)
            parts.append(curvature(a, b, piece.weight, self.dim))
            at_zero = substitute([piece.arg, piece.other], dict.fromkeys(self.offsets, 0.0))
            for link, rest in (
                [(a, 2.0 * at_zero[0])] if is_square else [(a, at_zero[1]), (b, at_zero[0])]
            ):
                self.shift = self.shift + self._transposed(link, piece.weight * rest)
        self.precision = Precision.of(self.dim, parts)
        self.sources = self.precision.values.sources | self.shift.sources

    def _transposed(self, link: Affine, rows: Node) -> Node:
        if not link.row.size:
            return const(0)
        return scatter(link.weight * gather(rows, link.row), link.column, self.dim, link.row.size)

    @cached_property
    def factorisation(self) -> Factorisation:
        return Factorisation(self.precision)

    def split(self, x: Node) -> list[Node]:
        return [gather(x, start + np.arange(node.size)) for node, start in self.offsets.items()]

    def kernel(self) -> Node:
        """The log density at the variables' values, without its normalising constant."""
        x = concat([(node, node.size) for node in self.offsets])
        rows, columns = np.divmod(self.precision.keys, self.dim)
        products = gather(x, rows) * gather(x, columns) * np.where(rows == columns, 0.5, 1.0)
        return total(self.shift * x, self.dim) - total(self.precision.values * products, rows.size)

    def centre(self) -> list[Node]:
        return self.split(self.factorisation.solve(self.shift))

    def log_density_at_centre(self) -> Node:
        return 0.5 * self.factorisation.log_determinant - 0.5 * self.dim * np.log(2 * np.pi)

    def draw(self) -> list[Node]:
        return self.split(self.factorisation.solve(self.shift, draws.standard_normal(self.dim)))

    def variance(self, link: Affine) -> Node:
        """Of each row of an affine expression of the block, with constant columns."""
        i, j = pairs_in_rows(link, link)
        needed = np.unique(key_of(link.columns[i], link.columns[j], self.dim))
        own = self.precision
        if np.isin(needed, own.keys).all():
            return covariance_by_row(link, link, own, self._covariances)
        wider = Precision.of(self.dim, [(own.keys, own.values), (needed, const(0))])
        return covariance_by_row(link, link, wider, covariances(wider))

    @cached_property
    def _covariances(self) -> Node:
        return covariances(self.precision)


type Conditional = Conjugate | NormalBlock
