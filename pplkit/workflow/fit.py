"""Try the methods from cheapest to dearest, and return the first answer that passes its checks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np
import pymc as pm

from pplkit import clock
from pplkit.clock import progress
from pplkit.errors import InputError, NotApplicableError, TimeBudgetError
from pplkit.geometry.bulk import has_wall
from pplkit.methods.nuts import run_nuts
from pplkit.methods.registry import METHODS, NAMED, Method
from pplkit.methods.run import Names, Run, Seed
from pplkit.numerics.arrays import TINY
from pplkit.results.fit import Attempt, Fit, NoTrustedFitError
from pplkit.structure.analysis import structure_of

DEFAULT_BUDGET = 600.0
# Slice steps, one coordinate at a time, suit this share of a model but not its main body.
_SLICED_SHARE = 1 / 3
# The tuning draws and target acceptance of each try at NUTS.
_NUTS_SETTINGS = (500, 0.85), (1000, 0.95), (2000, 0.99)
# With this share of divergences the chains are hitting a wall, and not a tight curve.
_WALLED = 0.2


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
    corrected by importance sampling; Gibbs sampling; and NUTS, retried with smaller steps.
    Gibbs comes after NUTS if the density is smooth and most of it is not conjugate.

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
    with progress("fit", progressbar), clock.time_budget(time_budget):
        try:
            run = Run.of(model, random_seed, draws, var_names)
        except TimeBudgetError as error:
            raise NoTrustedFitError(
                "The time budget ran out while the model was being read. Allow more time."
            ) from error
        return run_fit(run, None)


def run_fit(run: Run, budget: float | None = DEFAULT_BUDGET) -> Fit:
    attempts: list[Attempt] = []
    untrusted: list[Fit] = []
    # A sampler may need more draws than were asked for, and is thinned afterwards.
    sampling = replace(run, draws=None, least_draws=max(run.least_draws, run.draws or 0))
    name, started = "exact", perf_counter()
    try:
        with clock.time_budget(budget):
            for name, method in _routes(run, untrusted):
                try:
                    found = method(sampling if method.chains else run)
                except NotApplicableError as error:
                    run.clock.lap("run")
                    attempts.append(Attempt(name, str(error), perf_counter() - started))
                else:
                    attempts.append(Attempt(name, found.verdict, perf_counter() - started))
                    if found.trusted:
                        thin = run.draws and method.chains
                        source = found.source.thinned(run.draws or 0) if thin else found.source
                        return replace(found, source=source, attempts=tuple(attempts))
                    untrusted.append(found)
                started = perf_counter()
    except TimeBudgetError as error:
        attempts.append(Attempt(name, str(error), perf_counter() - started))
    best = min(untrusted, key=_shortfall, default=None)
    record = "".join(f"\n  {attempt.method}: {attempt.outcome}" for attempt in attempts)
    hint = " The closest attempt is this error's .best." if best else ""
    names = ", ".join(v.name for v in run.density.variables)
    raise NoTrustedFitError(
        f"No method gave a trusted posterior for {names}.{hint}{record}", best, tuple(attempts)
    )


def method_named(name: object) -> Callable[[Run], Fit]:
    """A method that users can name, or "fit". A function such as `pk.advi` stands for its name."""
    known: dict[str, Callable[[Run], Fit]] = {name: METHODS[name] for name in NAMED}
    known["fit"] = run_fit
    key = getattr(name, "__name__", name)
    if not isinstance(key, str) or key not in known:
        raise InputError(f"There is no method {name!r}. Choose from: {', '.join(known)}.")
    return known[key]


def _routes(run: Run, untrusted: list[Fit]) -> Iterator[tuple[str, Method]]:
    yield from ((name, METHODS[name]) for name in ("exact", "importance"))
    density = run.density.instead or run.density
    sliced = sum(v.free.size for v in structure_of(density).reasons if not v.discrete)
    few = sliced <= max(1, _SLICED_SHARE * density.target.dim)
    gibbs_first = bool(density.discrete) or few or has_wall(density)
    if gibbs_first:
        yield "gibbs", METHODS["gibbs"]
    for tune, accept in _NUTS_SETTINGS if not density.discrete else ():
        before, work = len(untrusted), partial(run_nuts, tune=tune, target_accept=accept)
        yield f"nuts (target_accept={accept})", replace(METHODS["nuts"], work=work)
        checks = untrusted[-1].checks if len(untrusted) > before else None
        if not checks or not checks["other modes"].passed or checks["divergences"].value > _WALLED:
            break  # smaller steps would not help
    if not gibbs_first:
        yield "gibbs", METHODS["gibbs"]


def _shortfall(fit: Fit) -> float:
    """How far a fit is from passing: the sum of the logs of its checks' misses."""
    misses = [
        abs(np.log(max(check.value, TINY) / check.threshold)) if check.threshold else 1.0
        for check in fit.checks
        if not check.passed
    ]
    return float(np.nan_to_num(np.sum(misses) + len(misses), nan=np.inf))
