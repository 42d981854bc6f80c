"""Draws of a model's variables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pplkit.density.model import Density
from pplkit.errors import InputError
from pplkit.graph.evaluators.program import Program
from pplkit.graph.lowering.tensor import Tensor
from pplkit.graph.ops.moves import restrict
from pplkit.numerics.arrays import Array
from pplkit.numerics.laws import Law
from pplkit.numerics.sampled import Sampled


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
