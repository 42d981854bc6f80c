"""Draw one of a model's variables given values of its parents, with PyMC's own samplers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile.mode import Mode
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pplkit.clock import check_time
from pplkit.density.model import Density
from pplkit.density.variable import family_of
from pplkit.errors import NotApplicableError
from pplkit.graph import backend
from pplkit.graph.lowering.tensor import Tensor
from pplkit.numerics.arrays import Array, blocks
from pplkit.threads import in_threads


def whole(rv: Any) -> Any:
    """The distribution itself, where a minibatch variable wraps one."""
    return rv.owner.inputs[0] if family_of(rv) == "MinibatchRandomVariable" else rv


def is_vectorised(rv: Any) -> bool:
    """Whether one call draws it for many values of its parents."""
    return isinstance(rv.owner.op, RandomVariable) and not family_of(rv).startswith("CustomDist")


def parameters(density: Density, rv: Any, data: Mapping[Any, Array]) -> list[Tensor]:
    """The parameters of a plain distribution, with `data` in place of the model's."""
    lower = density.lowering(data)
    return [lower(parameter) for parameter in rv.owner.op.dist_params(rv.owner)]


def data_behind(density: Density, rv: Any) -> set[Any]:
    """The data that a Deterministic or a distribution reads; observed values only set a shape."""
    node = whole(rv).owner
    given = node.op.dist_params(node) if isinstance(node.op, RandomVariable) else node.inputs
    found = set(ancestors(given, blockers=density.graphs.values))
    return (found & set(density.data)) - set(ancestors(density.graphs.observed.values()))


def simulate(
    density: Density,
    rv: Any,
    shape: tuple[int, ...],
    values: Sequence[Array],
    rng: np.random.Generator,
    data: Mapping[Any, Array] | None = None,
) -> Array:
    """A flat draw of that shape for each row of the free variables' natural `values`."""
    name, rv, count = rv.name, whole(rv), len(values[0])
    op = rv.owner.op
    size = shape[: len(shape) - getattr(op, "ndim_supp", 0)]
    try:
        if not is_vectorised(rv):
            return _one_by_one(density, change_dist_size(rv, size), values, rng, data or {})
        tensors = parameters(density, rv, data or {})
        program = density.program([(t.node, t.size) for t in tensors])
        kinds = [float if "float" in x.dtype else int for x in op.dist_params(rv.owner)]
        out = np.empty((count, int(np.prod(shape, dtype=int))))

        def fill(part: slice, stream: np.random.Generator) -> None:
            rows = part.stop - part.start
            found = program.on_numpy([x[part] for x in values], rows)
            given = (
                array.reshape(rows, *t.shape).astype(kind, copy=False)
                for array, t, kind in zip(found, tensors, kinds, strict=True)
            )
            with np.errstate(all="ignore"):
                out[part] = np.reshape(op.rng_fn(stream, *given, (rows, *size)), (rows, -1))

        parts = list(blocks(count, max(out.shape[1], 1)))
        streams = rng.spawn(len(parts)) if len(parts) > 1 else [rng]
        in_threads(lambda job: fill(*job), list(zip(parts, streams, strict=False)))
        return out
    except NotImplementedError as error:
        raise NotApplicableError(f"{name} cannot be simulated: {error}") from error


def _one_by_one(
    density: Density,
    rv: Any,
    values: Sequence[Array],
    rng: np.random.Generator,
    data: Mapping[Any, Array],
) -> Array:
    """For distributions that are graphs of others, such as mixtures and censored ones."""
    fixed = density.data | density.observed | dict(data)
    free = {v.rv: (v, x) for v, x in zip(density.variables, values, strict=True)}
    parents = [
        v for v in ancestors(rv.owner.inputs, blockers=[*fixed, *free]) if v in fixed or v in free
    ]
    inputs = [parent.type() for parent in parents]
    graph = graph_replace(rv, dict(zip(parents, inputs, strict=True))) if parents else rv
    with backend.in_pytensor():
        function = pm.compile(
            inputs,
            graph,
            random_seed=int(rng.integers(2**63)),
            mode=Mode("py", "minimum_compile"),
            on_unused_input="ignore",
        )
    draws = []
    for row in range(len(values[0])):
        check_time()
        given = (
            fixed[p] if p in fixed else free[p][1][row].reshape(free[p][0].shape) for p in parents
        )
        draws.append(
            np.ravel(
                function(*(np.asarray(x, p.dtype) for x, p in zip(given, parents, strict=True)))
            )
        )
    return np.array(draws, dtype=float)
