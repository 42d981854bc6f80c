"""Assemble nodes into instructions for the compiled kernels, which evaluate one point at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from pplkit.density import opcodes as op
from pplkit.density.node import Array, Node, ancestry
from pplkit.density.program import implementation, work_of

# A node with more work than this goes to NumPy, whose SIMD loops and BLAS then repay the call.
_HEAVY = 30_000

_SIMPLE = {"exp": op.EXP, "log": op.LOG, 2.0: op.SQUARE, -1.0: op.RECIPROCAL, 0.5: op.SQRT}
_PLAIN = ("add", "sub", "mul", "switch")
_VECTORISED = ("exp", "log", "log1p", "sigmoid", "softplus", "tanh")
_RANDOM = {"normal": op.NORMAL, "gamma": op.GAMMA, "category": op.CATEGORY}


class Assembler:
    """Lays out one block of memory, with the inputs first, and the instructions that fill it."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self.rows: list[tuple[int, ...]] = []
        self.calls: dict[int, tuple[Callable[..., Array], list[slice], slice]] = {}
        self.work = 0.0
        self._size, self._int_count = 0, 0
        self._values: list[tuple[int, Array]] = []
        self._ints: list[Array] = [np.zeros(0, np.uint64)]
        self.fixed = {node: self.reserve(node.size) for node in inputs}

    def reserve(self, size: int, values: Any = None) -> int:
        start, self._size = self._size, self._size + size
        if values is not None:
            self._values.append((start, np.broadcast_to(values, size)))
        return start

    def integers(self, values: Any) -> int:
        self._ints.append(np.asarray(values).astype(np.uint64))
        self._int_count += len(values)
        return self._int_count - len(values)

    def add(self, *fields: int) -> None:
        self.rows.append((*map(int, fields), *[0] * (8 - len(fields))))

    def emit(self, outputs: Sequence[Node], done: dict[Node, int] | None = None) -> dict[Node, int]:
        """Add the code for `outputs`, reusing `done`, and return where every node is."""
        at = dict(done or {})
        for node in ancestry(outputs):
            if node.constant and node not in self.fixed:
                self.fixed[node] = self.reserve(node.size, node.data)
            if node not in at:
                at[node] = self.fixed[node] if node in self.fixed else self._emit(node, at)
        return at

    def copy(self, node: Node, at: dict[Node, int], to: int, size: int) -> None:
        if node.size == size:
            self.add(op.COPY, to, size, at[node])
        else:
            self.add(op.GATHER, to, size, self.integers([at[node]] * size))

    def _emit(self, node: Node, at: dict[Node, int]) -> int:
        n, data, args = node.size, node.data, [at[arg] for arg in node.args]
        if node.kind == "gather" and (np.diff(data) == 1).all():
            return args[0] + int(data[0])
        out = self.reserve(n)
        self.work += work_of(node) + 4
        unknown = node.kind == "map" and data.name not in (*op.FUNCTION_NAMES, *_SIMPLE, *_PLAIN)
        costly = node.kind in ("matmul", "cholesky", "solve") or node.is_map(*_VECTORISED)
        costly |= node.kind == "linear" and not sparse.issparse(data)
        if node.kind == "call" or unknown or (costly and work_of(node) > _HEAVY):
            places = [slice(at[arg], at[arg] + arg.size) for arg in node.args]
            self.calls[len(self.rows)] = (implementation(node), places, slice(out, out + n))
            self.add(op.CALL)
            return out
        match node.kind:
            case "map":
                self._map(node, out, args)
            case "power":
                self._power(data, out, n, args[0])
            case "gather":
                self.add(op.GATHER, out, n, self.integers(args[0] + data))
            case "concat":
                parts = [at[arg] + np.arange(arg.size) for arg in node.args]
                self.add(op.GATHER, out, n, self.integers(np.concatenate(parts)))
            case "linear":
                self._linear(data, out, args[0])
            case "take" | "scatter":
                kind = op.TAKE if node.kind == "take" else op.SCATTER
                self.add(kind, out, n, *args, node.args[0].size)
            case "matmul" | "solve":
                self.add(
                    op.MATMUL if node.kind == "matmul" else op.SOLVE, out, data[0], *args, *data[1:]
                )
            case "cholesky":
                self.add(op.CHOLESKY, out, data[0], args[0], 0, data[1])
            case "random" if data == "category":
                scratch = self.reserve(node.args[0].size)  # the draw overwrites its log weights
                self.add(op.COPY, scratch, node.args[0].size, args[0])
                self.add(op.CATEGORY, out, n, scratch, node.args[0].size // n)
            case _:
                self.add(_RANDOM[data], out, n, *args)
        return out

    def _map(self, node: Node, out: int, args: list[int]) -> None:
        name, n = node.data.name, node.size
        full = [arg.size == n for arg in node.args]
        if name in _SIMPLE:
            self.add(_SIMPLE[name], out, n, args[0])
        elif name == "switch":
            self.add(op.SWITCH, out, n, *args, sum(bit << i for i, bit in enumerate(full)))
        elif name == "sub":
            self.add(
                op.SUB if all(full) else op.SUB_FROM if full[0] else op.SUB_SCALAR, out, n, *args
            )
        elif name in ("add", "mul"):
            both, scalar = (op.ADD, op.ADD_SCALAR) if name == "add" else (op.MUL, op.MUL_SCALAR)
            self.add(both if all(full) else scalar, out, n, *(args[::-1] if full[0] else args))
        else:
            which = op.FUNCTION_NAMES.index(name)
            self.add(op.FUNCTION, out, n, args[0], args[-1], full[0], full[-1], which)

    def _power(self, p: float, out: int, n: int, x: int) -> None:
        if p in _SIMPLE:
            self.add(_SIMPLE[p], out, n, x)
        elif -p in _SIMPLE:
            between = self.reserve(n)
            self.add(_SIMPLE[-p], between, n, x)
            self.add(op.RECIPROCAL, out, n, between)
        else:
            self.add(
                op.FUNCTION, out, n, x, self.reserve(1, p), 1, 0, op.FUNCTION_NAMES.index("pow")
            )

    def _linear(self, matrix: Any, out: int, x: int) -> None:
        rows, columns = matrix.shape
        if sparse.issparse(matrix) and matrix.nnz < rows * columns:
            pointers, index = (
                self.integers(matrix.indptr),
                self.integers(x + matrix.indices.astype(int)),
            )
            self.add(op.SPARSE, out, rows, pointers, index, self.reserve(matrix.nnz, matrix.data))
            return
        dense = matrix.toarray() if sparse.issparse(matrix) else matrix
        if rows > columns:  # stored so that the inner loop is the long one
            self.add(
                op.MATMUL, out, 1, x, self.reserve(dense.size, dense.T.ravel()), 1, columns, rows
            )
        else:
            self.add(
                op.MATMUL, out, 1, self.reserve(dense.size, dense.ravel()), x, rows, columns, 1
            )

    def finish(self) -> "Machine":
        memory = np.zeros(self._size)
        for start, values in self._values:
            memory[start : start + values.size] = values
        return Machine(
            np.array(self.rows, np.uint64), np.concatenate(self._ints), memory, self.calls
        )


class Machine:
    """Finished code. Each thread runs it on its own copy of `memory`."""

    def __init__(self, code: Array, ints: Array, memory: Array, calls: dict[int, Any]) -> None:
        self.code, self.ints, self.memory, self.calls = code, ints, memory, calls

    def call(self, at: int, memory: Array) -> None:
        """Run the CALL instruction at `at` in NumPy."""
        compute, places, out = self.calls[at]
        with np.errstate(all="ignore"):
            memory[out] = compute(*(memory[None, place] for place in places))[0]
