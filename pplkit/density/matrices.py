"""Build products, Cholesky factors and triangular solves of stacks of matrices."""

import numpy as np
from scipy import linalg

from pplkit.density.algebra import gather, log, spread
from pplkit.density.linear import linear, total
from pplkit.density.node import Array, Node, const, shared

# Up to this order a loop over rows, vectorised over the stack, beats a LAPACK call per matrix.
_SMALL = 24


def matmul(a: Node, b: Node, shape: tuple[int, int, int, int]) -> Node:
    """A stack of (m, k) matrices times a stack of (k, n); `shape` is (stack, m, k, n)."""
    stack, m, k, n = shape
    if k == 1:
        which, row, column = np.indices((stack, m, n))
        return gather(a, which * m + row) * gather(b, which * n + column)
    a, b = spread(a, stack * m * k), spread(b, stack * k * n)
    if a.constant and b.constant:
        return const(a.data.reshape(stack, m, k) @ b.data.reshape(stack, k, n))
    if stack == 1 and n == 1 and a.constant:
        return linear(a.data.reshape(m, k), b)
    if stack == 1 and m == 1 and b.constant:
        return linear(b.data.reshape(k, n).T, a)
    return shared("matmul", (a, b), stack * m * n, shape, shape, finite=a.finite and b.finite)


def transpose(x: Node, stack: int, m: int, n: int) -> Node:
    return gather(x, np.arange(stack * m * n).reshape(stack, m, n).swapaxes(1, 2))


def cholesky(x: Node, stack: int, n: int) -> Node:
    """Lower factors, NaN where a matrix is not positive definite."""
    if n == 1:
        return x**0.5
    x = spread(x, stack * n * n)
    if x.constant:
        return const(cholesky_values(x.data.reshape(stack, n, n)))
    return shared("cholesky", (x,), x.size, (stack, n), n)


def solve(lower: Node, b: Node, shape: tuple[int, int, int], transposed: bool = False) -> Node:
    """Solve L x = b, or L' x = b, for (n, n) lower L and (n, k) b; `shape` is (stack, n, k)."""
    stack, n, k = shape
    if n == 1:
        return b / gather(lower, np.repeat(np.arange(stack), k))
    lower = spread(lower, stack * n * n)
    if lower.constant:
        inverse = solve_values(lower.data.reshape(stack, n, n), np.eye(n)[None], transposed)
        return matmul(const(inverse), b, (stack, n, n, k))
    data = (*shape, transposed)
    return shared("solve", (lower, spread(b, stack * n * k)), stack * n * k, data, data)


def log_determinant(x: Node, n: int) -> Node:
    """Of one positive definite matrix."""
    return 2.0 * total(log(gather(cholesky(x, 1, n), np.arange(n) * (n + 1))), n)


def inverse(x: Node, n: int) -> Node:
    """Of one positive definite matrix."""
    lower, shape = cholesky(x, 1, n), (1, n, n)
    return solve(lower, solve(lower, const(np.eye(n)), shape), shape, transposed=True)


def cholesky_values(matrices: Array) -> Array:
    """Lower factors of a stack, NaN where there is none."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        half = len(matrices) // 2
        return np.concatenate([cholesky_values(matrices[:half]), cholesky_values(matrices[half:])])


def solve_values(lower: Array, b: Array, transposed: bool) -> Array:
    """Triangular solves for stacks that broadcast."""
    if transposed:
        flipped = lower.swapaxes(-1, -2)[..., ::-1, ::-1]
        return solve_values(flipped, b[..., ::-1, :], False)[..., ::-1, :]
    out = np.empty(np.broadcast_shapes(lower.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    n = lower.shape[-1]
    if n <= _SMALL:
        for i in range(n):
            known = np.einsum("...j,...jk->...k", lower[..., i, :i], out[..., :i, :])
            out[..., i, :] = (b[..., i, :] - known) / lower[..., i, i, None]
        return out
    lower, b = np.broadcast_to(lower, (*out.shape[:-2], n, n)), np.broadcast_to(b, out.shape)
    for at in np.ndindex(out.shape[:-2]):
        out[at] = linalg.blas.dtrsm(1.0, lower[at], b[at], lower=True)
    return out
