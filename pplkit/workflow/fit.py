"""Try the methods from cheapest to dearest, and return the first answer that passes its checks."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import numpy as np
import pymc as pm

from pplkit.checks.survey import has_wall
from pplkit.clock import progress, time_budget
from pplkit.errors import InputError, NotApplicableError, NoTrustedFitError, TimeBudgetError
from pplkit.methods.exact import run_exact
from pplkit.methods.gibbs import run_gibbs
from pplkit.methods.importance import run_importance
from pplkit.methods.nuts import run_nuts
from pplkit.methods.run import Names, Run, Seed
from pplkit.results.fit import Attempt, Fit
from pplkit.structure.analysis import structure_of

type Route = tuple[str, Callable[[], Fit]]

DEFAULT_BUDGET = 600.0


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
        Seconds after which to give up; None for no limit.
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
    NoTrustedFitError
        If no route passed its checks in time. Its `best` is the attempt that came closest.
    """
    if time_budget is not None and not (isinstance(time_budget, int | float) and time_budget > 0):
        raise InputError(f"time_budget must be a positive number of seconds; got {time_budget!r}.")
    with progress("fit", progressbar):
        return run_fit(Run(model, random_seed, draws, var_names), time_budget)


def run_fit(run: Run, budget: float | None = DEFAULT_BUDGET, precision: float = 1.0) -> Fit:
    """`precision` asks importance sampling for that many times less Monte Carlo error."""
    attempts: list[Attempt] = []
    wanted = run.draws
    untrusted: list[Fit] = []
    with time_budget(budget):
        for name, route in _routes(run, untrusted, precision):
            started = perf_counter()
            if name.startswith(("gibbs", "nuts")):  # they may need more draws than were asked for
                run.draws, run.least_draws = None, max(run.least_draws, wanted or 0)
            try:
                found = route()
            except (NotApplicableError, TimeBudgetError) as error:
                run.clock.lap("run")
                attempts.append(Attempt(name, str(error), perf_counter() - started))
                if isinstance(error, TimeBudgetError):
                    break
                continue
            attempts.append(Attempt(name, found.verdict, perf_counter() - started))
            if found.trusted:
                source = (
                    found.source.thinned(wanted)
                    if wanted and found.source.is_chain
                    else found.source
                )
                return dataclasses.replace(found, source=source, attempts=tuple(attempts))
            untrusted.append(found)
    best = min(untrusted, key=_shortfall, default=None)
    record = "".join(f"\n  {attempt.method}: {attempt.outcome}" for attempt in attempts)
    hint = " The closest attempt is this error's .best." if best else ""
    names = ", ".join(v.name for v in run.density.variables)
    raise NoTrustedFitError(
        f"No method gave a trusted posterior for {names}.{hint}{record}", best, tuple(attempts)
    )


def _routes(run: Run, untrusted: list[Fit], precision: float) -> Iterator[Route]:
    density = run.density
    yield "exact", lambda: run_exact(run)
    yield "importance", lambda: run_importance(run, precision)
    # Slice steps, one coordinate at a time, suit a few scales but not a model's main body.
    sliced = sum(v.free.size for v in structure_of(density).reasons if not v.discrete)
    gibbs_first = (
        bool(density.discrete) or sliced <= max(1, density.target.dim / 3) or has_wall(density)
    )
    if gibbs_first:
        yield "gibbs", lambda: run_gibbs(run)
    if not density.discrete:
        for tune, accept in ((500, 0.85), (1000, 0.95), (2000, 0.99)):
            before = len(untrusted)
            yield (
                f"nuts (target_accept={accept})",
                partial(run_nuts, run, tune, target_accept=accept),
            )
            checks = untrusted[-1].checks if len(untrusted) > before else None
            if not checks or not checks["other modes"].passed or checks["divergences"].value > 0.2:
                break  # smaller steps would not help
    if not gibbs_first:
        yield "gibbs", lambda: run_gibbs(run)


def _shortfall(fit: Fit) -> float:
    """How far a fit is from passing: the sum of the logs of its checks' misses."""
    misses = [
        abs(np.log(max(check.value, 1e-9) / check.threshold)) if check.threshold else 1.0
        for check in fit.checks
        if not check.passed
    ]
    return float(np.nan_to_num(np.sum(misses) + len(misses), nan=np.inf))
