"""Try the methods from cheapest to dearest, and return the first answer that passes its checks."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from textwrap import shorten
from time import perf_counter

import cloudpickle
import numpy as np
import pymc as pm

from pplkit import clock
from pplkit.clock import progress
from pplkit.errors import InputError, NotApplicableError, TimeBudgetError
from pplkit.garbage import older_objects_set_aside
from pplkit.geometry.bulk import jumping
from pplkit.graph.evaluators.program import kernel_is_due
from pplkit.graph.evaluators.self_test import has_sweeps
from pplkit.graph.node import nodes_kept
from pplkit.methods.markov import bound_by
from pplkit.methods.registry import METHODS, NAMED
from pplkit.methods.run import Names, Run, Seed
from pplkit.numerics.arrays import TINY
from pplkit.results.fit import Attempt, Fit, NoTrustedFitError
from pplkit.workflow.plan import Route, first_routes, later_routes, needs_chains

# PyMC's models do not pickle plainly, so a process pool could not be sent one.
ForkingPickler.register(pm.Model, lambda model: (cloudpickle.loads, (cloudpickle.dumps(model),)))

DEFAULT_BUDGET = 600.0
# A route may take this share of the time that is left, if another comes after it.
_SHARE = 0.8
# The characters that an error spends on the names of the variables.
_NAMES = 200


def fit(
    model: pm.Model | None = None,
    *,
    time_budget: float | None = DEFAULT_BUDGET,
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    var_names: Names = None,
) -> Fit:
    """Return a trusted posterior by the cheapest route, or raise.

    The routes are, in order: closed form or quadrature; Laplace's approximation at every mode,
    corrected by importance sampling; in a hierarchy, the split sampler; Gibbs sampling; and
    NUTS, retried with smaller steps. Gibbs comes after NUTS in a hierarchy, or if the density is
    smooth and most of it is not conjugate. `explain` shows the plan for a model.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block. Minibatches give way to the full data.
    time_budget : float or None
        Seconds for the whole call, after which it gives up; None for no limit.
    draws : int, optional
        How many draws go in `idata` (in each chain, if a sampler answers). By default, enough.
    random_seed, progressbar, var_names
        As for `laplace`.

    Returns
    -------
    Fit
        Trusted, with `attempts` saying what was tried.

    Raises
    ------
    ImproperPosteriorError, DataError
        If there is no posterior.
    ModelError
        If the model's own code raises an error where the posterior has mass.
    NoTrustedFitError
        If no route passed its checks in time. Its `best` is the attempt that came closest.
    """
    if time_budget is not None and not (isinstance(time_budget, int | float) and time_budget > 0):
        raise InputError(f"time_budget must be a positive number of seconds; got {time_budget!r}.")
    with (
        progress("fit", progressbar),
        clock.time_budget(time_budget),
        older_objects_set_aside("fit"),
    ):
        try:
            run = Run.of(model, random_seed, draws, var_names)
        except TimeBudgetError as error:
            raise NoTrustedFitError(
                "The time budget ran out while the model was being read. Allow more time."
            ) from error
        return run_fit(run, None)


def run_fit(run: Run, budget: float | None = DEFAULT_BUDGET) -> Fit:
    attempts: list[Attempt] = []
    outcomes: list[Fit | None] = []
    # A sampler may need more draws than were asked for, and is thinned afterwards.
    sampling = replace(run, draws=None, least_draws=max(run.least_draws, run.draws or 0))
    name, started = "exact", perf_counter()
    try:
        with clock.time_budget(budget), nodes_kept(), kernel_is_due(needs_chains(run.density)):
            for route, has_next in _routes(run, outcomes):
                name, method, found = route.name, route.method, None
                try:
                    with clock.time_budget(clock.time_left() * (_SHARE if has_next else 1)):
                        found = method(sampling if method.chains else run)
                    found = bound_by(outcomes, found, run)
                    outcome = found.verdict
                except NotApplicableError as error:
                    outcome = str(error)
                except TimeBudgetError:
                    clock.check_time()
                    outcome = "Its share of the time budget ran out."
                run.clock.lap("run")
                attempts.append(Attempt(name, _without_advice(outcome), perf_counter() - started))
                if found and found.trusted:
                    thin = run.draws and method.chains
                    source = found.source.thinned(run.draws or 0) if thin else found.source
                    return replace(found, source=source, attempts=tuple(attempts))
                outcomes.append(found)
                name, started = "the choice of a route", perf_counter()
    except TimeBudgetError as error:
        attempts.append(Attempt(name, str(error), perf_counter() - started))
    best = min(filter(None, outcomes), key=_shortfall, default=None)
    record = "".join(f"\n  {attempt.method}: {attempt.outcome}" for attempt in attempts)
    hint = " The closest attempt is this error's .best." if best else ""
    names = shorten(", ".join(v.name for v in run.density.variables), _NAMES, placeholder=" ...")
    raise NoTrustedFitError(
        f"No method gave a trusted posterior for {names}.{hint}{record}", best, tuple(attempts)
    )


def _without_advice(outcome: str) -> str:
    """A method ends by naming others to use, which `fit` goes on to try by itself."""
    return re.sub(r"(; use| Use|, or use) pk\.(fit|gibbs|nuts|exact)\b.*$", "", outcome)


def method_named(name: object) -> Callable[[Run], Fit]:
    """A method that users can name, or "fit". A function such as `pk.advi` stands for its name."""
    known: dict[str, Callable[[Run], Fit]] = {name: METHODS[name] for name in NAMED}
    known["fit"] = run_fit
    key = getattr(name, "__name__", name)
    if not isinstance(key, str) or key not in known:
        raise InputError(f"There is no method {name!r}. Choose from: {', '.join(known)}.")
    return known[key]


def _routes(run: Run, outcomes: list[Fit | None]) -> Iterator[tuple[Route, bool]]:
    """Each with whether another may follow. `outcomes` grows by one for each that is taken."""
    yield from ((route, True) for route in first_routes(run.density.instead or run.density))
    routes = later_routes(run.density.instead or run.density)
    for route in routes:
        if not route.retry_below or _needs_smaller_steps(outcomes[-1], route.retry_below):
            yield route, route is not routes[-1]
    if (run.density.discrete or jumping(run.density)) and not has_sweeps():
        yield Route("pymc", METHODS["pymc"]), False


def _needs_smaller_steps(fit: Fit | None, most_divergent: float) -> bool:
    if fit is None or not fit.checks["other modes"].passed:
        return False
    divergences = fit.checks["divergences"]
    failed = {check.name for check in fit.checks if not check.passed}
    # With ample effective draws, a large error comes of a long stay in a tail.
    stuck = "R-hat" in failed or failed in ({"Monte Carlo error"}, {"earlier runs"})
    return divergences.value <= most_divergent and (stuck or not divergences.passed)


def _shortfall(fit: Fit) -> float:
    """How far a fit is from passing: the sum of the logs of its checks' misses."""
    misses = [
        abs(np.log(max(check.value, TINY) / check.threshold)) if check.threshold else 1.0
        for check in fit.checks
        if not check.passed
    ]
    return float(np.nan_to_num(np.sum(misses) + len(misses), nan=np.inf))
