"""Choose between NumPy and the compiled kernel, by the work ahead."""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pplkit.clock import check_time
from pplkit.density import opcodes as op
from pplkit.density.machine import Assembler
from pplkit.density.node import Array, Node
from pplkit.density.program import Program

type Pointwise = Callable[[Array], Array]

# One NumPy call costs about as much as this many elementwise operations in the kernel.
_CALL_COST = 1500
# Loading the cached kernel takes about as long as this many NumPy calls.
_LOAD_COST = 400_000
# A program with this many steps, such as an unrolled loop, soon repays loading it.
_LONG = 3000


def kernel_is_loaded() -> bool:
    return "pplkit.density.kernel" in sys.modules


def pointwise(
    inputs: Sequence[Node], outputs: Sequence[tuple[Node, int]], calls: float
) -> Callable[[], Pointwise]:
    """Makers of a function from joined inputs to joined outputs, one for each thread.

    It runs on the kernel if that pays over the expected number of `calls`, else on NumPy.
    """
    program = Program(inputs, outputs)
    if program.work > 4 * _CALL_COST * program.steps or calls * program.steps < _LOAD_COST:
        cuts = np.cumsum([node.size for node in inputs])[:-1]
        return lambda: lambda x: np.hstack(program(*np.split(x[None], cuts, axis=1)))[0]

    return _on_kernel(inputs, outputs)


def _on_kernel(
    inputs: Sequence[Node], outputs: Sequence[tuple[Node, int]]
) -> Callable[[], Pointwise]:
    from pplkit.density.kernel import compute, compute_at

    assembler = Assembler(inputs)
    at = assembler.emit([node for node, _ in outputs])
    first = end = assembler.reserve(sum(size for _, size in outputs))
    for node, size in outputs:
        assembler.copy(node, at, end, size)
        end += size
    assembler.add(op.STOP)
    machine = assembler.finish()
    code, ints, last = machine.code, machine.ints, len(machine.code) - 1

    def make() -> Pointwise:
        memory = machine.memory.copy()
        result = memory[first:end]

        def function(x: Array) -> Array:
            place = compute_at(code, ints, memory, x)
            while place != last:
                machine.call(place, memory)
                place = compute(code, ints, memory, place + 1)
            return result.copy()

        return function

    make()(np.zeros(sum(node.size for node in inputs)))  # load the kernel now, not in a thread
    return make


class Batched(Program):
    """A `Program` that runs point by point on the kernel if it has many short steps."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[tuple[Node, int]]) -> None:
        super().__init__(inputs, outputs)
        self._graph = inputs, outputs

    @cached_property
    def _make(self) -> Callable[[], Pointwise]:
        return _on_kernel(*self._graph)

    def __call__(self, *args: Array, rng: Any = None, rows: int | None = None) -> list[Array]:
        count = max(map(len, args), default=0) if rows is None else rows
        if (
            self.steps < _LONG
            or not args
            or min(count, self.chunk) * self.work > _CALL_COST * self.steps / 2
        ):
            return super().__call__(*args, rng=rng, rows=rows)
        function, sizes = self._make(), [size for _, size in self._graph[1]]
        out = np.empty((count, sum(sizes)))
        for row, point in enumerate(
            np.hstack([np.broadcast_to(a, (count, a.shape[1])) for a in args])
        ):
            out[row] = function(point)
            check_time()
        return np.split(out, np.cumsum(sizes)[:-1], axis=1)
