"""What every fitting method does first and last."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pymc as pm

from pplkit.checks.accuracy import LABEL_SD, Columns
from pplkit.clock import Stopwatch, progress
from pplkit.density.model import Density, density_of, resolve
from pplkit.density.node import Array
from pplkit.errors import InputError, TooLargeError, UntrustedFitWarning
from pplkit.methods.posterior import Posterior
from pplkit.results.checks import Check, Checks
from pplkit.results.fit import Evidence, Fit, Gaussian
from pplkit.results.naming import Naming

type Seed = int | np.random.Generator | np.random.RandomState | Sequence[int] | None
type Names = Sequence[str] | str | None

DEFAULT_DRAWS = 4000
# The most numbers that a fit stores as draws: 4 GB.
MAX_STORED = 500_000_000
# A Deterministic with more elements than this is left out of `idata` unless it is asked for.
MAX_EXPANDED = 2000
# A discrete variable with more elements than this is a vector of labels.
_FEW_LABELS = 8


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


class Run:
    """One call of a method: the model, the options that all methods share, and the clock."""

    def __init__(
        self,
        model: pm.Model | None,
        random_seed: Seed = None,
        draws: int | None = None,
        var_names: Names = None,
        density: Density | None = None,
    ) -> None:
        self.clock = Stopwatch()
        self.model = resolve(model)
        self.rng = generator(random_seed)
        self.draws = None if draws is None else whole_number("draws", draws, 1)
        self.density = density = density or density_of(self.model)
        shapes = {name: value.shape for name, value in density.quantities.items()}
        coords = {
            dim: tuple(values) for dim, values in self.model.coords.items() if values is not None
        }
        self.naming = Naming(shapes, dict(self.model.named_vars_to_dims), coords)
        self.least_draws = 1000  # what a sampler starts with, in each chain, if `draws` is None
        self._free = {v.name for v in density.variables}
        self.chosen = var_names is not None
        self.var_names = self._var_names(var_names)
        self.require_room(self.draws or DEFAULT_DRAWS, self.var_names)
        _ = density.start  # refuses impossible data before any work is done

    def _var_names(self, wanted: Names) -> tuple[str, ...]:
        known = self.density.watch
        if wanted is None:
            return tuple(
                name
                for name in known
                if name in self._free or self.naming.size(name) <= MAX_EXPANDED
            )
        names = tuple(dict.fromkeys([wanted] if isinstance(wanted, str) else wanted))
        unknown = [name for name in names if name not in known]
        if unknown or not names:
            raise InputError(
                f"var_names must name free variables or Deterministics ({', '.join(known)}); "
                f"got {unknown or 'none'}."
            )
        return names

    def seed(self) -> int:
        return int(self.rng.integers(2**63))

    def count(self) -> int:
        """How many independent draws to put in `idata`."""
        count = self.draws or DEFAULT_DRAWS
        self.require_room(count, [*self.var_names, *(v.name for v in self.density.variables)])
        return count

    def require_room(self, rows: int, names: Iterable[str]) -> None:
        sizes = {name: self.naming.size(name) for name in names}
        if rows * sum(sizes.values()) > MAX_STORED:
            raise TooLargeError(
                f"{rows:,} draws of {sum(sizes.values()):,} elements, mostly "
                f"{max(sizes, key=sizes.__getitem__)}, "
                f"are past the limit of {MAX_STORED:,} stored numbers. Ask for fewer draws, or use "
                "pk.gibbs with var_names, which stores only those."
            )

    def columns(self, moments: Array, names: Iterable[str] | None = None) -> Columns:
        """The watched columns of `names`, or of everything."""
        density = self.density
        found = [(name, *density.columns[name]) for name in names or density.watch]
        sizes = [elements.size for _, _, elements in found]
        owners, elements = (
            np.repeat(np.arange(len(found)), sizes),
            np.concatenate([e for _, _, e in found]),
        )
        indicator = np.array([density.is_indicator(name) for name, _, _ in found])
        discrete = indicator | [
            not density.dtypes[name].startswith("float") for name, _, _ in found
        ]
        floor = np.where(indicator | (discrete & (np.array(sizes) > _FEW_LABELS)), LABEL_SD, 0.0)
        derived = np.array([name not in self._free for name, _, _ in found])
        unwanted = derived & self.chosen & [name not in self.var_names for name, _, _ in found]
        return Columns(
            lambda i: self.naming.label(found[owners[i]][0], elements[i]),
            np.where(unwanted, np.inf, floor)[owners],
            discrete[owners],
            np.where(unwanted[owners], 2, np.concatenate([moments[part] for _, part, _ in found])),
            derived[owners],
        )

    def posterior(self, moments: Array | None = None, **parts: Any) -> Posterior:
        names = self.var_names if self.chosen else tuple(self.density.watch)
        if moments is None:
            moments = np.full(sum(size for _, size in self.density.watch.values()), 2)
        return Posterior(self.model, self.density, self.naming, names, moments, **parts)

    def finish(
        self,
        method: str,
        posterior: Posterior,
        checks: Iterable[Check],
        evidence: Evidence | None = None,
        gaussian: Gaussian | None = None,
        elbo: Array | None = None,
    ) -> Fit:
        self.clock.lap("check")
        seconds = dict(self.clock.seconds)
        return Fit(
            method,
            Checks(checks),
            seconds,
            self.var_names,
            self.naming,
            posterior,
            evidence,
            gaussian,
            elbo,
        )


def named_method(name: str, progressbar: bool, work: Callable[[], Fit]) -> Fit:
    """Run a method that the user asked for by name: show progress, and warn once if untrusted."""
    with progress(name, progressbar):
        fit = work()
    if not fit.trusted:
        warnings.warn(f"{name}: {fit.verdict}", UntrustedFitWarning, stacklevel=3)
    return fit
