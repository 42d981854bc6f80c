"""Evaluate nodes on NumPy for a batch of points, with nothing to compile."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from pplkit.clock import check_time
from pplkit.density.matrices import cholesky_values, solve_values
from pplkit.density.node import Array, Node, ancestry

# Elements in the widest temporary of a chunk: few enough to stay in cache, and the most allowed
# when several points are taken together to share one pass over a large data matrix.
_CHUNK, _LARGEST_CHUNK = 2**16, 2**21
# Element operations past which a second thread repays its start.
_PARALLEL_WORK = 2e7
# The smallest Gamma draw kept: a shape near 0 would otherwise underflow to a zero with no log.
TINY = 1e-300


def cores() -> int:
    """The processors this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def blas() -> ThreadpoolController:
    return ThreadpoolController()


class Program:
    """A function from batches of `inputs` to batches of `outputs`, each given with its length.

    Arrays have one row for each point, or a single row that all points share.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[tuple[Node, int]]) -> None:
        nodes = ancestry([*inputs, *(node for node, _ in outputs)])
        slot = {node: i for i, node in enumerate(nodes)}
        self._inputs = [slot[node] for node in inputs]
        self._outputs = [(slot[node], size) for node, size in outputs]
        self._initial = [node.data[None] if node.constant else None for node in nodes]
        computed = [node for node in nodes if node.args or node.kind == "random"]
        last_use = {arg: node for node in computed for arg in node.args}
        kept = {node for node, _ in outputs}
        self._steps = [
            (
                implementation(node),
                [slot[arg] for arg in node.args] + [-1] * (node.kind == "random"),
                slot[node],
                [slot[arg] for arg in set(node.args) - kept if last_use[arg] is node],
            )
            for node in computed
        ]
        self._threadsafe = not any(node.kind in ("random", "call") for node in computed)
        widest = max([1, *(node.size for node in computed)])
        self.chunk = max(1, _CHUNK // widest, min(16, _LARGEST_CHUNK // widest))
        self.steps = len(computed)
        self.work = sum(work_of(node) for node in computed)

    def __call__(self, *args: Array, rng: Any = None, rows: int | None = None) -> list[Array]:
        rows = max((len(arg) for arg in args), default=1) if rows is None else rows
        results = [np.empty((rows, size)) for _, size in self._outputs]

        def fill(start: int) -> None:
            part = slice(start, min(start + self.chunk, rows))
            values = self._run([a if len(a) == 1 else a[part] for a in args], rng, part)
            for result, value in zip(results, values, strict=True):
                result[part] = value

        starts = range(0, rows, self.chunk)
        if len(starts) > 1 and rows * self.work > _PARALLEL_WORK and self._threadsafe:
            _in_threads(fill, starts)
        else:
            for start in starts:
                if start:
                    check_time()
                fill(start)
        return results

    def _run(self, args: list[Array], rng: Any, part: slice) -> list[Any]:
        values: list[Any] = [*self._initial, (rng, part.stop - part.start)]
        for i, arg in zip(self._inputs, args, strict=True):
            values[i] = arg
        with np.errstate(all="ignore"):
            for compute, arguments, out, finished in self._steps:
                values[out] = compute(*[values[i] for i in arguments])
                for i in finished:
                    values[i] = None
        return [values[i] for i, _ in self._outputs]


def _in_threads(task: Callable[[int], None], items: range) -> None:
    pool = ThreadPoolExecutor(cores())
    try:
        with blas().limit(limits=1, user_api="blas"):
            for _ in pool.map(task, items):
                check_time()
    finally:
        pool.shutdown(cancel_futures=True)


def work_of(node: Node) -> float:
    """Roughly the number of elementwise operations that a node is worth."""
    if node.kind == "linear":
        return node.data.size / (1 if sparse.issparse(node.data) else 8)
    if node.kind in ("matmul", "cholesky", "solve"):
        return node.size * (1 + node.data[2 if node.kind == "matmul" else 1] / 4)
    return node.size + 10**4 * (node.kind == "call")


def implementation(node: Node) -> Callable[..., Array]:
    data, size = node.data, node.size
    match node.kind:
        case "map" | "call":
            return data.compute
        case "power":
            return (lambda x: 1 / np.sqrt(x)) if data == -0.5 else lambda x: x**data
        case "gather":
            steps = np.unique(np.diff(data)) if size > 1 else [1]
            if len(steps) == 1 and steps[0] > 0:
                view = slice(data[0], data[-1] + 1, steps[0])
                return lambda x: x[:, view]
            return lambda x: x.take(data, axis=1)
        case "concat":
            return _concatenate
        case "linear":
            return _linear(data, node.args[0].finite)
        case "take":
            return lambda table, index: np.take_along_axis(table, _clip(index, table.shape[1]), 1)
        case "scatter":
            return lambda x, index: _scatter(x, _clip(index, size), size)
        case "matmul":
            stack, m, k, n = data
            return lambda a, b: _flat(a.reshape(-1, stack, m, k) @ b.reshape(-1, stack, k, n))
        case "cholesky":
            return lambda x: cholesky_values(x.reshape(-1, data[1], data[1])).reshape(x.shape)
        case "solve":
            stack, n, k, transposed = data
            return lambda a, b: _flat(
                solve_values(a.reshape(-1, stack, n, n), b.reshape(-1, stack, n, k), transposed)
            )
    return _random(data, size)


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _clip(index: Array, size: int) -> Array:
    return np.clip(index.astype(np.intp), 0, size - 1)


def _concatenate(*parts: Array) -> Array:
    out = np.empty((max(map(len, parts)), sum(part.shape[1] for part in parts)))
    start = 0
    for part in parts:
        out[:, start : start + part.shape[1]] = part
        start += part.shape[1]
    return out


def _linear(matrix: Any, finite: bool) -> Callable[[Array], Array]:
    if sparse.issparse(matrix):
        cells = matrix.shape[0] * matrix.shape[1]
        # A dense product is quicker, but its zeros would turn an infinity into NaN.
        if matrix.nnz < cells and not (finite and cells <= max(4096, 4 * matrix.nnz)):
            return lambda x: (matrix @ x.T).T
        matrix = matrix.toarray()
    return lambda x: x @ matrix.T


def _scatter(x: Array, index: Array, size: int) -> Array:
    x, index = np.broadcast_arrays(x, index)
    places = index + size * np.arange(len(x))[:, None]
    return np.bincount(places.ravel(), x.ravel(), len(x) * size).reshape(-1, size)


def _random(law: str, size: int) -> Callable[..., Array]:
    def draw(*args: Any) -> Array:
        rng, rows = args[-1]
        if law == "normal":
            return rng.standard_normal((rows, size))
        if law == "gamma":
            return np.maximum(rng.standard_gamma(args[0], (rows, size)), TINY)
        logits = args[0].reshape(len(args[0]), -1, size)
        below = np.cumsum(np.exp(logits - logits.max(axis=1, keepdims=True)), axis=1)
        marks = rng.random((rows, size)) * below[:, -1]
        if len(below) == 1 and below.shape[1] > size:
            return (
                np.column_stack([np.searchsorted(below[0, :, j], marks[:, j]) for j in range(size)])
                * 1.0
            )
        return (below < marks[:, None]).sum(axis=1) * 1.0

    return draw
