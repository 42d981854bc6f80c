"""What a prediction asks for, and where the data that were given lie in the longer model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.traversal import ancestors

from pplkit.density.distribution import transposition
from pplkit.errors import DataError, NotApplicableError
from pplkit.numerics.arrays import Array
from pplkit.prediction.axes import Axis
from pplkit.prediction.extension import Extension
from pplkit.prediction.generative import Generative
from pplkit.prediction.upstream import Upstream


@dataclass(frozen=True)
class Given:
    """New values for an input. `labels` has the index of each axis, if it came from pandas."""

    values: Array
    labels: Sequence[pd.Index] = ()


@dataclass(frozen=True)
class Request:
    """A longer model, and the places of `target` in it that are asked for.

    Attributes
    ----------
    rows
        The positions asked for along some of the target's axes. Along the others, all are.
    labels
        The labels that the user gave the rows.
    is_forecast
        Whether the rows are steps in time, so that each may depend on those before it.
    processes
        The new places of a Gaussian process along these axes are drawn for this request alone.
    """

    extension: Extension
    target: Any
    rows: Mapping[Axis, Array] = field(default_factory=dict)
    labels: Mapping[Axis, pd.Index] = field(default_factory=dict)
    is_forecast: bool = False
    processes: frozenset[Axis] = frozenset()


class Plan:
    """A request in the making, to which rows, steps and groups are added one axis at a time.

    Attributes
    ----------
    lengths
        For each axis, the data that were given along it, each with its given and fitted length.
    labels
        For each axis, the labels that the user gave it.
    asked
        The axes of rows. Each has the place of each row among the fitted ones, with -1 for a new
        row; or None if the rows are all new, or are all the fitted ones.
    added, shared, repeated
        As in `Extension`.
    """

    def __init__(self, graph: Generative, target: Any, given: Mapping[Any, Given]) -> None:
        self.graph, self.axes, self.target = graph, graph.axes, target
        self.name, self.upstream = graph.name_of(target), Upstream(graph, target, given)
        self._observed = [x for x in graph.observed_in(given) if x is not transposition(target)[0]]
        self.given = {x: new for x, new in given.items() if self._bears_on_target(x)}
        self.lengths: dict[Axis, dict[Any, tuple[int, int]]] = {}
        self.labels: dict[Axis, pd.Index] = {}
        for x, new in self.given.items():
            for axis, length, fitted in zip(
                self.axes.of(x), new.values.shape, graph.shape(x), strict=True
            ):
                self.lengths.setdefault(axis, {})[x] = length, fitted
            self.labels = dict(zip(self.axes.of(x), new.labels, strict=False)) | self.labels
        self.lengths.pop(None, None)
        self.asked: dict[Axis, Array | None] = {}
        self.added: dict[Axis, int] = {}
        self.shared: set[Axis] = set()
        self.repeated: dict[Axis, Array] = {}

    def _bears_on_target(self, x: Any) -> bool:
        """Whether the target reads some data, or has as many rows as they do."""
        upstream = [self.graph.sources[v] for v in self._observed if v in self.upstream.variables]
        observations = ancestors([data for source in upstream for data in source.observations])
        is_alongside = set(self.axes.of(x)) & set(self.axes.of(self.target)) - {None}
        return bool(is_alongside) or x in self.upstream.variables or x in observations

    def is_resized(self, axis: Axis) -> bool:
        return any(new != old for new, old in self.lengths.get(axis, {}).values())

    def request(self, is_forecast: bool = False) -> Request:
        self._require_no_evidence()
        fitted = dict(zip(self.axes.of(self.target), self.graph.shape(self.target), strict=True))
        rows = {
            axis: self._positions(axis, fitted[axis])
            for axis, places in self.asked.items()
            if axis in fitted and (axis in self.added or places is not None)
        }
        labels = {axis: self.labels[axis] for axis in self.asked if axis in self.labels}
        return Request(self.extension(), self.target, rows, labels, is_forecast, self._processes)

    def extension(self, undecided: Collection[Axis] = ()) -> Extension:
        """Return the longer model, less the data along axes whose length is still `undecided`."""
        groups = {axis for axis, _ in self.upstream.lookups if axis in self.lengths}
        summed = self.asked.keys() & self.added.keys() - set(self.axes.of(self.target))
        ready = [x for x in self.given if set(undecided).isdisjoint(self.axes.of(x))]
        return Extension(
            self.graph,
            added=dict(self.added),
            data={x: self._longer(x) for x in ready},
            shared=frozenset(self.shared - self._processes),
            kept=frozenset({*self.asked, *groups} - self.added.keys()),
            summed=next(iter(summed), None),
            repeated=self.repeated,
        )

    @property
    def _processes(self) -> frozenset[Axis]:
        return frozenset(filter(self.upstream.is_process, self.added))

    def _positions(self, axis: Axis, fitted: int) -> Array:
        """Return the positions of the rows asked for, in an array with that many fitted ones."""
        if (places := self.asked[axis]) is not None:
            return np.where(places < 0, fitted + np.cumsum(places < 0) - 1, places)
        return fitted + np.arange(self.added[axis]) if axis in self.added else np.arange(fitted)

    def _longer(self, x: Any) -> Array:
        """Return the fitted values of some data with the given ones in their places."""
        old, new, layout = self.graph.values_of(x), self.given[x].values, self.axes.of(x)
        shape = [
            length + self.added.get(axis, 0) for axis, length in zip(layout, old.shape, strict=True)
        ]
        whole = np.full(shape, np.nan if old.dtype.kind == "f" else 0, old.dtype)
        whole[tuple(map(slice, old.shape))] = old
        positions = []
        for i, axis in enumerate(layout):
            if axis in self.asked:
                positions.append(self._positions(axis, old.shape[i]))
            elif new.shape[i] in (shape[i], self.added.get(axis)):
                positions.append(np.arange(shape[i] - new.shape[i], shape[i]))
            else:
                raise DataError(
                    f"{self.name} cannot be predicted from {x.name} of shape {new.shape}. Its axis "
                    f"{i} is not one of rows, so it must keep its length of {old.shape[i]}."
                )
        whole[np.ix_(*positions)] = new
        return whole

    def _require_no_evidence(self) -> None:
        """Refuse new observations that would tell of something that the prediction draws."""
        sources, growing = self.graph.sources, self.added.keys()
        upstream = (x for x in self.upstream.variables if x in sources and x not in self._observed)
        drawn = {x for x in upstream if not growing.isdisjoint(self.axes.of(x))}
        for x in self._observed:
            causes = ancestors([x], set(self._observed) - {x})
            if informed := [sources[cause].name for cause in causes if cause in drawn]:
                raise NotApplicableError(
                    f"New observations of {sources[x].name} would tell of {informed[0]} at the new "
                    f"rows, and that takes a new fit. Add those rows to the model with {self.name} "
                    f"missing, or leave the data of {sources[x].name} out."
                )
