"""The next values of a series, given its past."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pplkit.density.model import Density
from pplkit.density.predictions import before_masking, prediction
from pplkit.density.simulate import data_behind
from pplkit.density.variable import Variable, is_distribution
from pplkit.errors import DataError, InputError, NotApplicableError, PplkitError
from pplkit.graph.lowering.lower import Lowering
from pplkit.graph.lowering.tensor import Tensor, tensor
from pplkit.graph.ops.moves import restrict
from pplkit.methods.run import whole_number
from pplkit.numerics.arrays import Array
from pplkit.results.fit import Fit
from pplkit.results.marginal import Marginal
from pplkit.results.posterior import Posterior
from pplkit.results.quantity import Quantity
from pplkit.structure.dependence import pattern
from pplkit.structure.lengthening import Plan, continued, lengthened, looked_up, time_axis
from pplkit.workflow.new_data import labelled, new_data, source_of

MAX_STEPS = 2000
# A variable with one element for each time may lack this many of the first.
_LACKING = 2
_SAME = 1e-9


def forecast(
    fit: Fit,
    name: str,
    steps: int,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Marginal:
    """The next `steps` values of a series, from the posterior of its last states.

    Random walks and autoregressions are continued, observed or latent. Whatever else has an
    element for each time, such as the noise under a `cumsum`, is drawn afresh from its prior.

    Parameters
    ----------
    fit : Fit
    name : str
        An observed variable, a latent series or a Deterministic.
    steps : int
    data : dict or DataFrame, optional
        The future values alone, of each `pm.Data` that has one for each time.
    coords : dict, optional
        Labels for the steps. Evenly spaced dates or numbers are continued by default.

    Returns
    -------
    Marginal
        With `steps` places along the axis of time.

    References
    ----------
    Durbin and Koopman (2012). Time Series Analysis by State Space Methods, section 4.11.
    """
    source, steps = source_of(fit), whole_number("steps", steps, 1)
    if steps > MAX_STEPS:
        raise InputError(f"steps must be at most {MAX_STEPS:,}; got {steps:,}.")
    density = source.density
    source.sample.require_all("A forecast")
    variable, past = _series(source, name)
    plan, axis = _plan(density, variable, past, steps)
    future = new_data(source, {} if data is None else data)
    if not (plan or future or time_axis(variable) is not None):
        raise InputError(f"{name} depends on no random walk or autoregression. Use pk.predictive.")
    known = lengthened(density, plan, _joined(density, variable, future, past.shape[axis], steps))
    shape = (*past.shape[:axis], past.shape[axis] + steps, *past.shape[axis + 1 :])
    ids = np.take(np.arange(np.prod(shape)).reshape(shape), np.arange(-steps, 0), axis)
    try:
        lower = density.lowering(known)
        if variable in known or variable in density.graphs.deterministics:
            if (whole := lower(variable)).shape != shape:
                raise ValueError(f"it has shape {whole.shape}")
            node = restrict(whole.node, ids.ravel())
        elif time_axis(variable) is not None:
            node = restrict(continued(lower, variable, past, axis, steps).node, ids.ravel())
        else:
            node = prediction(density, variable, shape, known, ids)
        _require_same_past(source, variable, lower)
    except (ValueError, IndexError) as error:
        if isinstance(error, PplkitError):
            raise
        raise DataError(
            f"{name} reads values that have no future ({error}). Put each covariate in pm.Data, "
            "and give its future values."
        ) from error
    found = source.marginal_of(Quantity(name, Tensor(node, ids.shape), variable.dtype))
    axes = source.naming.axes(name, past.shape)
    axes[axis] = _continued_labels(axes[axis], steps)
    return labelled(found, axes, coords)


def _require_same_past(source: Posterior, variable: Any, lower: Lowering) -> None:
    """A mean or a maximum over all times would take in the future, and so change the model."""
    density, draws = source.density, source.sample.rows(np.arange(1))
    for x in [] if variable in density.graphs.free else _parameters(density, variable):
        old, new = density.lower(x), lower(x)
        new = new.picked(new.ids[tuple(map(slice, old.shape))])
        before, after = draws.evaluate([old.node, new.node], old.size, source.rng())
        if not np.allclose(before, after, _SAME, _SAME * np.abs(before).max(), equal_nan=True):
            raise NotApplicableError(
                f"More steps would change the past of {variable.name}, as a mean or a maximum over "
                "all times does. Centre and scale covariates outside the model, and leave a "
                "latent series uncentred."
            )


def _parameters(density: Density, x: Any) -> Iterator[Any]:
    """Of a distribution and any inside it; of anything else, itself."""
    if x in density.graphs.free or not is_distribution(x):
        yield from [x] * getattr(x, "dtype", "").startswith("float")
    else:
        for each in x.owner.inputs:
            yield from _parameters(density, each)


def _series(source: Posterior, name: str) -> tuple[Any, Tensor]:
    """The variable, and its past."""
    density = source.density
    known = {v.name: v for v in (*density.observed, *density.graphs.free)}
    known |= {v.name: v for v in density.graphs.deterministics}
    if not isinstance(name, str) or name not in known:
        raise InputError(f"name must be one of {', '.join(known)}; got {name!r:.60}.")
    variable = known[name]
    past = density.quantities.get(name) or tensor(density.observed[variable])
    if not past.shape:
        raise InputError(f"{name} is one number, and no series.")
    unmasked = before_masking(density, variable)
    return variable if unmasked is None else unmasked, past


def _plan(density: Density, variable: Any, past: Tensor, steps: int) -> tuple[Plan, int]:
    """The variables that run in time, and the axis of `variable` that does."""
    plan: Plan = {}
    for v in density.variables:
        if (own := time_axis(v.rv)) is not None:
            plan[v] = own, steps
    lengths = [v.shape[own] for v, (own, _) in plan.items()]
    axis = time_axis(variable)
    if axis is None:
        axis = next((i for i, n in enumerate(past.shape) if n in lengths), 0)
    for v in density.variables:
        for own, length in enumerate(v.shape):
            is_as_long = 0 <= past.shape[axis] - length <= _LACKING and length > 1
            if is_as_long and v not in plan and _runs_in_time(density, v, own):
                plan[v] = own, steps
    return plan, axis


def _runs_in_time(density: Density, v: Variable, axis: int) -> bool:
    """Not if a single row reads it all from the start, as with coefficients, or it is looked up."""
    if v.name.endswith("_unobserved") or v.node in looked_up(density):
        return False
    place = np.indices(v.shape)[axis].ravel()
    for term in density.terms:
        if term.rv in density.observed and term.rows.shape and v.node in term.rows.node.sources:
            first_row = pattern(term.rows.node, term.rows.size, v.node)[[0]].indices
            if place.max() in place[first_row]:
                return False
    return True


def _joined(
    density: Density, variable: Any, future: dict[Any, Array], length: int, steps: int
) -> dict[Any, Array]:
    """The data's past and future together."""
    behind = data_behind(density, variable)
    timed = [x for x in density.graphs.data if x in behind and length in density.data[x].shape[:1]]
    if missing := [x.name for x in timed if x not in future]:
        raise InputError(f"Give the next {steps} values of {', '.join(missing)} in data.")
    joined = {}
    for x in filter(future.__contains__, density.graphs.data):
        old, given = density.data[x], future[x]
        if old.ndim and given.shape != (steps, *old.shape[1:]):
            raise InputError(f"{x.name} needs {steps} future rows; got shape {given.shape}.")
        joined[x] = np.concatenate([old, given]) if old.ndim else given
    return joined


def _continued_labels(past: pd.Index, steps: int) -> pd.Index:
    if isinstance(past, pd.PeriodIndex):
        return pd.period_range(past[-1] + 1, periods=steps, name=past.name)
    is_dates = past.inferred_type in ("date", "datetime", "datetime64") and len(past) > 2
    if is_dates and (dates := pd.DatetimeIndex(past, freq="infer")).freq:
        return pd.date_range(dates[-1], periods=steps + 1, freq=dates.freq, name=past.name)[1:]
    gaps = np.unique(np.diff(past)) if pd.api.types.is_numeric_dtype(past) else np.empty(0)
    if gaps.size and np.allclose(gaps, gaps[0]):
        return pd.Index(past[-1] + gaps[0] * np.arange(1, steps + 1), name=past.name)
    return pd.RangeIndex(len(past), len(past) + steps, name=past.name)
