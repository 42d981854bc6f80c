"""The distribution of one variable, with SciPy's methods."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pplkit.errors import InputError
from pplkit.numerics.arrays import Array
from pplkit.numerics.laws import Law


class Marginal:
    """The marginal distribution of each element of a variable.

    Results are shaped like the variable, and arguments broadcast against that shape as they do
    in SciPy. Index it, by position or by text coords, for some elements: ``fit["b"][0].sf(0)``. A
    mean or sd that does not exist is infinite.

    Attributes
    ----------
    name : str
    shape : tuple of int
    family : str
        Such as "Gamma", "mixture of Normal", "quadrature" or "draws".
    parameters : dict or None
        Of a named family, by PyMC's names; Gamma has shape `alpha` and rate `beta`.
    """

    def __init__(
        self,
        name: str,
        law: Law,
        elements: Array,
        finite: Array | None = None,
        axes: Sequence[Sequence[Any]] = (),
    ) -> None:
        self.name, self._law, self._elements, self._finite = name, law, elements, finite
        self._axes = axes
        self.shape, self.family, self.discrete = elements.shape, law.family, law.discrete

    def __getitem__(self, index: Any) -> "Marginal":
        keys = index if isinstance(index, tuple) else (index,)
        places = tuple(
            self._place(axis, key) if isinstance(key, str) else key for axis, key in enumerate(keys)
        )
        part = Marginal(self.name, self._law, np.asarray(self._elements[places]), self._finite)
        if "_moments" in vars(self):
            vars(part)["_moments"] = self._moments
        return part

    def _place(self, axis: int, label: str) -> int:
        labels = [str(known) for known in self._axes[axis]] if axis < len(self._axes) else []
        if label not in labels:
            raise InputError(
                f"Axis {axis} of {self.name} has no label {label!r}; it has {labels[:10]}."
            )
        return labels.index(label)

    def ravel(self) -> "Marginal":
        """The same marginals along one axis."""
        return self[np.nonzero(np.ones(self.shape, bool)) if self.shape else None]

    @property
    def parameters(self) -> dict[str, Any] | None:
        found = self._law.parameters
        return found and {name: value[self._elements][()] for name, value in found.items()}

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        mean, sd = self._law.moments()
        if self._finite is None:
            return mean, sd
        return np.where(self._finite < 1, np.inf, mean), np.where(self._finite < 2, np.inf, sd)

    def _call(self, method: Callable[[Array, Array], Array], x: ArrayLike) -> Any:
        try:
            values, elements = np.broadcast_arrays(np.asarray(x, dtype=float), self._elements)
        except ValueError as error:
            raise InputError(
                f"{self.name} has shape {self.shape}, which does not broadcast with {x!r:.60}. "
                "Index it first, or add axes to the argument."
            ) from error
        if np.isnan(values).any():
            raise InputError(f"The argument for {self.name} holds NaN.")
        return method(values.ravel(), elements.ravel()).reshape(values.shape)[()]

    def mean(self) -> Any:
        return self._moments[0][self._elements][()]

    def std(self) -> Any:
        return self._moments[1][self._elements][()]

    def var(self) -> Any:
        return self.std() ** 2

    def median(self) -> Any:
        return self.ppf(0.5)

    def pdf(self, x: ArrayLike) -> Any:
        if self.discrete:
            raise InputError(f"{self.name} is discrete: use pmf.")
        return self._call(self._law.density, x)

    def pmf(self, x: ArrayLike) -> Any:
        if not self.discrete:
            raise InputError(f"{self.name} is continuous: use pdf.")
        return self._call(self._law.density, x)

    def cdf(self, x: ArrayLike) -> Any:
        return self._call(self._law.cdf, x)

    def sf(self, x: ArrayLike) -> Any:
        """The probability of exceeding `x`."""
        return self._call(self._law.sf, x)

    def ppf(self, q: ArrayLike) -> Any:
        """The quantiles at probabilities `q`."""
        if np.any((np.asarray(q) < 0) | (np.asarray(q) > 1)):
            raise InputError(f"A probability must lie between 0 and 1; got {q!r:.60}.")
        return self._call(self._law.ppf, q)

    def interval(self, confidence: float = 0.9) -> tuple[Any, Any]:
        """The equal-tailed interval that holds this share of the mass."""
        if not 0 <= confidence <= 1:
            raise InputError(f"confidence must lie between 0 and 1; got {confidence}.")
        return self.ppf((1 - confidence) / 2), self.ppf((1 + confidence) / 2)

    def rvs(self, size: int | tuple[int, ...] | None = None, random_state: Any = None) -> Any:
        """Draws of shape (*size, *shape), independent by element. Joint draws are in `idata`."""
        lead = () if size is None else tuple(np.atleast_1d(size))
        draws = self.ppf(np.random.default_rng(random_state).random(lead + self.shape))
        return draws.astype(int) if self.discrete else draws

    def describe(self) -> str:
        """The family, with its parameters if it has any: "Gamma(34, 6)"."""
        if not self.parameters:
            return self.family
        shown = (
            np.array2string(
                np.asarray(v, float),
                separator=", ",
                threshold=6,
                edgeitems=2,
                formatter={"float": "{:.6g}".format},
            )
            for v in self.parameters.values()
        )
        return f"{self.family}({', '.join(' '.join(text.split()) for text in shown)})"

    def __repr__(self) -> str:
        if self.shape:
            return f"{self.name}{list(self.shape)} ~ {self.describe()}"
        return f"{self.name} ~ {self.describe()}: mean {self.mean():.4g}, sd {self.std():.4g}"
