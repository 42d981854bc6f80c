"""A fit's draws and marginals, made when they are first asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import arviz_base
import numpy as np
import pymc as pm
from arviz_stats.base import array_stats

from pplkit.density.model import Density
from pplkit.graph.node import Node
from pplkit.numerics.arrays import Array
from pplkit.numerics.laws import Law
from pplkit.results.draws import Draws
from pplkit.results.marginal import Marginal
from pplkit.results.naming import Naming
from pplkit.structure.collapse import Collapsed


class ExactForm(Protocol):
    """What an exact fit knows beyond its variables' marginals, which makes predictions analytic."""

    collapsed: Collapsed

    def affine_law(self, node: Node, size: int) -> Law | None: ...

    def normal_law(self, mean: Node, variance: Node, size: int) -> Law | None: ...

    def mixture(
        self, outputs: list[tuple[Node, int]], build: Callable[..., tuple[Any, dict[str, Array]]]
    ) -> Law | None: ...


@dataclass(frozen=True, eq=False)
class Posterior:
    """What stands behind a `Fit`.

    `make_draws` gives equally weighted draws: as many as it is asked for, or all that a sampler
    made. ArviZ gets `count` of them. `make_sample` may give a larger or
    weighted sample, for the marginals that `make_law` has no better answer for.
    """

    model: pm.Model
    density: Density
    naming: Naming
    names: tuple[str, ...]
    count: int
    moment_counts: Array  # how many moments are finite, for each of the density's promised columns
    make_draws: Callable[[int], Draws]
    make_sample: Callable[[], Draws] | None = None
    make_law: Callable[[str], Law | None] = lambda name: None
    linear_response: Callable[[str], Array | None] = lambda name: None
    sample_stats: Mapping[str, Array] = field(default_factory=dict)
    is_chain: bool = False  # whether the draws are autocorrelated
    solution: ExactForm | None = None
    groups: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)  # more for `idata`
    _marginals: dict[str, Marginal] = field(default_factory=dict)

    @cached_property
    def draws(self) -> Draws:
        return self.make_draws(self.count)

    @cached_property
    def sample(self) -> Draws:
        return self.make_sample() if self.make_sample else self.draws

    def marginal(self, name: str) -> Marginal:
        if name not in self._marginals:
            size, (columns, elements) = self.naming.size(name), self.density.columns[name]
            finite = self.moment_counts[columns]
            finite = finite if elements.size == size else np.full(size, finite.min())
            law = self.make_law(name) or self.sample.law(name)
            ids = np.arange(size).reshape(self.naming.shapes[name])
            self._marginals[name] = Marginal(name, law, ids, finite, self.naming.axes(name))
        return self._marginals[name]

    def thinned(self, count: int) -> "Posterior":
        """With `count` evenly spaced draws of each chain in `idata`; marginals keep them all."""
        whole = self.draws
        length = len(whole) // whole.chains
        kept = np.arange(count) * length // count
        rows = (np.arange(whole.chains)[:, None] * length + kept).ravel()
        fewer = replace(whole, values={name: x[rows] for name, x in whole.values.items()})
        stats = {name: x[:, kept] for name, x in self.sample_stats.items()}
        return replace(
            self, make_draws=lambda _: fewer, make_sample=lambda: whole, sample_stats=stats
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
        groups = {
            "posterior": posterior,
            "sample_stats": self.sample_stats,
            "observed_data": observed,
            "constant_data": constant,
            **self.groups,
        }
        return arviz_base.from_dict(
            {name: group for name, group in groups.items() if group}, **self.labelling()
        )

    def labelling(self) -> dict[str, Any]:
        """The dims and coords, as ArviZ takes them."""
        dims = {
            name: [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(dims)]
            for name, dims in self.naming.dims.items()
        }
        coords = {dim: list(values) for dim, values in self.naming.coords.items()}
        return {"dims": dims, "coords": coords, "sample_dims": ["chain", "draw"]}
