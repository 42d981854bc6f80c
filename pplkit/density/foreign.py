"""PyTensor ops that have no node of their own, run through their Python implementation."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.blockwise import Blockwise
from scipy import sparse

from pplkit.density.node import Array, Node

# Nothing in this mode calls a compiler, whether for the graph or to fold its constants.
PYTHON_MODE = Mode("py", "minimum_compile")


@dataclass(frozen=True)
class Tensor:
    """A lowered value that depends on the inputs. Any other is a plain array or object."""

    node: Node
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=int))

    @property
    def ids(self) -> Array:
        """The position of each element in `node`."""
        return np.arange(self.size).reshape(self.shape)


def perform(apply: Any, values: Sequence[Any]) -> list[Any]:
    """The outputs of a PyTensor node for concrete inputs."""
    op = apply.op
    typed = [
        np.asarray(value, dtype=variable.dtype)
        if hasattr(variable.type, "shape") and not sparse.issparse(value)
        else value
        for value, variable in zip(values, apply.inputs, strict=True)
    ]
    if isinstance(getattr(op, "core_op", op), HasInnerGraph):
        if not hasattr(apply.tag, "pplkit_function"):
            inputs = [variable.type() for variable in apply.inputs]
            outputs = op.make_node(*inputs).outputs
            apply.tag.pplkit_function = pytensor.function(
                inputs, outputs, mode=PYTHON_MODE, on_unused_input="ignore"
            )
        return list(apply.tag.pplkit_function(*typed))
    storage: list[list[Any]] = [[None] for _ in apply.outputs]
    op.prepare_node(apply, None, None, "py")
    with np.errstate(all="ignore"):
        op.perform(apply, typed, storage)
    return [cell[0] for cell in storage]


class Foreign:
    """One PyTensor node as a function of flat batches; its outputs are joined end to end."""

    def __init__(self, apply: Any, values: Sequence[Any]) -> None:
        self.apply, self.values = apply, list(values)
        self.name = str(getattr(apply.op, "core_op", apply.op)).split("{")[0]
        self.varying = [i for i, value in enumerate(values) if isinstance(value, Tensor)]
        self.shapes = self._output_shapes()
        self.size = sum(int(np.prod(shape, dtype=int)) for shape in self.shapes)

    def _output_shapes(self) -> list[tuple[int, ...]]:
        static = [output.type.shape for output in self.apply.outputs]
        if not any(None in shape for shape in static):
            return static
        trial = list(self.values)
        for i in self.varying:
            shape = trial[i].shape
            # A value that most ops accept: a valid index, and a positive definite matrix.
            square = len(shape) > 1 and shape[-1] == shape[-2]
            trial[i] = np.full(shape, 0.5) + (np.eye(shape[-1]) if square else 0)
        return [np.shape(output) for output in perform(self.apply, trial)]

    def compute(self, *args: Array) -> Array:
        """A row of outputs for each row of the arguments, NaN where the op refuses them."""
        rows = max(len(arg) for arg in args)
        out = np.full((rows, self.size), np.nan)
        values = list(self.values)
        for row in range(rows):
            for i, arg in zip(self.varying, args, strict=True):
                values[i] = arg[row % len(arg)].reshape(self.values[i].shape).copy()
            # The checks probe far-off points, where an op's complaints are no news to the user.
            with (
                suppress(ValueError, IndexError, ArithmeticError),
                warnings.catch_warnings(action="ignore"),
            ):
                out[row] = np.concatenate([np.ravel(o) for o in perform(self.apply, values)])
        return out


def wraps_a_graph(op: Any) -> bool:
    """Whether the op is only a name for an inner graph, perhaps mapped over leading axes."""
    return isinstance(op.core_op if isinstance(op, Blockwise) else op, OpFromGraph)
