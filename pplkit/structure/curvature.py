"""The entries that one product of affine expressions adds to a precision matrix."""

import numpy as np
from scipy import sparse

from pplkit.graph.node import Node, const
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops import matrices
from pplkit.graph.ops.linear import scatter
from pplkit.graph.ops.moves import gather
from pplkit.numerics.arrays import Array
from pplkit.structure.elimination import key_of, pairs_in_rows
from pplkit.structure.factors import split_scale
from pplkit.structure.links import Affine, LinkError

# The largest block whose precision is stored whole because discrete variables choose its entries.
_MAX_CHOSEN = 300
# A design matrix with more than this share of its entries filled is multiplied densely.
_FILLED = 0.25
# With fewer columns than this, a dense product saves nothing.
_FEW_COLUMNS = 16


def curvature(a: Affine, b: Affine, weight: Node, dim: int) -> tuple[Array, Node]:
    """Keys and values of minus the Hessian of sum(weight * a * b)."""
    if a is b and a.row.size and a.column.constant:
        fixed, scale = split_scale(weight)
        if a.weight.constant and fixed.constant:
            keys, gram = _constant_gram(a, fixed.data, dim)
            return keys, const(-2 * gram) * scale
        if _is_dense(a):
            return _dense_gram(a, -2.0 * weight, dim)
    i, j = pairs_in_rows(a, b)
    constant_columns = a.column.constant and b.column.constant
    if a is b and constant_columns:  # each pair comes twice
        i, j = (side[a.columns[i] >= a.columns[j]] for side in (i, j))
    values = gather(a.weight, i) * gather(b.weight, j) * gather(weight, a.row[i])
    if constant_columns:
        left, right = a.columns[i], b.columns[j]
        return key_of(left, right, dim), values * np.where((left == right) | (a is b), -2.0, -1.0)
    if a is b and i.size == a.row.size:  # one entry in a row, so only the diagonal
        return np.arange(dim) * (dim + 1), -2.0 * scatter(values, a.column, dim, i.size)
    if dim > _MAX_CHOSEN:
        raise LinkError(f"a discrete index into more than {_MAX_CHOSEN} coupled elements")
    p, q = gather(a.column, i), gather(b.column, j)
    key = fn.maximum(p, q) * float(dim) + fn.minimum(p, q)
    rows, columns = np.tril_indices(dim)
    lower = gather(scatter(values, key, dim * dim, i.size), rows * dim + columns)
    return rows * dim + columns, lower * np.where(rows == columns, -2.0, -1.0)


def _constant_gram(a: Affine, weights: Array, dim: int) -> tuple[Array, Array]:
    entries = np.broadcast_to(a.weight.data, a.row.shape), (a.row, a.columns)
    design = sparse.csr_array(entries, (a.size, dim))
    if design.nnz > _FILLED * a.size * dim:
        design = design.toarray()
    weighted = design * np.broadcast_to(weights, a.size)[:, None]
    gram = sparse.tril(sparse.coo_array(design.T @ weighted)).tocoo()
    return gram.row.astype(np.intp) * dim + gram.col, gram.data


def curvature_work(a: Affine, b: Affine) -> float:
    """The least that `curvature` costs with varying weights, known without building it."""
    if a is b and a.column.constant and _is_dense(a):
        return a.row.size
    return float(np.bincount(a.row, minlength=a.size) @ np.bincount(b.row, minlength=b.size))


def _is_dense(a: Affine) -> bool:
    used = np.unique(a.columns).size
    return used >= _FEW_COLUMNS and a.row.size > _FILLED * a.size * used


def _dense_gram(a: Affine, weight: Node, dim: int) -> tuple[Array, Node]:
    used = np.unique(a.columns)
    n, k = a.size, used.size
    design = scatter(a.weight, a.row * k + np.searchsorted(used, a.columns), n * k, a.row.size)
    weighted = design * gather(weight, np.repeat(np.arange(n), k))
    gram = matrices.matmul(matrices.transpose(weighted, 1, n, k), design, (1, k, n, k))
    rows, columns = np.tril_indices(k)
    return used[rows] * dim + used[columns], gather(gram, rows * k + columns)
