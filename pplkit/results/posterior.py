"""A fit's draws and marginals, made when they are first asked for."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

import arviz_base
import numpy as np
import pymc as pm
from arviz_stats.base import array_stats

from pplkit.cache import cached
from pplkit.checks.accuracy import Moments
from pplkit.density.bambi import bambi_of, in_bambis_order
from pplkit.density.model import Density
from pplkit.graph.lowering.tensor import Tensor
from pplkit.graph.node import Node, work_of
from pplkit.graph.ops.moves import Gather
from pplkit.graph.ops.outcomes import Outcome
from pplkit.numerics.arrays import Array
from pplkit.numerics.laws import Law
from pplkit.numerics.sampled import Tail
from pplkit.results.draws import Draws
from pplkit.results.marginal import Marginal
from pplkit.results.naming import Naming, as_index, shown
from pplkit.results.quantity import Quantity
from pplkit.results.refined import Refined
from pplkit.structure.collapse import Collapsed

DEFAULT_DRAWS = 4000
# More draws are taken by doubling, with this much to spare, up to these many times what the fit
# has for chains and for independent draws, this many numbers and this work.
_SPARE, _MOST_FOR_CHAINS, _MOST, _ROOM, _WORK = 1.2, 16, 64, 3e7, 5e9
_LOG_DENSITIES = "log_likelihood", "log_prior"


class ExactForm(Protocol):
    """What an exact fit knows beyond its variables' marginals, which makes predictions analytic."""

    collapsed: Collapsed
    least_tail: float  # the least probability that its marginals are sure of

    def normal_law(self, mean: Node, variance: Node, size: int) -> Law | None: ...

    def mixture(
        self, outputs: list[tuple[Node, int]], build: Callable[..., tuple[Any, dict[str, Array]]]
    ) -> Law | None: ...


class Tilting(Protocol):
    """Importance sampling towards the rare values of one number. Each gives None if it cannot."""

    def tail(self, node: Node) -> tuple[Tail, float] | None:
        """The upper one, and the least probability that was reached."""

    def moments(self, node: Node) -> Moments | None: ...

    def chance(self, event: Node) -> tuple[float, float] | None:
        """With its error; or zero, with a bound."""


@dataclass(frozen=True, eq=False)
class Posterior:
    """What stands behind a `Fit`.

    Attributes
    ----------
    make_draws
        Equally weighted draws: as many as it is asked for, or all that a sampler made. ArviZ gets
        `count` of them.
    make_sample
        A larger or weighted sample, for the marginals that `make_law` has no better answer for.
    make_more
        That many draws like those, or None if that is too dear.
    moment_counts
        How many moments are finite, for each of the density's promised columns.
    make_reference
        For a trusted approximation, draws from the true posterior to measure it against.
    """

    model: pm.Model
    density: Density
    naming: Naming
    names: tuple[str, ...]
    count: int
    seed: int
    moment_counts: Array
    make_draws: Callable[[int, np.random.Generator], Draws]
    make_sample: Callable[[], Draws] | None = None
    make_more: Callable[[int], Draws | None] = lambda count: None
    make_law: Callable[[Quantity], Law | None] = lambda quantity: None
    linear_response: Callable[[str], Array | None] = lambda name: None
    sample_stats: Mapping[str, Array] = field(default_factory=dict)
    is_chain: bool = False  # whether the draws are autocorrelated
    is_approximate: bool = False  # whether they are of something other than the posterior
    doubt: str = ""  # the fit's verdict, if that is not trusted
    make_reference: Callable[[], Draws] | None = None
    tilting: Tilting | None = None
    solution: ExactForm | None = None
    groups: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)  # more for `idata`
    stored: Any = None  # the `idata` that a reopened fit was saved with

    def rng(self) -> np.random.Generator:
        """The same stream each time, so that no result depends on what was read before."""
        return np.random.default_rng(self.seed)

    @property
    def refines_tails(self) -> bool:
        return not (self.is_chain or self.is_approximate)

    @property
    def checks_derived(self) -> bool:
        """Whether the fit's own checks measured the noise in its Deterministics."""
        return self.solution is None

    @cached_property
    def draws(self) -> Draws:
        return self.make_draws(self.count, self.rng())

    @cached_property
    def sample(self) -> Draws:
        return self.make_sample() if self.make_sample else self.draws

    @cached_property
    def reference(self) -> Draws | None:
        return self.make_reference() if self.make_reference else None

    def vouched_by(self, reference: Draws | None) -> "Posterior":
        return replace(self, make_reference=None if reference is None else lambda: reference)

    def larger(self, sample: Draws, growths: Array, node: Node) -> Draws | None:
        """Enough draws of `node` for any of these multiples of `sample` that are within reach."""
        unit = len(self.sample)
        rows = min(_ROOM / self.density.target.dim, _WORK / max(work_of([node]), 1))
        most = min(_MOST_FOR_CHAINS if self.is_chain else _MOST, rows / unit)
        factors = 2 ** np.ceil(np.log2(_SPARE * growths * len(sample) / unit))
        factors = factors[factors <= most]
        return self._more(int(factors.max()) * unit) if factors.size else None

    @cached
    def _more(self, count: int) -> Draws | None:
        return self.make_more(count)

    def for_simulating(self, sample: Draws, value: Tensor, count: int, room: float) -> Draws:
        """The draws behind those of a prediction: the sample, repeated if that is cheap."""
        if isinstance(value.node.op, Outcome) and len(sample) * value.size <= _ROOM:
            repeats = max(1, int(min(count, room / value.size)) // len(sample))
            return sample.rows(np.tile(np.arange(len(sample)), repeats))
        return (
            sample.resampled(DEFAULT_DRAWS, self.rng()) if len(sample) > DEFAULT_DRAWS else sample
        )

    def is_variable(self, quantity: Quantity) -> bool:
        v = self.density.by_node.get(quantity.value.node)
        return v is not None and v.name == quantity.name and quantity.is_named(self.density)

    @cached
    def marginal(self, name: str) -> Marginal:
        law = Refined(self, Quantity.of(self.density, name), partial(self.naming.label, name))
        return Marginal(name, law, law.quantity.value.ids, self.naming.axes(name))

    def marginal_of(self, quantity: Quantity, own: Law | None = None) -> Marginal:
        """Of any function of the variables, whose `own` law may be known."""
        value = quantity.value
        base, index = (
            (value.node.args[0], value.node.op.index)
            if isinstance(value.node.op, Gather)
            else (value.node, np.arange(value.node.size))
        )
        if (
            (v := self.density.by_node.get(base))
            and v.name in self.names
            and v.rv.dtype == quantity.dtype
        ):
            ids = np.broadcast_to(index, value.size).reshape(value.shape)
            return Marginal(quantity.name, self.marginal(v.name).law, ids)
        naming = Naming({quantity.name: value.shape}, {}, {})
        law = Refined(self, quantity, partial(naming.label, quantity.name), own)
        return Marginal(quantity.name, law, value.ids)

    def joint(self, node: Node, size: int, count: int, rng: np.random.Generator) -> Array:
        """That many draws of all the elements together."""
        draws = self.sample.resampled(count, rng) if self.is_chain else self.make_draws(count, rng)
        return draws.evaluate([node], size, rng)[0]

    def thinned(self, count: int) -> "Posterior":
        """With `count` evenly spaced draws of each chain in `idata`; marginals keep them all."""
        whole = self.draws
        length = len(whole) // whole.chains
        kept = np.arange(count) * length // count
        fewer = whole.rows((np.arange(whole.chains)[:, None] * length + kept).ravel())
        stats = {name: x[:, kept] for name, x in self.sample_stats.items()}
        return replace(
            self, make_draws=lambda *_: fewer, make_sample=lambda: whole, sample_stats=stats
        )

    def effective_size(self, name: str, elements: Array | None = None) -> Array:
        """How many independent draws each marginal is worth; infinite if it is analytic."""
        size = self.naming.size(name) if elements is None else elements.size
        if self.marginal(name).family != "draws":
            return np.full(size, np.inf)
        sample = self.sample
        if not self.is_chain:
            return np.full(
                size,
                len(sample) if sample.weights is None else 1 / (sample.weights @ sample.weights),
            )
        with np.errstate(all="ignore"):
            found = array_stats.ess(
                sample.get(name, elements).T.reshape(size, sample.chains, -1), method="mean"
            )
        return np.nan_to_num(found, nan=1.0)

    def idata(self, names: Sequence[str]) -> Any:
        density, draws = self.density, self.draws
        posterior = {
            name: draws.get(name)
            .reshape(draws.chains, -1, *self.naming.shapes[name])
            .astype(density.dtypes[name])
            for name in names
        }
        observed = {
            rv.name: value for rv, value in density.observed.items() if rv not in density.seen
        }
        sources = set(density.graphs.observed.values())
        constant = {
            v.name: density.data[v]
            for v in density.graphs.data
            if v in density.data and v not in sources
        }
        others = {
            "sample_stats": self.sample_stats,
            "observed_data": observed,
            "constant_data": constant,
            **self.groups,
        }
        # Copies, or editing `idata` would edit the model's data.
        groups = {name: deepcopy(dict(group)) for name, group in others.items() if group}
        log_densities = {name: groups.pop(name) for name in _LOG_DENSITIES if name in groups}
        labelling = self.labelling()
        tree = arviz_base.from_dict({"posterior": posterior, **groups}, **labelling)
        for name, group in log_densities.items():
            dims: dict[Any, Any] = {
                key: self._term_dims(key, labelling["dims"], x.ndim - 2) for key, x in group.items()
            }
            tree[name] = arviz_base.dict_to_dataset(
                group, dims=dims, coords=labelling["coords"], sample_dims=labelling["sample_dims"]
            )
        if bambi_of(self.model):
            tree["posterior"] = in_bambis_order(tree["posterior"].to_dataset())
        return tree if self.stored is None else self._with_additions(tree)

    def _with_additions(self, tree: Any) -> Any:
        """Add the attributes, groups and variables that were put in `idata` before it was saved."""
        tree.attrs |= self.stored.attrs
        for name, group in self.stored.children.items():
            if name not in tree.children:
                tree[name] = group.copy(deep=True)
            elif name not in self.groups:
                own, stored = tree[name].to_dataset(), group.to_dataset().copy(deep=True)
                more = stored.drop_vars([*own.variables], errors="ignore")
                tree[name] = own.merge(more).assign_attrs(stored.attrs)
        for name, group in tree.children.items():  # Labels such as dates were stored as text.
            labels = {
                dim: x for dim, x in self.labelling()["coords"].items() if dim in group.indexes
            }
            same = {dim: x for dim, x in labels.items() if list(group.indexes[dim]) == shown(x)}
            tree[name] = group.to_dataset().assign_coords(same)
        return tree

    def _term_dims(self, name: str, dims: Mapping[str, list[str]], ndim: int) -> list[str]:
        """The dims of a variable's log density, less those that a joint density sums over."""
        term = next((term for term in self.density.terms if term.name == name), None)
        own = term and getattr(term.graph.type, "dims", None)
        return list(own) if own else dims.get(name, [])[:ndim]

    def labelling(self) -> dict[str, Any]:
        """The dims and coords, as ArviZ takes them."""
        dims = {
            name: [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(dims)]
            for name, dims in self.naming.dims.items()
        }
        coords = {dim: as_index(values, dim) for dim, values in self.naming.coords.items()}
        return {"dims": dims, "coords": coords, "sample_dims": ["chain", "draw"]}
