"""Check new values for a model's `pm.Data`, and turn a prediction into a labelled marginal."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pplkit.errors import DataError, InputError, PplkitError, TooLargeError
from pplkit.graph.lowering.tensor import Tensor
from pplkit.graph.ops.draws import is_random
from pplkit.methods.run import DEFAULT_DRAWS, MAX_STORED
from pplkit.numerics.arrays import Array, evenly
from pplkit.numerics.laws import Law
from pplkit.prediction.conditional import Prediction
from pplkit.prediction.families import family_drawn
from pplkit.prediction.generative import Generative
from pplkit.prediction.request import Given, Request
from pplkit.results.fit import Fit
from pplkit.results.marginal import Marginal
from pplkit.results.naming import Naming, as_index
from pplkit.results.posterior import Posterior
from pplkit.results.quantity import Quantity
from pplkit.structure.factors import named_parameters
from pplkit.structure.predictive import FAMILIES, compound

# The draws at which a longer model is tested.
_TESTED = 3


def source_of(fit: Fit) -> Posterior:
    if not isinstance(fit, Fit):
        raise InputError(
            f"Expected a Fit; got a {type(fit).__name__}. Use pk.fit on a model, pk.check on "
            "draws, or pk.prior_predictive."
        )
    return fit.source


def few_draws(source: Posterior) -> list[Array]:
    """Return the free variables at a few draws, for the tests of a longer model."""
    draws = source.make_draws(_TESTED, source.rng())
    draws = draws if draws.has_all else source.sample.require_all("Prediction")
    return [evenly(x, _TESTED) for x in draws.free]


def require_room(rows: int, size: int) -> None:
    if rows * size > MAX_STORED:
        raise TooLargeError(
            f"{rows:,} draws of {size:,} observations are past the limit of {MAX_STORED:,} stored "
            "numbers. Use fewer draws or rows."
        )


@contextmanager
def explained(name: str, given: Mapping[Any, Given]) -> Iterator[None]:
    """Name the data behind an error that arises when a prediction is worked out."""
    try:
        yield
    except PplkitError:
        raise
    except (ValueError, IndexError, TypeError) as error:
        shapes = ", ".join(f"{x.name} of shape {new.values.shape}" for x, new in given.items())
        raise DataError(
            f"{name} cannot be predicted{f' from {shapes}' if shapes else ''}: a value is "
            f"impossible, or a length does not fit the model ({error})."
        ) from error


# The data


def new_data(graph: Generative, naming: Naming, data: Mapping[str, Any]) -> dict[Any, Given]:
    """Return the values that are given for each `pm.Data` or observed variable."""
    if not isinstance(data, Mapping | pd.DataFrame):
        raise InputError(f"data must map names of pm.Data to values; got a {type(data).__name__}.")
    known = {x.name: x for x in graph.density.graphs.data if x in graph.data}
    observed = {source.name: x for x, source in graph.sources.items() if source.is_observed}
    found = {}
    for name, given in data.items():
        if name not in known | observed:
            raise InputError(
                f"{name!r} is not a pm.Data of the model. Choose from: "
                f"{', '.join(known) or 'none'}."
            )
        variable = (known | observed)[name]
        old = graph.values_of(variable)
        axes = naming.axes(name, old.shape)
        if isinstance(given, xr.DataArray) and set(given.dims) == {axis.name for axis in axes}:
            given = given.transpose(*(axis.name for axis in axes))
        values = _like(name, given, old)
        if (values.astype(variable.dtype) != values).any() and "float" not in variable.dtype:
            raise DataError(
                f"{name} holds values of type {variable.dtype}, and the new ones are not. To give "
                "it others, make it of floats in the model."
            )
        found[variable] = _labelled_data(values.astype(variable.dtype), given, axes)
    return found


def _labelled_data(values: Array, given: Any, axes: list[pd.Index]) -> Given:
    """Return the values with any labels, in the order of the model's `axes` if they are its own."""
    if not isinstance(given, pd.Series | pd.DataFrame | xr.DataArray):
        return Given(values)
    labels = given.axes if not isinstance(given, xr.DataArray) else map(given.get_index, given.dims)
    found = Given(values, [*[pd.RangeIndex(1)] * (values.ndim - given.ndim), *labels], axes)
    for i, (own, fitted) in enumerate(zip(found.labels, axes, strict=True)):
        if fitted.inferred_type == "string" or (own.name and own.name == fitted.name):
            found = found.in_order(i, fitted)
    return found if given.ndim == values.ndim else Given(found.values)


def _like(name: str, given: Any, old: Array) -> Array:
    try:
        if isinstance(given, pd.Series | pd.DataFrame):
            given = given.astype(float)  # This turns pandas's own missing values into NaN.
        value = np.ma.asarray(given, dtype=float).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"The new {name} is not numeric: {error}") from error
    if value.ndim == old.ndim - 1 and value.shape == old.shape[1:]:  # It is a single row.
        value = value[None]
    if value.ndim != old.ndim or not value.size:
        raise DataError(f"The new {name} has shape {value.shape}, but the model's has {old.shape}.")
    if np.isnan(value).any() or (np.isinf(value).any() and not np.isinf(old).any()):
        raise DataError(f"The new {name} holds NaN, infinity or masked values.")
    return value


# The result


def marginal_of(source: Posterior, variable: Any, request: Request, found: Prediction) -> Marginal:
    """Return a prediction's marginal, which is analytic where the fit allows that."""
    law = _analytic(source, found.marginals)
    if law is None:
        draws = source.sample.require_all("Prediction")
        if is_random(found.marginals.node):
            require_room(min(len(draws), DEFAULT_DRAWS), found.marginals.size)
    quantity = Quantity(
        variable.name, found.marginals, variable.dtype, found.joint, request.own_draws()
    )
    return source.marginal_of(quantity, law)


def _analytic(source: Posterior, value: Tensor) -> Law | None:
    solution, family, size = source.solution, family_drawn(value.node), value.size
    if solution is None or family not in FAMILIES or any(map(is_random, value.node.args)):
        return None
    given = named_parameters(family, [Tensor(x, (size,)) for x in value.node.args], (size,))
    found = compound(solution.collapsed, family, given, size)
    if found is None:
        return None
    if found.build is None:
        law = solution.normal_law(found.nodes[0], found.nodes[1], size)
    else:
        law = solution.mixture([(node, size) for node in found.nodes], found.build)
    if law and np.isnan(law.cdf(np.zeros(size), np.arange(size))).any():
        raise ValueError("its parameters are out of range")
    return law


def by_position(
    name: str, axes: list[pd.Index], coords: Mapping[str, Any] | None
) -> dict[int, pd.Index]:
    """Return the axis that each of `coords` labels: its dim's, or else the first with none."""
    if not isinstance(coords, Mapping | None):
        raise InputError(f"coords must map dims to labels; got a {type(coords).__name__}.")
    names, found = [axis.name for axis in axes], {}
    for dim, labels in (coords or {}).items():
        if dim not in names and None not in names:
            raise InputError(f"{name} has no dim {dim!r}; it has {names}.")
        position = names.index(dim if dim in names else None)
        names[position], found[position] = dim, as_index(labels, dim)
    return found


def labelled(found: Marginal, axes: list[pd.Index], coords: Mapping[str, Any] | None) -> Marginal:
    """Return a marginal with these axes, or with `coords` in place of some."""
    for position, labels in by_position(found.name, axes, coords).items():
        if len(labels) != (length := found.shape[position]):
            raise InputError(f"{labels.name} needs {length} labels; got {len(labels)}.")
        axes[position] = labels
    found.axes = axes
    return found
