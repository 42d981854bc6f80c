"""Check new values for a model's `pm.Data`, and give a prediction its shape and its labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pplkit.density.model import Density
from pplkit.density.simulate import data_behind
from pplkit.errors import DataError, InputError
from pplkit.numerics.arrays import Array
from pplkit.results.fit import Fit
from pplkit.results.marginal import Marginal
from pplkit.results.naming import as_index
from pplkit.results.posterior import Posterior


def source_of(fit: Fit) -> Posterior:
    if not isinstance(fit, Fit):
        raise InputError(
            f"Expected a Fit; got a {type(fit).__name__}. Use pk.fit on a model, pk.check on "
            "draws, or pk.prior_predictive."
        )
    return fit.source


def labelled(found: Marginal, axes: list[pd.Index], coords: Mapping[str, Any] | None) -> Marginal:
    """With `coords` in place of those `axes`: each by its dim's name, or on the first with none."""
    if not isinstance(coords, Mapping | None):
        raise InputError(f"coords must map dims to labels; got a {type(coords).__name__}.")
    for dim, labels in (coords or {}).items():
        names = [axis.name for axis in axes]
        if dim not in names and None not in names:
            raise InputError(f"{found.name} has no dim {dim!r}; it has {names}.")
        axis, index = names.index(dim if dim in names else None), as_index(labels, dim)
        if len(index) != found.shape[axis]:
            raise InputError(f"{dim} needs {found.shape[axis]} labels; got {len(index)}.")
        axes[axis] = index
    found.axes = axes
    return found


def new_data(source: Posterior, data: Mapping[str, Any]) -> dict[Any, Array]:
    """The values by variable, with the lengths of the dims that they change."""
    density, naming = source.density, source.naming
    known = {v.name: v for v in density.graphs.data if v in density.data}
    if not isinstance(data, Mapping | pd.DataFrame):
        raise InputError(f"data must map names of pm.Data to values; got a {type(data).__name__}.")
    new: dict[Any, Array] = {}
    for name, given in data.items():
        if name not in known:
            raise InputError(
                f"{name!r} is not a pm.Data of the model. Choose from: "
                f"{', '.join(known) or 'none'}."
            )
        dims = naming.dims.get(name, ())
        aligned = _aligned(given, [naming.coords.get(dim or "", ()) for dim in dims])
        value = _like(name, aligned, density.data[known[name]])
        _require_usable(density, known[name], value)
        new[known[name]] = value.astype(known[name].dtype)
        for dim, length in zip(dims, value.shape, strict=False):
            if dim and source.model.dim_lengths[dim] in density.data:
                new[source.model.dim_lengths[dim]] = np.asarray(length)
    return new


def _aligned(given: Any, coords: list[Any]) -> Any:
    """Put a pandas object's named rows or columns in the order of the model's coords."""
    for axis, labels in enumerate(
        coords[: given.ndim] if isinstance(given, pd.Series | pd.DataFrame) else []
    ):
        index = given.axes[axis]
        named = labels and all(isinstance(label, str) for label in labels)
        if named and index.is_unique and len(index) == len(labels) and set(index) == set(labels):
            given = given.reindex(list(labels), axis=axis)
    return given


def _like(name: str, given: Any, old: Array) -> Array:
    try:
        value = np.ma.asarray(given, dtype=float).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"The new {name} is not numeric: {error}") from error
    if value.ndim == old.ndim - 1 and value.shape == old.shape[1:]:  # a single row
        value = value[None]
    if value.ndim != old.ndim or not value.size:
        raise DataError(f"The new {name} has shape {value.shape}, but the model's has {old.shape}.")
    if np.isnan(value).any() or (np.isinf(value).any() and np.isfinite(old).all()):
        raise DataError(f"The new {name} holds NaN, infinity or masked values.")
    return value


def new_shape(
    density: Density, variable: Any, old: tuple[int, ...], new: dict[Any, Array]
) -> tuple[int, ...]:
    """`old`, with each axis taking the new length of the data that had its old one."""
    shape = list(old)
    set_by: dict[int, str] = {}
    for data in filter(new.__contains__, density.graphs.data):
        for before, after in zip(density.data[data].shape, new[data].shape, strict=True):
            if before != after and before in old:
                axis = old.index(before)
                if set_by.setdefault(axis, data.name) != data.name and shape[axis] != after:
                    raise InputError(
                        f"{data.name} has {after} rows but {set_by[axis]} has {shape[axis]}."
                    )
                shape[axis] = after
    behind = data_behind(density, variable) - set(new)
    for axis, name in set_by.items():
        stale = [
            v.name
            for v in density.graphs.data
            if v in behind and density.data[v].shape[:1] == (old[axis],)
        ]
        if stale and old[axis] > 1:
            raise InputError(f"{name} has a new length, so {', '.join(stale)} must be given too.")
    return tuple(shape)


def _require_usable(density: Density, data: Any, value: Array) -> None:
    if data.dtype.startswith("float"):
        return
    if (value.astype(data.dtype) != value).any():
        raise DataError(f"{data.name} holds values of type {data.dtype}, and the new ones are not.")
    if data in density.graphs.indices and value.min() < 0 <= density.data[data].min():
        raise DataError(
            f"The new {data.name} holds {value.min():g}, which would index from the end. pandas "
            "gives -1 to a category that it has not seen, and the model has no effect for it."
        )
