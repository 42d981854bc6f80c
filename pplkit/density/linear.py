"""Build sums and other linear maps, pushing them towards the data.

A sum over observations is moved through additions and common factors until it meets constants,
where it is done once. That is all there is to sufficient statistics here: no rule knows a family.
"""

from typing import Any

import numpy as np
from scipy import sparse

from pplkit.density.algebra import (
    MAX_DEPTH,
    apply,
    concat,
    gather,
    is_compact,
    selection,
    spread,
    switch,
)
from pplkit.density.node import Array, Node, Range, const, shared

type Matrix = Any  # a NumPy array or a SciPy CSR array

# Sums of fewer terms than this gain nothing from being rearranged.
_LONG = 6
# Squares of a linear predictor with more distinct terms than this in a row are left as they are.
_MAX_TERMS = 512


def linear(matrix: Matrix, x: Node, depth: int = 0) -> Node:
    """`matrix @ x` for a constant matrix."""
    rows, columns = matrix.shape
    if rows == 0 or matrix.size == 0:
        return const(np.zeros(rows))
    if x.size == 1:
        return x * const(matrix.sum(axis=1))
    if x.constant:
        with np.errstate(all="ignore"):
            return const(matrix @ x.data)
    is_sparse = sparse.issparse(matrix)
    if is_sparse and matrix.nnz == rows and (np.diff(matrix.indptr) == 1).all():
        return gather(x, matrix.indices) * const(matrix.data)
    if x.kind == "gather" and (is_sparse or x.args[0].size <= columns):
        return linear(matrix @ picking(x.data, x.args[0].size), x.args[0], depth)
    if x.kind == "linear" and _cheap_product(matrix, x.data):
        return linear(matrix @ x.data, x.args[0], depth)
    if columns >= max(_LONG, 2 * rows) and depth < MAX_DEPTH:
        pushed = _push(matrix, x, depth + 1)
        if pushed:
            return pushed
    values = matrix.data if is_sparse else matrix
    known = Range.ANY
    if x.range > Range.ANY and values.min() >= 0:
        filled = x.range >= Range.POSITIVE and matrix.sum(axis=1).min() > 0
        known = Range.POSITIVE if filled else Range.NONNEGATIVE
    parts = (matrix.data, matrix.indices, matrix.indptr) if is_sparse else (matrix,)
    key = tuple(hash(part.tobytes()) for part in parts) if matrix.size < 10**5 else id(matrix)
    return shared("linear", (x,), rows, matrix, key, known, x.finite)


def picking(index: Array, size: int) -> Matrix:
    """The matrix of `x[index]` for an `x` of that size."""
    pointers = np.arange(index.size + 1)
    return sparse.csr_array((np.ones(index.size), index, pointers), shape=(index.size, size))


def total(x: Node, size: int | None = None) -> Node:
    """The sum of the `size` elements of `x`."""
    size = x.size if size is None else size
    if x.size <= 1 or x.constant:
        return x * float(size) if x.size == 1 else const(x.data.sum())
    return linear(summing(size), x)


def summing(size: int) -> Matrix:
    """One row of ones."""
    return sparse.csr_array((np.ones(size), np.arange(size), [0, size]), (1, size))


def scatter(x: Node, index: Node | Array, size: int, length: int) -> Node:
    """Add each of the `length` elements of `x` to its place in a vector of `size` zeros."""
    if size == 1:
        return total(x, length)
    if not isinstance(index, Node):
        return linear(picking(np.ravel(index), size).T.tocsr(), x)
    if index.constant:
        return scatter(x, spread(index, length).data.astype(np.intp), size, length)
    args = (spread(x, length), spread(index, length))
    return shared("scatter", args, size, None, None, min(x.range, Range.NONNEGATIVE), x.finite)


def fold(name: str, x: Node, ids: Array) -> Node:
    """Reduce each row of `x[ids]` with a function of two arguments."""
    if name == "add" and (ids.shape[1] > 4 or ids.shape[0] == 1):
        pointers = np.arange(len(ids) + 1) * ids.shape[1]
        shape = (len(ids), int(ids.max(initial=-1)) + 1 if x.size == 1 else x.size)
        return linear(sparse.csr_array((np.ones(ids.size), ids.ravel(), pointers), shape), x)
    half = ids.shape[1] // 2
    if half == 0:
        return gather(x, ids)
    pairs = apply(name, gather(x, ids[:, :half]), gather(x, ids[:, half : 2 * half]))
    out = fold(name, pairs, np.arange(len(ids) * half).reshape(-1, half))
    return apply(name, out, gather(x, ids[:, -1])) if ids.shape[1] % 2 else out


def scale_columns(matrix: Matrix, factors: Array) -> Matrix:
    if not sparse.issparse(matrix):
        return matrix * factors
    scaled = matrix.copy()
    scaled.data *= factors[matrix.indices]
    scaled.eliminate_zeros()  # a term with no weight may well be infinite
    return scaled


def _cheap_product(outer: Matrix, inner: Matrix) -> bool:
    entries = outer.shape[0] * inner.shape[1]
    if sparse.issparse(outer) and sparse.issparse(inner):
        entries = min(entries, np.diff(inner.indptr)[outer.indices].sum())
    return bool(entries <= outer.size + inner.size)


def _push(matrix: Matrix, x: Node, depth: int) -> Node | None:
    """`matrix @ x` with the sum moved inside the operation that makes `x`."""
    if x.is_map("add", "sub"):
        return apply(x.data, *(linear(matrix, arg, depth) for arg in x.args))
    if x.is_map("switch") and x.args[0].size == 1:
        return switch(x.args[0], *(linear(matrix, arg, depth) for arg in x.args[1:]))
    if x.kind == "concat" and len(x.args) <= _LONG:
        ends = np.cumsum([arg.size for arg in x.args])
        parts = (
            linear(matrix[:, end - arg.size : end], arg, depth)
            for arg, end in zip(x.args, ends, strict=True)
        )
        return sum(parts, const(0))
    if x.kind == "power" and x.data == 2 and sparse.issparse(matrix):
        short = fewer_squares(matrix, x.args[0])
        return short and linear(short[0], short[1] ** 2.0, MAX_DEPTH)
    if not x.is_map("mul"):
        return None
    for factor, rest in (x.args, x.args[::-1]):
        if factor.size == 1:
            return factor * linear(matrix, rest, depth)
        if factor.constant and factor.finite:
            return linear(scale_columns(matrix, factor.data), rest, depth)
    for factor, rest in (x.args, x.args[::-1]):
        if is_compact(factor) and sparse.issparse(matrix):
            return _regrouped(matrix, factor, rest, depth)
    for factor, rest in (x.args, x.args[::-1]):
        if factor.is_map("mul") and (factor.args[0].constant or is_compact(factor.args[0])):
            return linear(matrix, factor.args[0] * (factor.args[1] * rest), depth)
    return None


def _regrouped(matrix: Matrix, factor: Node, rest: Node, depth: int) -> Node | None:
    """Sum `rest` over the terms that share an element of `factor`, and multiply afterwards."""
    base, index = factor.args[0], factor.data
    entries = matrix.tocoo()
    keys = entries.row.astype(np.int64) * base.size + index[entries.col]
    keys, group = np.unique(keys, return_inverse=True)
    if 2 * keys.size > entries.nnz:
        return None
    inner = sparse.csr_array((entries.data, (group, entries.col)), (keys.size, matrix.shape[1]))
    products = gather(base, keys % base.size) * linear(inner, rest, depth)
    return scatter(products, keys // base.size, matrix.shape[0], keys.size)


def _affine(x: Node, size: int, depth: int = 0) -> tuple[Array, list[tuple[Node, Array, Array]]]:
    """`x` as an offset and terms (node, index, weight), each `(weight * node[index]).sum(1)`."""
    if x.constant:
        return spread(x, size).data, []
    if x.size > 1 and depth < MAX_DEPTH:
        if x.is_map("add", "sub"):
            sign = 1.0 if x.is_map("add") else -1.0
            (a, left), (b, right) = (_affine(arg, size, depth + 1) for arg in x.args)
            return a + sign * b, left + [(n, index, sign * w) for n, index, w in right]
        if x.is_map("mul") and x.args[0].constant:
            factor = spread(x.args[0], size).data
            offset, terms = _affine(x.args[1], size, depth + 1)
            return factor * offset, [(n, index, factor[:, None] * w) for n, index, w in terms]
        if x.kind == "linear" and not sparse.issparse(x.data):
            index = np.broadcast_to(np.arange(x.data.shape[1]), x.data.shape)
            return np.zeros(size), [(x.args[0], index, x.data)]
    base, index = selection(x, size)
    return np.zeros(size), [(base, index[:, None], np.ones((size, 1)))]


def fewer_squares(matrix: Matrix, residual: Node) -> tuple[Matrix, Node] | None:
    """A smaller matrix and residual with the same `matrix @ residual**2`, if there are any.

    Rows that read the same elements are replaced by the R of their QR decomposition, which
    unlike a Gram matrix loses no digits when the data lie far from zero.
    """
    sign = np.sign(matrix.data[0])
    if (np.sign(matrix.data) != sign).any():
        return None
    offset, terms = _affine(residual, residual.size)
    width = sum(index.shape[1] for _, index, _ in terms)
    if not 0 < width <= _MAX_TERMS or 2 * (width + 1) * matrix.shape[0] > matrix.nnz:
        return None
    entries = matrix.tocoo()
    group = entries.row.astype(np.int64)
    for node, index, _ in terms:
        if index.shape[1] == 1 and node.size > 1:
            group = np.unique(group * node.size + index[entries.col, 0], return_inverse=True)[1]
    counts = np.bincount(group)
    if 1.25 * np.minimum(counts, width + 1).sum() > entries.nnz:
        return None
    table = np.column_stack([*(weight for _, _, weight in terms), offset])
    if not np.isfinite(table).all():
        return None
    order, starts = np.argsort(group, kind="stable"), np.cumsum(counts) - counts
    blocks, examples = [], []
    for count in np.unique(counts[counts > 0]):
        members = order[starts[counts == count, None] + np.arange(count)]
        stack = table[entries.col[members]]
        stack *= np.sqrt(sign * entries.data[members])[..., None]
        r = np.linalg.qr(stack, mode="r")
        blocks.append(r.reshape(-1, width + 1))
        examples.append(np.repeat(members[:, 0], r.shape[1]))
    short, example = np.concatenate(blocks), np.concatenate(examples)
    bases = concat([(node, node.size) for node, _, _ in terms])
    ends = np.cumsum([node.size for node, _, _ in terms])
    columns = np.column_stack(
        [i[entries.col[example]] + end - n.size for (n, i, _), end in zip(terms, ends, strict=True)]
    )
    pointers = np.arange(len(short) + 1) * width
    design = sparse.csr_array(
        (short[:, :-1].ravel(), columns.ravel(), pointers), (len(short), ends[-1])
    )
    design.eliminate_zeros()
    adding = sign * picking(entries.row[example], matrix.shape[0]).T.tocsr()
    return adding, linear(design, bases, MAX_DEPTH) + short[:, -1]
