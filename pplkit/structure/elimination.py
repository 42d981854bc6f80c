"""Factorise a sparse precision matrix whose pattern is fixed and whose values are nodes.

Each round eliminates, all at once, a set of elements that share no entry. Group effects go in
one or two rounds, so the cost is linear in their number; what is left is factorised densely.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pplkit.density.interface import MAX_DENSE
from pplkit.graph.node import Node, const
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops import matrices
from pplkit.graph.ops.linear import fold, scatter, total
from pplkit.graph.ops.moves import concat, gather
from pplkit.numerics.arrays import Array
from pplkit.structure.links import Affine, LinkError

# A pivot below this share of its diagonal element is all rounding error.
UNSOUND = 1e-14
# An element may be eliminated if its degree is at most this, twice the least, or the median.
_LOW_DEGREE = 4
# LAPACK does this many multiplications in the time that a round takes over one entry. In a matrix
# with few rows it gains nothing.
_DENSE_SPEED, _SMALL = 30, 50
# A hub, such as an intercept, has this many times the median degree. There are at most so many.
_HUB, _MOST_HUBS = 4, 100
# No fill is dropped among so few elements, nor while this share of them would make next to none.
_FEW_LEFT, _WORTH_A_ROUND = 200, 0.1


@dataclass(frozen=True)
class Precision:
    """The lower triangle of a symmetric matrix, by sorted keys row * dim + column.

    Every diagonal element has a key. Each vector a in `wide` adds aa', which would fill it in.
    """

    dim: int
    keys: Array
    values: Node
    wide: Sequence[Node] = ()

    @classmethod
    def of(
        cls, dim: int, parts: list[tuple[Array, Node]], wide: Sequence[Node] = ()
    ) -> "Precision":
        """Add up (keys, values) pairs."""
        keys = np.unique(np.concatenate([np.arange(dim) * (dim + 1), *(k for k, _ in parts)]))
        placed = (
            scatter(v, np.searchsorted(keys, k), keys.size, k.size) for k, v in parts if k.size
        )
        return cls(dim, keys, sum(placed, const(0)), wide)

    @property
    def diagonal(self) -> Array:
        """Where the diagonal is among the keys."""
        return np.searchsorted(self.keys, np.arange(self.dim) * (self.dim + 1))

    @property
    def sources(self) -> frozenset[Node]:
        return self.values.sources.union(*(a.sources for a in self.wide))

    def times(self, x: Node) -> Node:
        rows, columns = np.divmod(self.keys, self.dim)
        halved = self.values * np.where(rows == columns, 0.5, 1.0)
        out = sum((a * total(a * x, self.dim) for a in self.wide), const(0))
        for i, j in ((rows, columns), (columns, rows)):
            out = out + _into(halved * gather(x, j), i, self.dim)
        return out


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


class Root(ABC):
    """A matrix R with RR' = Q."""

    log_determinant: Node  # of Q
    soundness: Node  # 1e-k means that k digits were lost

    @abstractmethod
    def whitened(self, b: Node) -> Node:
        """R⁻¹ b."""

    @abstractmethod
    def coloured(self, z: Node) -> Node:
        """R'⁻¹ z, which has precision Q if z is standard normal."""

    @abstractmethod
    def standardised(self, x: Node) -> Node:
        """R'x, the inverse of `coloured`."""

    def solve(self, shift: Node, noise: Node | None = None) -> Node:
        """The mean Q⁻¹ shift, or a draw about it if standard normal `noise` is given."""
        return self.coloured(self.whitened(shift) + (noise or const(0)))


class Factorisation(Root):
    """LDL' of the sparse part of a `Precision`. Raises if it would take more work than `most`.

    If `incomplete`, it is of a larger matrix with no fill but at a few hubs, in linear work.
    """

    def __init__(
        self, precision: Precision, most: float = np.inf, incomplete: bool = False
    ) -> None:
        self.precision = precision
        self.rounds: list[_Round] = []
        self._left = np.arange(precision.dim)
        self._pivots: list[tuple[Node, Array]] = []
        while precision.dim and (chosen := _next_round(precision, incomplete)):
            gone, filled, work = chosen
            most = _left_of(most, work)
            step, precision = _eliminate(precision, gone, filled)
            self.rounds.append(step)
            self._pivots.append((step.pivots, self._left[step.gone]))
            self._left = self._left[step.kept]
        _left_of(most, precision.dim**3 / _DENSE_SPEED)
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
        logs = (total(fn.log(pivots), at.size) for pivots, at in self._pivots)
        self.log_determinant, self.soundness = sum(logs, const(0)), self._least_share()

    def _least_share(self) -> Node:
        """Of a pivot in its diagonal element."""
        precision = self.precision
        shares = [
            (pivots / gather(precision.values, precision.diagonal[at]), at.size)
            for pivots, at in self._pivots
        ]
        return fold(fn.minimum, concat(shares), np.arange(precision.dim)[None])

    def whitened(self, b: Node) -> Node:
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
        x = const([])
        if m := self.dense:
            x = matrices.solve(self._lower, gather(z, self._left), (1, m, 1), transposed=True)
        for step, (_, at) in reversed(list(zip(self.rounds, self._pivots, strict=False))):
            passed = step.multipliers * gather(x, step.neighbour_of)
            part = gather(z, at) * step.pivots**-0.5 - _into(passed, step.pivot_of, at.size)
            joined = concat([(part, at.size), (x, step.kept.size)])
            x = gather(joined, np.argsort(np.concatenate([step.gone, step.kept])))
        return x

    def standardised(self, x: Node) -> Node:
        parts = []
        for step in self.rounds:
            part, x = gather(x, step.gone), gather(x, step.kept)
            passed = step.multipliers * gather(x, step.neighbour_of)
            part = part + _into(passed, step.pivot_of, step.gone.size)
            parts.append((part * step.pivots**0.5, step.gone.size))
        if m := self.dense:
            parts.append((matrices.matmul(x, self._lower, (1, 1, m, m)), m))
        return gather(concat(parts), np.argsort(self._order))

    @property
    def _order(self) -> Array:
        return np.concatenate([at for _, at in self._pivots])


def _into(values: Node, index: Array, size: int) -> Node:
    return scatter(values, index, size, index.size) if index.size else const(0)


def _left_of(budget: float, work: float) -> float:
    if work > budget:
        raise LinkError("a precision too dear to factorise")
    return budget - work


def _next_round(precision: Precision, incomplete: bool) -> tuple[Array, Array, float] | None:
    """The elements to eliminate, those to fill in, and the work; None if dense work is cheaper."""
    dim = precision.dim
    rows, columns = np.divmod(precision.keys, dim)
    rows, columns = rows[rows != columns], columns[rows != columns]
    degree = np.bincount(np.concatenate([rows, columns]), minlength=dim)

    def among(marked: Array) -> Array:
        """How many of each element's neighbours are marked."""
        return np.bincount(rows, marked[columns], dim) + np.bincount(columns, marked[rows], dim)

    filled, drops = np.ones(dim, bool), incomplete and dim > _FEW_LEFT
    low = degree <= max(2 * int(degree.min()), _LOW_DEGREE, int(np.median(degree)))
    if drops:
        hubs = degree > max(_HUB * np.median(degree), np.sort(degree)[-_MOST_HUBS])
        low = ~hubs & (among(~hubs) <= _LOW_DEGREE)
        if low.mean() < _WORTH_A_ROUND:
            low, filled = ~hubs, hubs
    rivals = low[rows] & low[columns]
    gone = _independent(low, rows[rivals], columns[rivals], degree)
    work = float(degree[gone] @ among(filled)[gone]) + precision.keys.size
    saved = gone.sum() * dim**2 / _DENSE_SPEED
    repays = saved > work or (dim <= _SMALL and work - precision.keys.size < dim**3 / 6)
    return (gone, filled, work) if drops or dim <= 2 or (gone.sum() > 1 and repays) else None


def _independent(among: Array, rows: Array, columns: Array, degree: Array) -> Array:
    """Elements that come before all their neighbours: by degree, or in order if that takes more.

    Order takes the whole of one factor out of crossed ones, whose degrees are much alike.
    """
    order, found = np.arange(degree.size), []
    for rank in (degree + np.random.default_rng(0).random(degree.size), order, -order):
        found.append(among.copy())
        found[-1][np.where(rank[rows] > rank[columns], rows, columns)] = False
    return max(found, key=np.sum)


def _eliminate(precision: Precision, is_gone: Array, filled: Array) -> tuple[_Round, Precision]:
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
    fills = filled[kept][neighbour_of]
    a, b = Affine(gone.size, pivot_of[fills], const(0), const(0)).entries_of(pivot_of)
    b = np.flatnonzero(fills)[b]
    a, b = (side[~fills[a] | (neighbour_of[a] >= neighbour_of[b])] for side in (a, b))
    inside = np.flatnonzero(~is_gone[rows] & ~is_gone[columns])
    parts = [
        (
            place[rows[inside]] * kept.size + place[columns[inside]],
            gather(precision.values, inside),
        ),
        (
            key_of(neighbour_of[a], neighbour_of[b], kept.size),
            -(gather(multipliers, a) * gather(entries, b)),
        ),
    ]
    return _Round(gone, kept, pivots, pivot_of, neighbour_of, multipliers), Precision.of(
        kept.size, parts
    )
