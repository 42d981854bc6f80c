"""Flat expression graphs with known sizes and the data folded in.

PyTensor's graphs are lowered to these because they are cheap to rebuild, to evaluate in batches
and to reason about: every value is a vector, and all indexing is a `gather`. A node of size 1
stands for that value repeated as often as its user needs, so callers keep track of lengths.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Operand = Node | Array | float

_serials = itertools.count()


class Range(IntEnum):
    """What is proved of a node's values. Each implies those before it."""

    ANY = 0
    NONNEGATIVE = 1
    POSITIVE = 2
    UNIT = 3  # strictly between 0 and 1


class Node:
    """One vector in an expression.

    `kind` is "input", "const", "map" (elementwise), "power", "gather", "concat", "linear",
    "take", "scatter", "matmul", "cholesky", "solve", "call" (a PyTensor op run as it is) or
    "random". `data` is whatever else that kind needs. Build nodes with `algebra`.
    """

    __slots__ = (
        "args",
        "data",
        "finite",
        "kind",
        "range",
        "serial",
        "size",
        "sources",
        "users",
        "whole",
    )
    __array_ufunc__ = None  # so that `array * node` comes to `__rmul__`

    def __init__(
        self,
        kind: str,
        args: tuple[Node, ...],
        size: int,
        data: Any = None,
        range: Range = Range.ANY,
        finite: bool = False,
    ) -> None:
        self.kind, self.args, self.size, self.data = kind, args, int(size), data
        self.range, self.finite = range, finite
        self.whole = False  # true of an input that takes only whole numbers
        self.serial = next(_serials)
        self.users: dict[Hashable, Node] = {}
        self.sources: frozenset[Node] = frozenset([self] if kind in ("input", "random") else [])
        for arg in args:
            if not arg.sources <= self.sources:
                self.sources = self.sources | arg.sources if self.sources else arg.sources

    @property
    def constant(self) -> bool:
        return self.kind == "const"

    def equals(self, value: float) -> bool:
        """Whether this is the constant `value`."""
        return self.kind == "const" and self.size == 1 and bool(self.data[0] == value)

    def is_map(self, *names: str) -> bool:
        return self.kind == "map" and self.data.name in names

    def __repr__(self) -> str:
        detail = self.data.name if self.kind in ("map", "call") else self.kind
        return f"<{self.data if self.kind == 'input' else detail}[{self.size}]>"

    def __add__(self, other: Operand) -> Node:
        return _apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return _apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return _apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return _apply("mul", self, other)

    def __neg__(self) -> Node:
        return _apply("mul", self, -1.0)

    def __pow__(self, exponent: Operand) -> Node:
        return _apply("pow", self, exponent)

    def __truediv__(self, other: Operand) -> Node:
        return self * as_node(other) ** -1.0

    def __rtruediv__(self, other: Operand) -> Node:
        return self**-1.0 * other

    __radd__ = __add__
    __rmul__ = __mul__


def _apply(name: str, *operands: Operand) -> Node:
    from pplkit.density.algebra import apply  # the algebra is written in terms of Node

    return apply(name, *operands)


def symbol(name: str, size: int, range: Range = Range.ANY) -> Node:
    """A new input."""
    return Node("input", (), size, name, range, finite=True)


def const(values: Any) -> Node:
    """A constant, shortened to one element if all are equal."""
    values = np.asarray(values, dtype=float).ravel()
    if values.size == 0:
        return Node("const", (), 0, values, finite=True)
    low, high = (values[0], values[0]) if values.size == 1 else (values.min(), values.max())
    if low == high:
        values = values[:1].copy()
    known = Range(int(low >= 0) + int(low > 0) + int(low > 0 and high < 1))
    return Node("const", (), values.size, values, known, bool(-np.inf < low and high < np.inf))


def as_node(operand: Operand) -> Node:
    return operand if isinstance(operand, Node) else const(operand)


def shared(
    kind: str,
    args: tuple[Node, ...],
    size: int,
    data: Any,
    key: Hashable,
    range: Range = Range.ANY,
    finite: bool = False,
) -> Node:
    """The one node for this operation, so that a repeated subexpression is computed once."""
    owner = max(args, key=lambda arg: (not arg.constant, arg.serial))
    names = (arg.data[0] if arg.constant and arg.size == 1 else ("", arg.serial) for arg in args)
    key = (kind, size, key, *names)
    if key not in owner.users:
        owner.users[key] = Node(kind, args, size, data, range, finite)
    return owner.users[key]


def ancestry(outputs: Iterable[Node], through: Iterable[Node] | None = None) -> list[Node]:
    """The nodes behind `outputs`, arguments first; only those that depend on `through` if given."""
    wanted = None if through is None else frozenset(through)
    seen: set[Node] = set()
    stack = list(outputs)
    while stack:
        node = stack.pop()
        if node not in seen and (wanted is None or not wanted.isdisjoint(node.sources)):
            seen.add(node)
            stack.extend(node.args)
    return sorted(seen, key=lambda node: node.serial)
