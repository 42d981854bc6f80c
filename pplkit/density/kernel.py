"""The compiled loop that runs arithmetic instructions.

It is the same for every model, so Numba compiles it once per installation and caches it. Indices
are unsigned because Numba would otherwise test each for wrapping, which stops vectorisation.
"""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from pplkit.density import opcodes as op
from pplkit.density.node import Array

ZERO, ONE = np.uint64(0), np.uint64(1)
# Sums may be reordered, but NaN and infinity keep their meaning.
_ARITHMETIC = {"fastmath": {"reassoc", "contract"}, "_nrt": False}
_VERSION = zlib.crc32(Path(__file__).read_bytes() + Path(op.__file__).read_bytes())


def compiled(**options: Any) -> Callable[[Any], Any]:
    """Numba's `njit`, cached under a name that changes with this file and the opcodes.

    Numba itself notices changes only to the file that defines a function, not to what it calls.
    """

    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{_VERSION:x}"
        return njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(
            function
        )

    return decorate


@compiled(no_cpython_wrapper=True)
def _psi(x: float) -> float:
    """The digamma function, by reflection, recurrence and its asymptotic series."""
    out = 0.0
    if x <= 0:
        out, x = -math.pi / math.tan(math.pi * x), 1 - x
    while x < 12:
        out, x = out - 1 / x, x + 1
    y = 1 / (x * x)
    series = y * (1 / 12 - y * (1 / 120 - y * (1 / 252 - y * (1 / 240 - y / 132))))
    return out + math.log(x) - 0.5 / x - series


@compiled(no_cpython_wrapper=True)
def _function(which: int, x: float, y: float) -> float:
    """The function at position `which` of `opcodes.FUNCTION_NAMES`."""
    if which == 0:
        return 0.0 if x == 0 or y == 0 else x * y
    if which == 1:
        return 1.0 if x < y else 0.0
    if which == 2:
        return 1.0 if x <= y else 0.0
    if which == 3:
        return 1.0 if x == y else 0.0
    if which == 4:
        return x if x > y or x != x else y
    if which == 5:
        return x if x < y or x != x else y
    if which == 6:
        return math.pow(x, y)
    if which == 7:
        return 1 / (1 + math.exp(-x))
    if which == 8:
        return (x if x > 0 else 0.0) + math.log1p(math.exp(-abs(x)))
    if which == 9:
        return math.log1p(x)
    if which == 10:
        return math.lgamma(x)
    if which == 11:
        return _psi(x)
    if which == 12:
        return abs(x)
    if which == 13:
        return np.floor(x)
    if which == 14:
        return np.trunc(x)
    if which == 15:
        return 1.0 if x > 0 else -1.0 if x < 0 else x
    if which == 16:
        return 1.0 if x != x else 0.0
    if which == 17:
        return 1.0 if abs(x) == np.inf else 0.0
    if which == 18:
        return math.expm1(x)
    if which == 19:
        return math.log1p(-math.exp(x)) if x < -0.693 else math.log(-math.expm1(x))
    if which == 20:
        return math.tanh(x)
    if which == 21:
        return math.erf(x)
    if which == 22:
        return math.erfc(x)
    if which == 23:
        if x < 25:
            return math.exp(x * x) * math.erfc(x)
        y = 0.5 / (x * x)
        return (1 - y * (1 - 3 * y * (1 - 5 * y * (1 - 7 * y)))) / (x * math.sqrt(math.pi))
    return math.sin(x) if which == 24 else math.cos(x) if which == 25 else x / y


@compiled(**_ARITHMETIC, no_cpython_wrapper=True)
def _matmul(m: Array, out: int, a: int, b: int, rows: int, inner: int, columns: int) -> None:
    for i in range(rows):
        row, left = out + i * columns, a + i * inner
        if columns == 1:
            total = 0.0
            for k in range(inner):
                total += m[left + k] * m[b + k]
            m[row] = total
            continue
        for j in range(columns):
            m[row + j] = 0.0
        for k in range(inner):
            factor, right = m[left + k], b + k * columns
            for j in range(columns):
                m[row + j] += factor * m[right + j]


@compiled(**_ARITHMETIC, no_cpython_wrapper=True)
def _cholesky(m: Array, out: int, a: int, n: int) -> None:
    for i in range(n):
        for j in range(i + ONE):
            rest = m[a + i * n + j]
            for k in range(j):
                rest -= m[out + i * n + k] * m[out + j * n + k]
            m[out + i * n + j] = math.sqrt(rest) if i == j else rest / m[out + j * n + j]


@compiled(**_ARITHMETIC, no_cpython_wrapper=True)
def _solve(m: Array, out: int, a: int, b: int, n: int, columns: int, transposed: int) -> None:
    for step in range(n):
        i = n - ONE - step if transposed else step
        row = out + i * columns
        for j in range(columns):
            m[row + j] = m[b + i * columns + j]
        for before in range(step):
            k = n - ONE - before if transposed else before
            factor = m[a + k * n + i] if transposed else m[a + i * n + k]
            for j in range(columns):
                m[row + j] -= factor * m[out + k * columns + j]
        for j in range(columns):
            m[row + j] /= m[a + i * n + i]


@compiled(**_ARITHMETIC)
def compute(code: Array, ints: Array, m: Array, start: int) -> np.int64:
    """Run from instruction `start` up to the first that is not arithmetic, and return its place."""
    at = np.uint64(start)
    while True:
        kind = np.int64(code[at, 0])
        out, n, a, b = code[at, 1], code[at, 2], code[at, 3], code[at, 4]
        if kind == op.ADD:
            for i in range(n):
                m[out + i] = m[a + i] + m[b + i]
        elif kind == op.ADD_SCALAR:
            x = m[a]
            for i in range(n):
                m[out + i] = x + m[b + i]
        elif kind == op.SUB:
            for i in range(n):
                m[out + i] = m[a + i] - m[b + i]
        elif kind == op.SUB_SCALAR:
            x = m[a]
            for i in range(n):
                m[out + i] = x - m[b + i]
        elif kind == op.SUB_FROM:
            x = m[b]
            for i in range(n):
                m[out + i] = m[a + i] - x
        elif kind == op.MUL:
            for i in range(n):
                m[out + i] = m[a + i] * m[b + i]
        elif kind == op.MUL_SCALAR:
            x = m[a]
            for i in range(n):
                m[out + i] = x * m[b + i]
        elif kind == op.COPY:
            for i in range(n):
                m[out + i] = m[a + i]
        elif kind == op.GATHER:
            for i in range(n):
                m[out + i] = m[ints[a + i]]
        elif kind == op.SQUARE:
            for i in range(n):
                m[out + i] = m[a + i] * m[a + i]
        elif kind == op.RECIPROCAL:
            for i in range(n):
                m[out + i] = 1 / m[a + i]
        elif kind == op.SQRT:
            for i in range(n):
                m[out + i] = math.sqrt(m[a + i])
        elif kind == op.EXP:
            for i in range(n):
                m[out + i] = math.exp(m[a + i])
        elif kind == op.LOG:
            for i in range(n):
                m[out + i] = math.log(m[a + i])
        elif kind == op.SPARSE:  # row pointers at a, columns at b, values at c
            c = code[at, 5]
            for i in range(n):
                x = 0.0
                for k in range(ints[a + i], ints[a + i + ONE]):
                    x += m[c + k] * m[ints[b + k]]
                m[out + i] = x
        elif kind < op.STOP:
            c, d, e = code[at, 5], code[at, 6], code[at, 7]
            if kind == op.FUNCTION:  # strides c and d
                for i in range(n):
                    m[out + i] = _function(np.int64(e), m[a + i * c], m[b + i * d])
            elif kind == op.SWITCH:  # the strides of the test a, and of b and c, are the bits of d
                e, f, g = d & ONE, (d >> ONE) & ONE, d >> ONE >> ONE
                for i in range(n):
                    m[out + i] = m[b + i * f] if m[a + i * e] != 0 else m[c + i * g]
            elif kind == op.TAKE:  # from c elements at a, by the index at b
                for i in range(n):
                    m[out + i] = m[
                        a + (min(np.uint64(m[b + i]), c - ONE) if m[b + i] > 0 else ZERO)
                    ]
            elif kind == op.SCATTER:  # c elements at a, by the index at b
                for i in range(n):
                    m[out + i] = 0.0
                for i in range(c):
                    m[out + min(np.uint64(m[b + i]), n - ONE)] += m[a + i]
            else:  # a stack of n matrices
                for i in range(n):
                    if kind == op.MATMUL:
                        _matmul(m, out + i * c * e, a + i * c * d, b + i * d * e, c, d, e)
                    elif kind == op.CHOLESKY:
                        _cholesky(m, out + i * c * c, a + i * c * c, c)
                    else:
                        _solve(m, out + i * c * d, a + i * c * c, b + i * c * d, c, d, e)
        else:
            return np.int64(at)
        at += ONE


@compiled(_nrt=False)
def compute_at(code: Array, ints: Array, m: Array, x: Array) -> np.int64:
    """`compute` from the top, with `x` copied to the start of memory."""
    for i in range(x.size):
        m[i] = x[i]
    return compute(code, ints, m, np.int64(0))
