"""Build elementwise and indexing nodes, simplifying on the way.

Three kinds of rule apply: guards that the ranges prove are dropped, unstable compositions such
as log(sigmoid(x)) are replaced, and work is moved to where there are fewest elements.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pplkit.density.elementwise import FUNCTIONS, TESTS, Function
from pplkit.density.node import Array, Node, Operand, Range, as_node, const, shared

# Rules that recurse into their arguments stop here, which keeps unrolled loops cheap to build.
MAX_DEPTH = 24


def apply(function: str | Function, *operands: Operand) -> Node:
    """An elementwise function of nodes of one size, or of size 1."""
    f = FUNCTIONS[function] if isinstance(function, str) else function
    args = tuple(as_node(operand) for operand in operands)
    if any(arg.size == 0 for arg in args):
        return const([])
    if all(arg.constant for arg in args):
        with np.errstate(all="ignore"):
            return const(f.compute(*(arg.data for arg in args)))
    if f.name in ("add", "mul"):
        args = tuple(sorted(args, key=lambda arg: (not arg.constant, arg.serial)))
    simpler = _RULES[f.name](*args) if f.name in _RULES else None
    simpler = simpler or _before_gather(lambda *bases: apply(f, *bases), args)
    if simpler:
        return simpler
    size = max(arg.size for arg in args)
    return shared("map", args, size, f, f.name, _range(f.name, args), _finite(f.name, args))


def log(x: Operand) -> Node:
    return apply("log", x)


def switch(test: Operand, if_true: Operand, if_false: Operand) -> Node:
    return apply("switch", test, if_true, if_false)


def gather(x: Node, index: Array) -> Node:
    """`x[index]` for a constant index."""
    index = np.asarray(index, dtype=np.intp).ravel()
    if index.size == 0:
        return const([])
    if x.size == 1:
        return x
    if x.constant:
        return const(x.data[index])
    if x.kind == "gather":
        return gather(x.args[0], x.data[index])
    if index[0] == index[-1] and (index == index[0]).all():
        index = index[:1]
    if x.kind == "concat":
        sizes = np.array([arg.size for arg in x.args])
        ends = np.cumsum(sizes)
        piece = np.searchsorted(ends, index, side="right")
        used = np.bincount(piece, minlength=sizes.size) > 0
        if not used.all():
            dropped = np.cumsum(sizes * ~used)
            kept = [x.args[i] for i in np.flatnonzero(used)]
            return gather(_joined(kept), index - dropped[piece])
    if index.size == x.size and (index == np.arange(x.size)).all():
        return x
    return shared("gather", (x,), index.size, index, hash(index.tobytes()), x.range, x.finite)


def spread(x: Node, size: int) -> Node:
    """`x` with all its elements present, for the operations that do not broadcast."""
    if x.size == size:
        return x
    if x.constant:
        return Node("const", (), size, np.repeat(x.data, size), x.range, x.finite)
    return shared("gather", (x,), size, np.zeros(size, np.intp), "spread", x.range, x.finite)


def selection(x: Node, size: int) -> tuple[Node, Array]:
    """A node and the index that picks `size` elements of `x` out of it."""
    if x.kind == "gather" and x.size == size and x.args[0].size <= size:
        return x.args[0], x.data
    return x, np.arange(size) if x.size > 1 else np.zeros(size, np.intp)


def concat(parts: Sequence[tuple[Node, int]]) -> Node:
    """Join nodes, each given with its length."""
    parts = [(node, size) for node, size in parts if size]
    if all(node.constant for node, _ in parts):
        return const(np.concatenate([np.empty(0)] + [spread(n, size).data for n, size in parts]))
    offsets: dict[Node, int] = {}
    indices, end = [], 0
    for node, size in parts:
        base, index = selection(node, size)
        if base not in offsets:
            offsets[base], end = end, end + base.size
        indices.append(index + offsets[base])
    return gather(_joined(list(offsets)), np.concatenate(indices))


def _joined(args: list[Node]) -> Node:
    if len(args) == 1:
        return args[0]
    if all(arg.constant for arg in args):
        return const(np.concatenate([arg.data for arg in args]))
    size, known = sum(arg.size for arg in args), min(arg.range for arg in args)
    return shared("concat", tuple(args), size, None, None, known, all(a.finite for a in args))


def take(table: Node, index: Node) -> Node:
    """`table[index]` for an index that varies. One out of range is clipped to it."""
    if index.constant:
        return gather(table, np.clip(index.data, 0, table.size - 1))
    if table.size == 1:
        return table
    return shared("take", (table, index), index.size, None, None, table.range, table.finite)


def restrict(x: Node, rows: Array, depth: int = 0) -> Node:
    """`x[rows]`, computing only those rows."""
    if x.size > 1 and 0 < rows.size < x.size and depth < MAX_DEPTH:
        if x.kind == "map":
            return apply(x.data, *(restrict(arg, rows, depth + 1) for arg in x.args))
        if x.kind == "power":
            return restrict(x.args[0], rows, depth + 1) ** x.data
        if x.kind == "linear":
            key = hash(rows.tobytes()), x.serial
            return shared("linear", x.args, rows.size, x.data[rows], key, x.range, x.finite)
    return gather(x, rows)


def is_compact(x: Node) -> bool:
    """Whether `x` only repeats a few values."""
    return x.size == 1 or (x.kind == "gather" and 2 * x.args[0].size <= x.size)


def is_short_product(x: Node) -> bool:
    """Whether `x` is a product of few enough factors to take apart, unlike a long loop's."""
    pending = [x]
    for _ in range(MAX_DEPTH):
        pending = [arg for node in pending if node.is_map("mul") for arg in node.args][:MAX_DEPTH]
        if not pending:
            return x.is_map("mul")
    return False


def _before_gather(compute: Callable[..., Node], args: tuple[Node, ...]) -> Node | None:
    """f(x[i], y[i]) as f(x, y)[i], where that is less work."""
    long = [arg for arg in args if arg.size > 1]
    if not long or any(arg.kind != "gather" or arg.args[0].size > arg.size for arg in long):
        return None
    index = long[0].data
    if len({arg.args[0].size for arg in long}) > 1:
        return None
    if not all(arg.data is index or np.array_equal(arg.data, index) for arg in long):
        return None
    return gather(compute(*(arg.args[0] if arg.size > 1 else arg for arg in args)), index)


def _positive(*nodes: Node) -> bool:
    return all(node.range >= Range.POSITIVE for node in nodes)


def _range(name: str, args: tuple[Node, ...]) -> Range:
    least, most = min(arg.range for arg in args), max(arg.range for arg in args)
    if name in ("mul", "minimum"):
        return least
    if name in ("add", "maximum") and least >= Range.NONNEGATIVE:
        return min(most, Range.POSITIVE)
    if name == "switch":
        return min(args[1].range, args[2].range)
    if name == "sigmoid" or (name == "sub" and args[0].equals(1) and args[1].range == Range.UNIT):
        return Range.UNIT
    if name in ("exp", "softplus"):
        return Range.POSITIVE
    return Range.NONNEGATIVE if name == "abs" or name in TESTS else Range.ANY


def _finite(name: str, args: tuple[Node, ...]) -> bool:
    if name in TESTS:
        return True
    if name == "log":
        return _positive(*args) and args[0].finite
    safe = ("add", "sub", "mul", "maximum", "minimum", "switch", "abs", "sigmoid", "softplus")
    return name in safe and all(arg.finite for arg in args)


def _complement(x: Node) -> Node | None:
    """y where x is 1 - y."""
    return x.args[1] if x.is_map("sub") and x.args[0].equals(1) else None


def _negated(x: Node) -> Node | None:
    return x.args[1] if x.is_map("mul") and x.args[0].equals(-1) else None


def _add(a: Node, b: Node) -> Node | None:
    if a.equals(0):
        return b
    if negated := _negated(b):
        return a - negated
    return b - negated if (negated := _negated(a)) else None


def _sub(a: Node, b: Node) -> Node | None:
    if b.equals(0):
        return a
    if a.equals(0):
        return -b
    if a is b and a.finite:
        return const(0)
    if a.equals(1) and b.is_map("sigmoid"):
        return apply("sigmoid", -b.args[0])
    return _complement(b) if a.equals(1) else None


def _mul(a: Node, b: Node) -> Node | None:
    if a.equals(0):
        return a
    if a.equals(1):
        return b
    if a is b:
        return a**2.0
    if a.constant and b.is_map("mul") and b.args[0].constant and a.size <= b.args[0].size:
        return (a * b.args[0]) * b.args[1]
    (base, p), (other, q) = ((x.args[0], x.data) if x.kind == "power" else (x, 1.0) for x in (a, b))
    return base ** (p + q) if base is other and _positive(base) else None


def _chain(weight: Node, slope: Node) -> Node | None:
    harmless = (
        x.equals(0) or (x.finite and (_positive(x) or (x.constant and x.data.all())))
        for x in (weight, slope)
    )
    return weight * slope if any(harmless) or (weight.finite and slope.finite) else None


def _pow(x: Node, exponent: Node) -> Node | None:
    if not (exponent.constant and exponent.size == 1):
        return None
    p = float(exponent.data[0])
    if p in (0, 1):
        return x if p else const(1)
    if x.kind == "power" and (_positive(x.args[0]) or (p.is_integer() and x.data.is_integer())):
        return x.args[0] ** (x.data * p)
    if x.is_map("exp") and p < 0:
        return apply("exp", p * x.args[0])
    if is_short_product(x):
        a, b = x.args
        if _positive(a, b) or (p.is_integer() and (is_compact(a) or is_compact(b) or a.constant)):
            return a**p * b**p
    if moved := _before_gather(lambda base: base**p, (x,)):
        return moved
    known = Range.POSITIVE if _positive(x) else Range(int(p % 2 == 0 or x.range > Range.ANY))
    finite = x.finite and (_positive(x) or (p > 0 and p.is_integer()))
    return shared("power", (x,), x.size, p, p, known, finite)


def _log(x: Node) -> Node | None:
    if x.is_map("exp"):
        return x.args[0]
    if x.is_map("sigmoid"):
        return -apply("softplus", -x.args[0])
    if x.kind == "power" and _positive(x.args[0]):
        return x.data * log(x.args[0])
    if is_short_product(x) and _positive(*x.args):
        return log(x.args[0]) + log(x.args[1])
    if x.is_map("add") and x.args[0].equals(1):
        return apply("log1p", x.args[1])
    if (rest := _complement(x)) and rest.is_map("exp"):
        return apply("log1mexp", rest.args[0])
    return None


def _log1p(x: Node) -> Node | None:
    if x.is_map("exp"):
        return apply("softplus", x.args[0])
    negated = _negated(x)
    if negated and (negated.range == Range.UNIT or negated.is_map("exp", "sigmoid")):
        return log(1.0 - negated)
    return None


def _switch(test: Node, a: Node, b: Node) -> Node | None:
    if a is b or (a.constant and a.size == 1 and b.equals(a.data[0])):
        return a
    if not test.constant:
        return None
    if test.size == 1:
        return a if test.data[0] else b
    yes, no = np.flatnonzero(test.data), np.flatnonzero(test.data == 0)
    both = concat([(restrict(a, yes), yes.size), (restrict(b, no), no.size)])
    place = np.empty(test.size, np.intp)
    place[np.concatenate([yes, no])] = np.arange(test.size)
    return gather(both, place)


def _bounds(x: Node) -> tuple[float, float, bool]:
    """The least and greatest value, and whether they can be reached."""
    if x.constant:
        return x.data.min(), x.data.max(), True
    low, high = 0.0 if x.range > Range.ANY else -np.inf, 1.0 if x.range == Range.UNIT else np.inf
    return low, high, x.range < Range.POSITIVE and not (x.finite and x.range == Range.ANY)


def _below(a: Node, b: Node) -> bool:
    """Whether a < b is proved."""
    (_, high, a_closed), (low, _, b_closed) = _bounds(a), _bounds(b)
    return high < low or (high == low and not (a_closed and b_closed))


def _lt(a: Node, b: Node) -> Node | None:
    return const(1) if _below(a, b) else const(0) if _bounds(b)[1] <= _bounds(a)[0] else None


def _le(a: Node, b: Node) -> Node | None:
    above = _lt(b, a)
    return above and 1.0 - above


_RULES: dict[str, Callable[..., Node | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "chain": _chain,
    "pow": _pow,
    "log": _log,
    "log1p": _log1p,
    "switch": _switch,
    "lt": _lt,
    "le": _le,
    "eq": lambda a, b: const(0) if _below(a, b) or _below(b, a) else None,
    "abs": lambda x: x if x.range > Range.ANY else None,
    "sign": lambda x: const(1) if _positive(x) else None,
    "exp": lambda x: x.args[0] if x.is_map("log") and _positive(x.args[0]) else None,
    "isnan": lambda x: const(0) if x.finite else None,
    "isinf": lambda x: const(0) if x.finite else None,
}
