"""A fit's draws and marginals, made when they are first asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import arviz_base
import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from pplkit.density.algebra import restrict
from pplkit.density.foreign import Tensor
from pplkit.density.model import Density
from pplkit.density.node import Array
from pplkit.density.program import Program
from pplkit.errors import InputError
from pplkit.results.laws import Law
from pplkit.results.marginal import Marginal
from pplkit.results.naming import Naming
from pplkit.results.sampled import Sampled


@dataclass(frozen=True)
class Draws:
    """Rows of natural values by name, chain after chain; `weights` sum to 1 if given."""

    density: Density
    values: Mapping[str, Array]
    weights: Array | None = None
    chains: int = 1

    @classmethod
    def of(
        cls,
        density: Density,
        values: Sequence[Array],
        weights: Array | None = None,
        chains: int = 1,
    ) -> "Draws":
        """From the values of all the free variables."""
        if weights is not None:
            values, weights = [v[weights > 0] for v in values], weights[weights > 0]
        named = {v.name: array for v, array in zip(density.variables, values, strict=True)}
        return cls(density, named, weights, chains)

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def free(self) -> list[Array]:
        return [self.values[v.name] for v in self.density.variables]

    def require_all(self, purpose: str) -> "Draws":
        missing = [v.name for v in self.density.variables if v.name not in self.values]
        if missing:
            raise InputError(
                f"{purpose} needs every free variable, and {', '.join(missing)} was not stored. "
                "Fit again without var_names."
            )
        return self

    def get(self, name: str, elements: Array | None = None) -> Array:
        """Some elements of a stored variable, or of a Deterministic of the stored ones."""
        if name in self.values:
            return self.values[name] if elements is None else self.values[name][:, elements]
        return self.evaluate(self.density.quantities[name], elements)

    def evaluate(self, value: Tensor, elements: Array | None = None) -> Array:
        node = value.node if elements is None else restrict(value.node, elements)
        inputs = list(node.sources)
        arrays = (self.values[self.density.by_node[x].name] for x in inputs)
        size = value.size if elements is None else elements.size
        return Program(inputs, [(node, size)])(*arrays, rows=len(self))[0]

    def law(self, name: str, moments: Callable[[], tuple[Array, Array]] | None = None) -> Law:
        discrete = not self.density.dtypes[name].startswith("float")
        size = self.density.quantities[name].size
        return Sampled(
            lambda i: self.get(name, i), size, len(self), self.weights, discrete, moments
        )


class Stratified:
    """Stands in for a generator in a `Program`, giving each column one draw from every stratum."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def random(self, shape: tuple[int, int]) -> Array:
        strata = self.rng.permuted(np.broadcast_to(np.arange(shape[0])[:, None], shape), axis=0)
        return (strata + self.rng.uniform(1e-9, 1, shape)) / shape[0]

    def standard_normal(self, shape: tuple[int, int]) -> Array:
        if shape[0] < 100:  # too few strata to repay the inverse cdf
            return self.rng.standard_normal(shape)
        return special.ndtri(self.random(shape))

    def standard_gamma(self, a: Array, shape: tuple[int, int]) -> Array:
        if shape[1] > 8:  # the inverse cdf is slow
            return self.rng.standard_gamma(a, shape)
        return special.gammaincinv(a, self.random(shape))


@dataclass(frozen=True, eq=False)
class Posterior:
    """What stands behind a `Fit`.

    `make_draws` gives equally weighted draws for ArviZ. `make_sample` may give a larger or
    weighted sample, for the marginals that `make_law` has no better answer for.
    """

    model: Any
    density: Density
    naming: Naming
    names: tuple[str, ...]
    moments: Array  # how many are finite, for each of the density's watched columns
    make_draws: Callable[[], Draws]
    make_sample: Callable[[], Draws] | None = None
    make_law: Callable[[str], Law | None] = lambda name: None
    linear_response: Callable[[str], Array | None] = lambda name: None
    sample_stats: Mapping[str, Array] = field(default_factory=dict)
    is_chain: bool = False  # whether the draws are autocorrelated
    solution: Any = None  # the closed form or quadrature of an exact fit
    groups: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)  # more for `idata`
    _marginals: dict[str, Marginal] = field(default_factory=dict)

    @cached_property
    def draws(self) -> Draws:
        return self.make_draws()

    @cached_property
    def sample(self) -> Draws:
        return self.make_sample() if self.make_sample else self.draws

    def marginal(self, name: str) -> Marginal:
        if name not in self._marginals:
            size, (columns, elements) = self.naming.size(name), self.density.columns[name]
            finite = self.moments[columns]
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
            self, make_draws=lambda: fewer, make_sample=lambda: whole, sample_stats=stats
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
