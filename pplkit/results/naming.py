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

    def label(self, name: str, element: int) -> str:
        """Such as "b[0]", or "b[height]" where the dimension has coords."""
        shape = self.shapes[name]
        if not shape:
            return name
        dims: list[Any] = [*self.dims.get(name, ()), *[None] * len(shape)]
        index = map(int, np.unravel_index(element, shape))
        parts = (
            self.coords[d][i] if d in self.coords else i for d, i in zip(dims, index, strict=False)
        )
        return f"{name}[{', '.join(map(str, parts))}]"

    def labels(self, name: str) -> list[str]:
        return [self.label(name, element) for element in range(self.size(name))]
