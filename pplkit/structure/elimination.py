"""Factorise a sparse precision matrix whose pattern is fixed and whose values are nodes.

Each round eliminates, all at once, a set of elements that share no entry. Group effects go in
one or two rounds, so the cost is linear in their number; what is left is factorised densely.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pplkit.density.interface import MAX_DENSE
from pplkit.graph.derivatives import gradient
from pplkit.graph.node import Node, const, symbol
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops import matrices
from pplkit.graph.ops.linear import fold, scatter, total
from pplkit.graph.ops.moves import concat, gather
from pplkit.graph.rewrite import substitute
from pplkit.numerics.arrays import Array
from pplkit.structure.links import Affine, LinkError

# A pivot below this share of its diagonal element is all rounding error.
UNSOUND = 1e-14
# An element may be eliminated if its degree is at most this, twice the least, or the median.
_LOW_DEGREE = 4
# LAPACK does this many multiplications in the time that a round takes over one entry. In a matrix
# with few rows it gains nothing.
_DENSE_SPEED, _SMALL = 30, 50


@dataclass(frozen=True)
class Precision:
    """The lower triangle of a symmetric matrix, by sorted keys row * dim + column.

    Every diagonal element has a key.
    """

    dim: int
    keys: Array
    values: Node

    @classmethod
    def of(cls, dim: int, parts: list[tuple[Array, Node]]) -> "Precision":
        """Add up (keys, values) pairs."""
        keys = np.unique(np.concatenate([np.arange(dim) * (dim + 1), *(k for k, _ in parts)]))
        placed = (
            scatter(v, np.searchsorted(keys, k), keys.size, k.size) for k, v in parts if k.size
        )
        return cls(dim, keys, sum(placed, const(0)))

    @property
    def diagonal(self) -> Array:
        """Where the diagonal is among the keys."""
        return np.searchsorted(self.keys, np.arange(self.dim) * (self.dim + 1))


def key_of(a: Array, b: Array, dim: int) -> Array:
    return np.maximum(a, b) * dim + np.minimum(a, b)


def pairs_in_rows(a: Affine, b: Affine) -> tuple[Array, Array]:
    """Every entry of `a` with every entry of `b` in the same row."""
    return b.entries_of(a.row)


@dataclass(frozen=True)
class _Round:
    gone: Array  # the elements eliminated, among those that were left
    kept: Array
    pivots: Node
    pivot_of: Array  # for each multiplier, its place in `gone` and in `kept`
    neighbour_of: Array
    multipliers: Node


class Factorisation:
    """LDL' of a `Precision`."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.rounds: list[_Round] = []
        self._left = np.arange(precision.dim)
        self._pivots: list[tuple[Node, Array]] = []
        while precision.dim and (gone := _independent_set(precision)) is not None:
            step, precision = _eliminate(precision, gone)
            self.rounds.append(step)
            self._pivots.append((step.pivots, self._left[step.gone]))
            self._left = self._left[step.kept]
        self.dense = m = precision.dim
        if m > MAX_DENSE:
            raise LinkError(f"a dense block of {m:,} elements, past the limit of {MAX_DENSE:,}")
        if m:
            places = np.full(m * m, precision.keys.size)
            rows, columns = np.divmod(precision.keys, m)
            places[precision.keys] = places[columns * m + rows] = np.arange(precision.keys.size)
            padded = concat([(precision.values, precision.keys.size), (const(0), 1)])
            self._lower = matrices.cholesky(gather(padded, places), 1, m)
            self._pivots.append((gather(self._lower, np.arange(m) * (m + 1)) ** 2.0, self._left))

    @cached_property
    def log_determinant(self) -> Node:
        return sum((total(fn.log(pivots), at.size) for pivots, at in self._pivots), const(0))

    @cached_property
    def soundness(self) -> Node:
        """The least pivot as a share of its diagonal element: 1e-k means k digits were lost."""
        precision = self.precision
        shares = [
            (pivots / gather(precision.values, precision.diagonal[at]), at.size)
            for pivots, at in self._pivots
        ]
        return fold(fn.minimum, concat(shares), np.arange(precision.dim)[None])

    def whitened(self, b: Node) -> Node:
        """R⁻¹ b, for a root R with RR' = Q."""
        parts = []
        for step in self.rounds:
            part = gather(b, step.gone)
            parts.append((part * step.pivots**-0.5, step.gone.size))
            passed = step.multipliers * gather(part, step.pivot_of)
            b = gather(b, step.kept) - _into(passed, step.neighbour_of, step.kept.size)
        if m := self.dense:
            parts.append((matrices.solve(self._lower, b, (1, m, 1)), m))
        return gather(concat(parts), np.argsort(self._order))

    def coloured(self, z: Node) -> Node:
        """R'⁻¹ z, which has precision Q if z is standard normal."""
        x = const([])
        if m := self.dense:
            x = matrices.solve(self._lower, gather(z, self._left), (1, m, 1), transposed=True)
        for step, (_, at) in reversed(list(zip(self.rounds, self._pivots, strict=False))):
            passed = step.multipliers * gather(x, step.neighbour_of)
            part = gather(z, at) * step.pivots**-0.5 - _into(passed, step.pivot_of, at.size)
            joined = concat([(part, at.size), (x, step.kept.size)])
            x = gather(joined, np.argsort(np.concatenate([step.gone, step.kept])))
        return x

    @property
    def _order(self) -> Array:
        return np.concatenate([at for _, at in self._pivots])

    def solve(self, shift: Node, noise: Node | None = None) -> Node:
        """The mean Q⁻¹ shift, or a draw about it if standard normal `noise` is given."""
        return self.coloured(self.whitened(shift) + (noise or const(0)))


class Updated:
    """The factorisation of Q + aa', from that of Q, for a vector that would fill a sparse Q in.

    With v = R⁻¹a its root is R (I + vv')^½, and that power only stretches one direction.
    """

    def __init__(self, inner: "Factorisation | Updated", a: Node, dim: int) -> None:
        self._inner, self._v, self._dim = inner, inner.whitened(a), dim
        stretch = (1.0 + total(self._v**2.0, dim)) ** 0.5
        self._share = (stretch * (1.0 + stretch)) ** -1.0
        self.log_determinant: Node = inner.log_determinant + 2.0 * fn.log(stretch)
        self.soundness: Node = inner.soundness

    def _shrunk(self, z: Node) -> Node:
        return z - self._v * (self._share * total(self._v * z, self._dim))

    def whitened(self, b: Node) -> Node:
        return self._shrunk(self._inner.whitened(b))

    def coloured(self, z: Node) -> Node:
        return self._inner.coloured(self._shrunk(z))


def _into(values: Node, index: Array, size: int) -> Node:
    return scatter(values, index, size, index.size) if index.size else const(0)


def _independent_set(precision: Precision) -> Array | None:
    """Elements of lower degree than all their neighbours; None if dense work is now cheaper."""
    dim = precision.dim
    rows, columns = np.divmod(precision.keys, dim)
    rows, columns = rows[rows != columns], columns[rows != columns]
    degree = np.bincount(np.concatenate([rows, columns]), minlength=dim)
    rank = degree + np.random.default_rng(0).random(dim)
    gone = degree <= max(2 * int(degree.min()), _LOW_DEGREE, int(np.median(degree)))
    gone[np.where(rank[rows] > rank[columns], rows, columns)] = False
    fill = (degree[gone] ** 2).sum()
    saved = gone.sum() * dim**2 / _DENSE_SPEED
    repays = saved > fill + precision.keys.size or (dim <= _SMALL and fill < dim**3 / 6)
    return gone if dim <= 2 or (gone.sum() > 1 and repays) else None


def _eliminate(precision: Precision, is_gone: Array) -> tuple[_Round, Precision]:
    gone, kept = np.flatnonzero(is_gone), np.flatnonzero(~is_gone)
    place = np.where(is_gone, np.cumsum(is_gone), np.cumsum(~is_gone)) - 1
    rows, columns = np.divmod(precision.keys, precision.dim)
    pivots = gather(precision.values, precision.diagonal[gone])
    edges = np.flatnonzero(is_gone[rows] != is_gone[columns])
    pivot_of = place[np.where(is_gone[rows], rows, columns)[edges]]
    order = np.argsort(pivot_of, kind="stable")
    edges, pivot_of = edges[order], pivot_of[order]
    neighbour_of = place[np.where(is_gone[rows], columns, rows)[edges]]
    entries = gather(precision.values, edges)
    multipliers = entries * gather(pivots**-1.0, pivot_of)
    by_pivot = Affine(gone.size, pivot_of, const(0), const(0))
    a, b = pairs_in_rows(by_pivot, by_pivot)
    a, b = (side[neighbour_of[a] >= neighbour_of[b]] for side in (a, b))
    inside = np.flatnonzero(~is_gone[rows] & ~is_gone[columns])
    parts = [
        (
            place[rows[inside]] * kept.size + place[columns[inside]],
            gather(precision.values, inside),
        ),
        (
            neighbour_of[a] * kept.size + neighbour_of[b],
            -(gather(multipliers, a) * gather(entries, b)),
        ),
    ]
    return _Round(gone, kept, pivots, pivot_of, neighbour_of, multipliers), Precision.of(
        kept.size, parts
    )


def covariances(precision: Precision) -> Node:
    """The elements of the inverse at the keys, which are the slopes of the log determinant."""
    values = symbol("precision", precision.keys.size)
    log_det = Factorisation(Precision(precision.dim, precision.keys, values)).log_determinant
    halves = np.full(values.size, 0.5)
    halves[precision.diagonal] = 1
    (slopes,) = gradient([(log_det, const(1))], [values])
    return substitute([slopes * halves], {values: precision.values})[0]


def covariance_by_row(a: Affine, b: Affine, precision: Precision, covariance: Node) -> Node:
    """Of two affine expressions with constant columns; pairs with no key count as uncorrelated."""
    i, j = pairs_in_rows(a, b)
    if not i.size:
        return const(0)
    keys = key_of(a.columns[i], b.columns[j], precision.dim)
    at = np.minimum(np.searchsorted(precision.keys, keys), precision.keys.size - 1)
    i, j, at = (index[precision.keys[at] == keys] for index in (i, j, at))
    return _into(
        gather(a.weight, i) * gather(b.weight, j) * gather(covariance, at), a.row[i], a.size
    )
