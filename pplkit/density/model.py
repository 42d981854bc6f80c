"""A PyMC model with its current data, lowered once and shared by every method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
from pytensor.scalar import Cast

from pplkit.density.algebra import gather
from pplkit.density.elementwise import TESTS
from pplkit.density.foreign import Tensor
from pplkit.density.graphs import Graphs, full_data
from pplkit.density.linear import total
from pplkit.density.lower import Lowering
from pplkit.density.node import Array, Node, Operand, const, symbol
from pplkit.density.program import Program
from pplkit.density.rewrite import substitute
from pplkit.density.start import feasible_start
from pplkit.density.target import Target, watched
from pplkit.density.variable import Variable, family_of
from pplkit.errors import DataError, DiscreteVariableError, InputError, NotApplicableError


@dataclass(frozen=True, eq=False)
class Term:
    """One variable's or Potential's share of the log density; `rv` is None for a Potential."""

    name: str
    rv: Any
    graph: Any
    rows: Tensor

    @cached_property
    def total(self) -> Node:
        return total(self.rows.node, self.rows.size)


class Density:
    """The model's terms and Deterministics as nodes over its variables' natural values.

    `data` stands in for the values of `pm.Data` and of observed variables. Of an observed
    variable in `seen`, only that many leading rows count.
    """

    def __init__(
        self,
        graphs: Graphs,
        data: dict[Any, Array] | None = None,
        seen: dict[Any, int] | None = None,
    ) -> None:
        self.graphs, self.seen = graphs, seen or {}
        self.data = {v: v.get_value() for v in graphs.shared} if data is None else data
        _check_data(graphs, self.data)
        self.memo: dict[str, Any] = {}  # what later layers have worked out about this model
        self.variables: list[Variable] = []
        try:
            self._lower()
        except (ValueError, IndexError) as error:
            raise InputError(
                f"The model's shapes or indices do not fit its data: {error}"
            ) from error
        self.by_node = {v.node: v for v in self.variables}
        self.discrete = [v for v in self.variables if v.discrete]

    def _lower(self) -> None:
        graphs = self.graphs
        constants = Lowering(self.data, np.random.default_rng(0))
        self.observed = {
            rv: self.data.get(rv, np.asarray(constants.value(v)))
            for rv, v in graphs.observed.items()
        }
        for rv, value in self.observed.items():
            if not np.isfinite(value).all():
                raise DataError(f"The data of {rv.name} hold NaN or infinity.")
        self._initial = [np.asarray(constants.value(v), dtype=float) for v in graphs.initial]
        known: dict[Any, Any] = self.data | self.observed
        known |= {graphs.values[rv]: value for rv, value in self.observed.items()}
        for rv, initial in zip(graphs.free, self._initial, strict=True):
            variable = self._variable(rv, initial.shape, known)
            value = Tensor(variable.node, variable.shape) if variable.size else initial
            known[rv] = known[graphs.values[rv]] = value
            self.variables.append(variable)
        self._initial = [x for x in self._initial if x.size]
        self.variables = [v for v in self.variables if v.size]
        self._known, self.lower = known, Lowering(known)
        counted = {rv: term for rv, term in graphs.terms.items() if self.seen.get(rv) != 0}
        counted |= {rv: counted[rv][:rows] for rv, rows in self.seen.items() if rows}
        self.terms = [Term(rv.name, rv, term, self.lower(term)) for rv, term in counted.items()]
        self.terms += [Term(p.name, None, p, self.lower(p)) for p in graphs.potentials]
        self.quantities = {v.name: Tensor(v.node, v.shape) for v in self.variables}
        self.quantities |= {d.name: self.lower(d) for d in graphs.deterministics}
        self.dtypes = {v.name: v.dtype for v in (*graphs.free, *graphs.deterministics)}

    def _variable(self, rv: Any, shape: tuple[int, ...], known: dict[Any, Any]) -> Variable:
        size = int(np.prod(shape, dtype=int))
        node = symbol(rv.name, size)
        node.whole = not rv.dtype.startswith("float")
        if not node.whole and family_of(rv).strip("_") in ("Censored", "Hurdle"):
            raise NotApplicableError(
                f"{rv.name} is free and has a point mass, which no density describes. Infer the "
                "uncensored variable instead, and clip it in a Deterministic."
            )
        transform = self.graphs.transforms.get(rv)
        if transform is None or size == 0:
            return Variable(rv.name, rv, shape, node, node, node, node, Tensor(const(0), ()), None)
        forward = Lowering(known | {rv: Tensor(node, shape)})(transform.forward)
        free = symbol(rv.name, forward.size)
        lower = Lowering(
            known | {rv: Tensor(node, shape), transform.free: Tensor(free, forward.shape)}
        )
        backward, jacobian = lower(transform.backward).node, lower(transform.log_jacobian)
        ranged = symbol(rv.name, size, backward.range)  # the range is known only now
        (to_free,) = substitute([forward.node], {node: ranged})
        return Variable(
            rv.name, rv, shape, ranged, free, to_free, backward, jacobian, transform.name
        )

    def lowering(self, data: Mapping[Any, Array]) -> Lowering:
        """`lower`, with other values for some of the data."""
        return Lowering(self._known | dict(data)) if data else self.lower

    def is_current(self) -> bool:
        """Whether the model's data are still those that were folded in."""
        return all(np.array_equal(v.get_value(borrow=True), old) for v, old in self.data.items())

    @cached_property
    def logp(self) -> Node:
        return sum((term.total for term in self.terms), const(0))

    def unconstrained(self, nodes: Sequence[Node], over: Sequence[Variable]) -> list[Node]:
        """`nodes` in terms of the free coordinates of `over`."""
        values: dict[Node, Node] = {}
        for v in over:
            if v.transform:
                values[v.node] = substitute([v.backward], values)[0]
        return substitute(nodes, values)

    def target_over(
        self, over: Sequence[Variable], logp: Node, others: Mapping[Node, Operand]
    ) -> Target:
        """A density of the natural values of `over`, carried to their free coordinates.

        In the watched quantities, `others` stand in for the remaining variables.
        """
        watch = self.watch
        logp = sum((total(v.log_jacobian.node, v.log_jacobian.size) for v in over), logp)
        node, *nodes = self.unconstrained(
            [logp, *substitute([n for n, _ in watch.values()], others)], over
        )
        moved = {k: (n, size) for (k, (_, size)), n in zip(watch.items(), nodes, strict=True)}
        start = np.concatenate([np.empty(0), *(self.start[v] for v in over)])
        return Target(over, node, moved, start)

    @cached_property
    def watch(self) -> dict[str, tuple[Node, int]]:
        """Every free variable, and a sample of the elements of each Deterministic."""
        out = {v.name: (v.node, v.size) for v in self.variables}
        for name, value in self.quantities.items():
            if name not in out and value.size:
                out[name] = (gather(value.node, watched(value.size)), watched(value.size).size)
        return out

    @cached_property
    def _watch(self) -> Program:
        return self.program(list(self.watch.values()))

    def watched_values(self, values: Sequence[Array]) -> Array:
        """The watched quantities, joined end to end, from the variables' natural values."""
        return np.hstack(self._watch(*values))

    @cached_property
    def columns(self) -> dict[str, tuple[slice, Array]]:
        """For each watched quantity, its columns in `watched_values` and the elements they are."""
        out, end, free = {}, 0, {v.name for v in self.variables}
        for name, (_, size) in self.watch.items():
            elements = np.arange(size) if name in free else watched(self.quantities[name].size)
            out[name], end = (slice(end, end + size), elements), end + size
        return out

    @cached_property
    def target(self) -> Target:
        """The posterior of the free coordinates, Jacobian included."""
        return self.target_over(self.variables, self.logp, {})

    @cached_property
    def natural_target(self) -> Target:
        """The natural-scale density, Jacobian left out, still read through free coordinates."""
        (node,) = self.unconstrained([self.logp], self.variables)
        return Target(self.variables, node, self.target.watch, self.target.start)

    @cached_property
    def start(self) -> dict[Variable, Array]:
        """Free coordinates of a point with positive density: PyMC's initial point if it has."""
        guess = self._forward(*(x.reshape(1, -1) for x in self._initial))
        rows = self.unconstrained([term.rows.node for term in self.terms], self.variables)
        terms = {t.name: (node, t.rows.size) for t, node in zip(self.terms, rows, strict=True)}
        data = {rv.name for rv in self.observed}
        return feasible_start(self.variables, np.hstack(guess)[0], terms, data)

    def program(self, outputs: Sequence[tuple[Node, int]]) -> Program:
        """A function of the variables' natural values, one array for each."""
        return Program([v.node for v in self.variables], outputs)

    @cached_property
    def _forward(self) -> Program:
        return self.program([(v.forward, v.free.size) for v in self.variables])

    @cached_property
    def _backward(self) -> Program:
        return Program(self.target.inputs, [self.target.watch[v.name] for v in self.variables])

    def natural(self, points: Array) -> list[Array]:
        """Each variable's values at a batch of free coordinates."""
        return self._backward(*self.target.split(points))

    def free(self, values: Sequence[Array]) -> Array:
        """The inverse of `natural`."""
        return np.hstack(self._forward(*values))

    def is_indicator(self, name: str) -> bool:
        """Whether a Deterministic is the truth of some comparison, as a boolean or as 0 and 1."""
        node = self.quantities[name].node
        coded = node.is_map("switch") and all(x.equals(0) or x.equals(1) for x in node.args[1:])
        return self.dtypes[name] == "bool" or node.is_map(*TESTS) or coded

    def require_continuous(self, method: str) -> None:
        if self.discrete:
            names = ", ".join(v.name for v in self.discrete)
            raise DiscreteVariableError(
                f"{method} needs gradients, but {names} is discrete. Use pk.exact or pk.gibbs, "
                "or sum it out of the model."
            )


def _check_data(graphs: Graphs, data: dict[Any, Array]) -> None:
    for variable, value in data.items():
        if variable in graphs.inputs_of_density and not np.isfinite(value).all():
            what = "NaN" if np.isnan(value).any() else "infinity"
            raise DataError(
                f"The data {variable.name} hold {what}. Remove those rows, or pass missing "
                "observations as NaN in an array given directly to observed=."
            )
    for rv, observed in graphs.observed.items():
        op = getattr(observed.owner and observed.owner.op, "scalar_op", None)
        rounded = isinstance(op, Cast) and not rv.dtype.startswith("float")
        if rounded and np.any(data.get(observed.owner.inputs[0], 0) % 1):
            raise DataError(f"{rv.name} is discrete, but its data hold fractions.")


_CACHE: WeakKeyDictionary[pm.Model, tuple[list[Any], Density]] = WeakKeyDictionary()


def resolve(model: pm.Model | None) -> pm.Model:
    """The model given, or that of the enclosing `with` block."""
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not isinstance(model, pm.Model):
        if type(model).__module__.startswith("bambi"):
            raise InputError("For a Bambi model, call its build() and pass its backend.model.")
        found = "none" if model is None else f"a {type(model).__name__}"
        raise InputError(f"Pass a pm.Model, or call this inside `with model:`; got {found}.")
    return model


def density_of(model: pm.Model) -> Density:
    """The model's density, rebuilt only as far as the model has changed."""
    parts = [
        *model.named_vars.values(),
        *model.rvs_to_values.values(),
        *model.rvs_to_transforms.values(),
        *model.rvs_to_initial_values.values(),
    ]
    old, density = _CACHE.get(model, ([], None))
    if density and len(old) == len(parts) and all(a is b for a, b in zip(old, parts, strict=True)):
        if density.is_current():
            return density
        graphs = density.graphs
    else:
        whole = full_data(model)
        graphs = Graphs(whole)
        if whole is not model:  # the copy has data of its own, which set_data would not reach
            return Density(graphs)
    density = Density(graphs)
    _CACHE[model] = (parts, density)
    return density
