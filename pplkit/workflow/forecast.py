"""The next values of a series, given its past."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pplkit.errors import DataError, InputError, NotApplicableError
from pplkit.methods.run import whole_number
from pplkit.prediction.conditional import predicted
from pplkit.prediction.generative import Generative, generative_of
from pplkit.prediction.request import Given, Plan
from pplkit.prediction.rows import in_the_future
from pplkit.results.fit import Fit
from pplkit.results.marginal import Marginal
from pplkit.workflow.new_data import (
    explained,
    few_draws,
    labelled,
    marginal_of,
    new_data,
    source_of,
)

MAX_STEPS = 2000


def forecast(
    fit: Fit,
    name: str,
    steps: int,
    data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Marginal:
    """The next `steps` values of a series, from the posterior of its last states.

    The model is lengthened along its axis of time. Random walks, autoregressions, GARCH and
    Euler–Maruyama series are continued, observed or latent, and so are `cumsum`, `scan` and lags.
    Whatever else has an element for each time is drawn for the new times. A statistic across time,
    such as `x.mean()`, keeps its fitted value. Every forecast from a fit has the same future, so
    forecasts can be combined.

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
    graph = generative_of(source.density)
    named = (*graph.density.graphs.values, *graph.density.graphs.deterministics)
    known = {x.name: x for x in named if x in graph.plain}
    known |= {rv.name: gaps.joined for rv, gaps in graph.gaps.items()}
    if not isinstance(name, str) or name not in known:
        raise InputError(f"name must be one of {', '.join(known)}; got {name!r:.60}.")
    variable = known[name]
    if not (shape := graph.shape(target := graph.plain[variable])):
        raise InputError(f"{name} is one number, and no series.")
    given = new_data(graph, source.naming, {} if data is None else data)
    with explained(name, given):
        plan = Plan(graph, target, given)
        if (own := plan.reads_own_data()) is not None:
            plan = Plan(graph, target, given | {own: _next_unknown(graph, own, name, steps)})
        request = in_the_future(plan, steps)
        found = marginal_of(source, variable, request, predicted(request, few_draws(source)))
    layout, axes = request.extension.layout(target), source.naming.axes(variable.name, shape)
    for i, (axis, past) in enumerate(zip(layout, axes, strict=True)):
        if axis in request.rows:
            axes[i] = _continued_labels(past, steps)
            _require_next_dates(request.labels.get(axis), None if coords else axes[i])
        elif axis in request.extension.added:
            axes[i] = pd.RangeIndex(found.shape[i], name=past.name)
    return labelled(found, axes, coords)


def _next_unknown(graph: Generative, data: Any, name: str, steps: int) -> Given:
    """Return a stand-in for the next value of an outcome's own data, which no lag reads."""
    if steps > 1:
        raise NotApplicableError(
            f"{name} reads its own earlier values from {data.name}, so it can be forecast only one "
            "step ahead. Write it as pm.AR, or as a scan of random variables, to go further."
        )
    return Given(graph.values_of(data)[-1:])


def _require_next_dates(given: pd.Index | None, expected: pd.Index | None) -> None:
    if given is None or given.inferred_type not in ("datetime64", "period"):
        return
    dates = list(given)
    if dates != sorted(dates):
        raise DataError("The dates of the future data are not in order. Sort them.")
    if type(expected) is type(given) and expected is not None and dates != list(expected):
        raise DataError(
            f"The future data run from {dates[0]} to {dates[-1]}, but the next steps from "
            f"{expected[0]} to {expected[-1]}. If these are the next steps, label them by coords."
        )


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
