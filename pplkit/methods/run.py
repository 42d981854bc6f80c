"""What every fitting method does first and last."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm

from pplkit.cache import cached
from pplkit.checks.accuracy import Columns
from pplkit.checks.model import cancellation_checks, density_check, existence_check
from pplkit.checks.modes import effect_modes_checks
from pplkit.checks.verdict import Check, Checks
from pplkit.clock import Stopwatch, progress
from pplkit.density.agreement import MismatchError, compare_with_pymc, probe_count, with_start
from pplkit.density.bambi import hidden
from pplkit.density.model import PLACEHOLDER, Density, density_of, resolve
from pplkit.errors import (
    DiscreteVariableError,
    ImproperPosteriorError,
    InputError,
    NotApplicableError,
    NotConjugateError,
    SlowMixingError,
    TooLargeError,
    UntrustedFitWarning,
)
from pplkit.garbage import older_objects_set_aside
from pplkit.geometry.bulk import about_start
from pplkit.geometry.effect_modes import doubtful_effects
from pplkit.graph.node import nodes_kept
from pplkit.methods.tilting import Tilted
from pplkit.numerics.arrays import Array, evenly
from pplkit.results.draws import Draws
from pplkit.results.fit import Evidence, Fit, Gaussian
from pplkit.results.naming import Naming
from pplkit.results.posterior import DEFAULT_DRAWS, Posterior
from pplkit.results.quantity import Quantity
from pplkit.structure.completion import Completion
from pplkit.structure.reduced import reduced_of

type Seed = int | np.random.Generator | np.random.RandomState | Sequence[int] | None
type Names = Sequence[str] | str | None

# The most numbers that a fit stores as draws: 4 GB.
MAX_STORED = 500_000_000
# A Deterministic with more elements than this is left out of `idata` unless it is asked for.
MAX_EXPANDED = 2000
# The draws that give the scale of each effect, for the scan of its conditional.
_FEW = 32


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int, which may have been given as 1e4."""
    whole = (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and float(value).is_integer()
    )
    if not whole or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    return int(value)


def generator(seed: Seed) -> np.random.Generator:
    """A generator of our own, so that lazy draws do not depend on what the caller does next."""
    try:
        return np.random.default_rng(np.random.default_rng(seed).integers(2**63, size=2))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"random_seed must be a whole number of at least 0 or a generator; got {seed!r}."
        ) from error


@dataclass(frozen=True, eq=False)
class Run:
    """One call of a method: the model, the options that all methods share, and the clock.

    Attributes
    ----------
    draws : int or None
        How many were asked for. If None, a sampler starts with `least_draws` in each chain.
    chosen : bool
        Whether `var_names` were given, and so are all that is promised.
    precision : float
        Importance sampling aims at that many times less Monte Carlo error than the promise needs.
    part_of : Run or None
        The comparison that this belongs to, on which work that its methods share is kept.
    """

    model: pm.Model
    density: Density
    naming: Naming
    rng: np.random.Generator
    clock: Stopwatch
    draws: int | None
    var_names: tuple[str, ...]
    chosen: bool
    least_draws: int = 1000
    precision: float = 1.0
    part_of: "Run | None" = None

    @classmethod
    def of(
        cls,
        model: pm.Model | None,
        random_seed: Seed = None,
        draws: int | None = None,
        var_names: Names = None,
        density: Density | None = None,
    ) -> "Run":
        """From a user's arguments. Bad ones and impossible data are refused before any work."""
        clock, model, rng = Stopwatch(), resolve(model), generator(random_seed)
        draws = None if draws is None else whole_number("draws", draws, 1)
        density = density or density_of(model)
        shapes = {name: value.shape for name, value in density.quantities.items()}
        coords = {dim: tuple(values) for dim, values in model.coords.items() if values is not None}
        naming = Naming(shapes, dict(model.named_vars_to_dims), coords)
        names = _var_names(density, var_names)
        if var_names is None:
            left_out = {*hidden(model), PLACEHOLDER}
            names = tuple(name for name in names if name not in left_out)
        require_room(draws or DEFAULT_DRAWS, {name: naming.size(name) for name in names})
        return cls(
            model, with_start(density), naming, rng, clock, draws, names, var_names is not None
        )

    def seed(self) -> int:
        return int(self.rng.integers(2**63))

    def sizes(self) -> dict[str, int]:
        """Of all that a draw holds: the free variables and `var_names`."""
        names = (*self.var_names, *(v.name for v in self.density.variables))
        return {name: self.naming.size(name) for name in names}

    def columns(self, moment_counts: Array, names: Iterable[str] | None = None) -> Columns:
        """The promised columns of `names`, or of everything."""
        density, free = self.density, {v.name for v in self.density.variables}
        found = [(name, *density.columns[name]) for name in names or density.promised]
        sizes = [elements.size for _, _, elements in found]
        owners, elements = (
            np.repeat(np.arange(len(found)), sizes),
            np.concatenate([e for _, _, e in found]),
        )
        quantities = [Quantity.of(density, name) for name, _, _ in found]
        discrete = np.array([q.discrete or q.is_indicator for q in quantities])
        floor = np.array([q.floor for q in quantities])
        derived = np.array([name not in free for name, _, _ in found])
        unwanted = derived & self.chosen & [name not in self.var_names for name, _, _ in found]
        return Columns(
            lambda i: self.naming.label(found[owners[i]][0], elements[i]),
            np.where(unwanted, np.inf, floor)[owners],
            discrete[owners],
            np.where(
                unwanted[owners], 2, np.concatenate([moment_counts[part] for _, part, _ in found])
            ),
            derived[owners],
        )

    def posterior(
        self,
        moment_counts: Array | None,
        make_draws: Callable[[int, np.random.Generator], Draws],
        complete: Completion | None = None,
        **parts: Any,
    ) -> Posterior:
        """With no `moment_counts` it is an approximation, whose variables have every moment.

        Rare values are sought in the coordinates of `complete`, or else of the reduced density.
        """
        density, count, seed = self.density, self.draws or DEFAULT_DRAWS, self.seed()
        names = self.var_names if self.chosen else tuple(density.promised)
        if not parts.get("is_chain"):  # a sampler has seen to its own room
            require_room(count, self.sizes())

        def completion() -> Completion | None:
            return complete or (r.complete if (r := reduced_of(density)).is_marginal else None)

        if moment_counts is None:
            moment_counts, parts["is_approximate"] = np.full(density.promised_size, 2), True
        elif not parts.get("is_approximate"):
            parts["tilting"] = Tilted(completion, lambda: posterior.sample, seed)
        posterior = Posterior(
            self.model, density, self.naming, names, count, seed, moment_counts, make_draws, **parts
        )
        return posterior

    def finish(
        self,
        method: str,
        posterior: Posterior,
        checks: Sequence[Check],
        evidence: Evidence | None = None,
        gaussian: Gaussian | None = None,
        elbo: Array | None = None,
        values: Sequence[Array] | None = None,
    ) -> Fit:
        """The fit, with the checks that every one carries.

        `values` are draws of every free variable, if the posterior does not keep them all.
        """
        density, count = self.density, probe_count(self.density)
        is_open = posterior.solution is None and all(check.passed for check in checks)
        if is_open and doubtful_effects(density):
            checks = [*_effect_checks(posterior, values), *checks]
        values = posterior.make_draws(count, posterior.rng()).free if values is None else values
        points = density.free([evenly(x, count) for x in values])
        checks = [*cancellation_checks(density, points), *checks]
        agreement = density_check(compare_with_pymc(density, points), density.native)
        checks = Checks([*checks, existence_check(), agreement])
        if not checks.trusted:
            posterior = replace(posterior, doubt=checks.verdict, make_reference=None)
        self.clock.lap("check")
        return Fit(
            method,
            checks,
            dict(self.clock.seconds),
            self.var_names,
            posterior,
            evidence,
            gaussian,
            elbo,
        )


def _effect_checks(posterior: Posterior, values: Sequence[Array] | None) -> list[Check]:
    density = posterior.density
    draws = Draws.of(density, values) if values else posterior.make_draws(_FEW, posterior.rng())

    def draws_of(name: str) -> Array:
        return (posterior.sample if name in posterior.sample.values else draws).get(name)

    return effect_modes_checks(density, [evenly(x, _FEW) for x in draws.free], draws_of)


def _var_names(density: Density, wanted: Names) -> tuple[str, ...]:
    known, free = density.promised, {v.name for v in density.variables}
    if wanted is None:
        return tuple(n for n in known if n in free or density.quantities[n].size <= MAX_EXPANDED)
    names = tuple(dict.fromkeys([wanted] if isinstance(wanted, str) else wanted))
    unknown = [name for name in names if name not in known]
    if unknown or not names:
        raise InputError(
            f"var_names must name free variables or Deterministics ({', '.join(known)}); "
            f"got {unknown or 'none'}."
        )
    return names


def require_room(rows: int, sizes: Mapping[str, int]) -> None:
    """Refuse to store that many draws of quantities of these sizes, if they would not fit."""
    if rows * sum(sizes.values()) > MAX_STORED:
        raise TooLargeError(
            f"{rows:,} draws of {sum(sizes.values()):,} elements, mostly "
            f"{max(sizes, key=sizes.__getitem__)}, are past the limit of {MAX_STORED:,} stored "
            "numbers. Ask for fewer draws, or use pk.gibbs with var_names, which stores only those."
        )


def with_fallback[T](work: Callable[[Run], T], run: Run) -> T:
    """Do the work, and again on PyTensor's own function if our log density is not PyMC's."""
    run = replace(run, density=run.density.instead or run.density)
    try:
        try:
            with nodes_kept():
                return work(run)
        except (DiscreteVariableError, NotConjugateError, SlowMixingError, TooLargeError):
            raise  # these cast no doubt on our density
        except (ImproperPosteriorError, NotApplicableError):
            # The true cause may be our own density, or an error in the model's code.
            _compare_about_start(run.density)
            raise
    except MismatchError:
        return with_fallback(work, run)


@cached
def _compare_about_start(density: Density) -> None:
    compare_with_pymc(density, about_start(density, probe_count(density)))


def named_method(name: str, progressbar: bool, work: Callable[[Run], Fit], run: Run) -> Fit:
    """Run a method that the user asked for by name: show progress, and warn once if untrusted."""
    with progress(name, progressbar), older_objects_set_aside(name):
        fit = with_fallback(work, run)
    if not fit.trusted:
        warnings.warn(f"{name}: {fit.verdict}", UntrustedFitWarning, stacklevel=3)
    return fit
