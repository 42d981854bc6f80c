"""Anything that has a marginal: a variable, a Deterministic, a function of those, a prediction."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from pplkit.checks.accuracy import LABEL_SD, Columns
from pplkit.density.model import Density, is_indicator
from pplkit.graph.lowering.tensor import Tensor
from pplkit.graph.node import Node
from pplkit.graph.ops.outcomes import elements_of
from pplkit.numerics.arrays import Array

# A discrete quantity with more elements than this is a vector of labels.
_FEW_LABELS = 8


@dataclass(frozen=True)
class Quantity:
    """`value` is a function of the variables' natural values, and perhaps of random draws.

    Attributes
    ----------
    joint
        For a prediction, its elements with their dependence on each other and on other predictions.
        Its `value` need only give each of them the right marginal law.
    own_draws
        What a prediction drew that others do not share, each with a mark. Quantities that have the
        same thing under different marks lack their dependence, and cannot be combined.
    """

    name: str
    value: Tensor
    dtype: str
    joint: Tensor | None = None
    own_draws: frozenset[tuple[Hashable, object]] = frozenset()

    @classmethod
    def of(cls, density: Density, name: str) -> "Quantity":
        return cls(name, density.quantities[name], density.dtypes[name])

    def is_named(self, density: Density) -> bool:
        """Whether it is one of the model's own variables or Deterministics."""
        return self.value is density.quantities.get(self.name)

    @property
    def discrete(self) -> bool:
        return not self.dtype.startswith("float")

    @property
    def is_indicator(self) -> bool:
        return is_indicator(self.value.node, self.dtype)

    @property
    def floor(self) -> float:
        """The least sd that its errors are measured against."""
        is_labels = self.discrete and self.value.size > _FEW_LABELS
        return LABEL_SD * (self.is_indicator or is_labels)

    def columns(self, count: int, label: Callable[[int], str]) -> Columns:
        """For that many elements, as if each had a variance."""
        traits = self.floor, self.discrete or self.is_indicator, 2, True
        return Columns(label, *(np.full(count, trait) for trait in traits))

    def part(self, elements: Array) -> Node:
        """Some elements alone. Those of a prediction are drawn anew."""
        return elements_of(self.value.node, elements)
