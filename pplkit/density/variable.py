"""A model's variables, and the maps between their natural and unconstrained scales."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from pplkit.density.foreign import Tensor
from pplkit.density.node import Array, Node
from pplkit.density.program import Program


@dataclass(frozen=True)
class Bijection:
    """The elementwise map from the real line onto (lower, upper) that PyMC uses."""

    lower: Array
    upper: Array

    def _choose(self, both: Any, above: Any, below: Any, neither: Any) -> Array:
        low, high = np.isfinite(self.lower), np.isfinite(self.upper)
        return np.where(low, np.where(high, both, above), np.where(high, below, neither))

    def backward(self, u: Any) -> Array:
        with np.errstate(all="ignore"):
            between = self.lower + (self.upper - self.lower) * special.expit(u)
            return self._choose(between, self.lower + np.exp(u), self.upper - np.exp(u), u)

    def forward(self, x: Any) -> Array:
        """Values outside the support go to the infinity on their side."""
        with np.errstate(all="ignore"):
            above = np.log(np.maximum(x - self.lower, 0))
            below = np.log(np.maximum(self.upper - x, 0))
            return self._choose(above - below, above, below, x)

    def log_slope(self, u: Any) -> Array:
        with np.errstate(all="ignore"):
            width = np.log(self.upper - self.lower)
            return self._choose(width - np.logaddexp(0, u) - np.logaddexp(0, -u), u, u, 0.0)

    @property
    def increasing(self) -> Array:
        return np.isfinite(self.lower) | ~np.isfinite(self.upper)

    def __getitem__(self, index: Any) -> "Bijection":
        return Bijection(self.lower[index], self.upper[index])

    def reshape(self, shape: tuple[int, ...]) -> "Bijection":
        return Bijection(self.lower.reshape(shape), self.upper.reshape(shape))


@dataclass(frozen=True, eq=False)
class Variable:
    """A free variable.

    `node` is its value and `free` its unconstrained coordinates, both inputs; they are one node
    if it has no transform. `forward`, `backward` and `log_jacobian` may read other variables.
    """

    name: str
    rv: Any
    shape: tuple[int, ...]
    node: Node
    free: Node
    forward: Node
    backward: Node
    log_jacobian: Tensor
    transform: str | None

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def discrete(self) -> bool:
        return not self.rv.dtype.startswith("float")

    @property
    def family(self) -> str:
        return family_of(self.rv)

    @cached_property
    def bijection(self) -> Bijection | None:
        """The transform, if it has fixed bounds and treats each element alone."""
        if self.free.size != self.size or self.backward.sources != {self.free}:
            return None
        if self.transform is None:
            return Bijection(np.full(self.size, -np.inf), np.full(self.size, np.inf))
        trial = np.random.default_rng(0).normal(size=(3, self.size))
        far = np.full((2, self.size), 800.0) * [[-1], [1]]
        (values,) = Program([self.free], [(self.backward, self.size)])(np.vstack([far, trial]))
        found = Bijection(values[:2].min(0), values[:2].max(0))
        return found if np.allclose(found.backward(trial), values[2:], rtol=1e-12) else None


def family_of(rv: Any) -> str:
    """The distribution's name in PyMC, such as "Normal"."""
    name = type(rv.owner.op).__name__.removesuffix("RV")
    return {"InvGamma": "InverseGamma", "NegBinomial": "NegativeBinomial"}.get(name, name)
