"""Names for the elements of a model's variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Naming:
    """The shape of each variable, and the model's dims and coords when it was fitted."""

    shapes: Mapping[str, tuple[int, ...]]
    dims: Mapping[str, Sequence[str | None]]
    coords: Mapping[str, Sequence[Any]]

    def size(self, name: str) -> int:
        return int(np.prod(self.shapes[name], dtype=int))

    def axes(self, name: str) -> list[Sequence[Any]]:
        """The coords of each axis, or its positions if it has none."""
        dims = [*self.dims.get(name, ()), *[None] * len(self.shapes[name])]
        return [
            self.coords.get(dim or "", range(size))
            for dim, size in zip(dims, self.shapes[name], strict=False)
        ]

    def label(self, name: str, element: int) -> str:
        """Such as "b[0]", or "b[height]" where the dimension has coords."""
        shape = self.shapes[name]
        if not shape:
            return name
        parts = (
            axis[int(i)]
            for axis, i in zip(self.axes(name), np.unravel_index(element, shape), strict=True)
        )
        return f"{name}[{', '.join(map(str, parts))}]"

    def labels(self, name: str) -> list[str]:
        return [self.label(name, element) for element in range(self.size(name))]
