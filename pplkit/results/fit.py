"""The result of every fitting method."""

import html
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pplkit.checks.verdict import Checks
from pplkit.density.interface import MAX_DENSE
from pplkit.density.model import PLACEHOLDER
from pplkit.errors import InputError, PplkitError, TooLargeError
from pplkit.numerics.arrays import Array
from pplkit.numerics.normal import Normal
from pplkit.results.marginal import ROWS_SHOWN, Marginal
from pplkit.results.naming import Naming
from pplkit.results.posterior import Posterior


def _workflow(module: str) -> Any:
    """The one import that points up: a fit's own methods call on the work that builds on fits."""
    return import_module(f"pplkit.workflow.{module}")


class UnknownVariableError(InputError, KeyError):
    """The fit has no variable of that name."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


@dataclass(frozen=True)
class Evidence:
    """A log marginal likelihood, its error (infinite if unknown), and how it was obtained."""

    value: float
    error: float
    method: str

    def __str__(self) -> str:
        error = (
            ""
            if self.error == 0
            else f" ± {self.error:.1g}"
            if self.error < np.inf
            else ", error unknown"
        )
        return f"{self.value:.6f}{error} ({self.method})"


@dataclass(frozen=True)
class Attempt:
    """One route that `pplkit.fit` tried, and what came of it."""

    method: str
    outcome: str
    seconds: float


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A normal approximation on the scale of its fit.

    Attributes
    ----------
    labels : list of str
    mean, sd : ndarray
    cov, precision : ndarray
        Where the natural scale has constraints, as a simplex does, `cov` is singular and
        `precision` is its pseudo-inverse.
    scale : {"unconstrained", "natural"}
    mass_outside : float
        The mass on values that the model rules out; measured only on the natural scale.
    linear_response_sd : ndarray or None
        For mean-field ADVI, the sds corrected for the correlations that it ignores.
    """

    labels: list[str]
    scale: str
    _normal: Normal = field(repr=False)
    mass_outside: float = 0.0
    _response: Callable[[], Array | None] | None = field(default=None, repr=False)
    _whole: Callable[[], Normal] | None = field(default=None, repr=False)  # if that lacks matrices

    @property
    def mean(self) -> Array:
        view = self._normal.mean.view()
        view.flags.writeable = False
        return view

    @property
    def sd(self) -> Array:
        return self._normal.sd.copy()

    @property
    def root(self) -> Array:
        """A matrix whose product with its transpose is `cov`."""
        return self._with_matrices().full_root.copy()

    @property
    def compact_root(self) -> Array:
        """`root`; or `sd`, if the coordinates are independent or too many for matrices."""
        return self.sd if self._normal.dim > MAX_DENSE else self._with_matrices().root.copy()

    @property
    def cov(self) -> Array:
        return self._with_matrices().cov

    @property
    def precision(self) -> Array:
        return self._with_matrices().precision

    def _with_matrices(self) -> Normal:
        if self._normal.is_diagonal and self._normal.dim > MAX_DENSE:
            raise TooLargeError(f"This matrix would be {self._normal.dim:,} wide: use .sd.")
        return self._whole() if self._whole else self._normal

    def __repr__(self) -> str:
        return (
            f"Gaussian(labels={self.labels!r}, mean={self.mean!r}, scale={self.scale!r}, "
            f"mass_outside={self.mass_outside!r})"
        )

    @cached_property
    def linear_response_sd(self) -> Array | None:
        return self._response() if self._response else None


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A posterior, and the verdict on it. ``fit[name]`` is a variable's `Marginal`.

    Attributes
    ----------
    method : str
        The method that answered.
    trusted : bool
        Whether every mean is within 0.1 posterior sd, every sd within 10%, and the 5% and 95%
        quantiles within 0.2 sd.
    verdict : str
        The same in words, with the remedy if there is need of one.
    checks : Checks
    seconds : dict
        Wall time spent to "compile", "run" and "check".
    idata : xarray.DataTree
        Equally weighted draws for ArviZ, with the verdict in its attributes.
    log_evidence : float or None
    evidence : Evidence or None
        The same with its error and how it was obtained.
    gaussian : Gaussian or None
        For Laplace, nested or not, and ADVI.
    elbo : ndarray or None
        For variational fits, by iteration.
    attempts : tuple of Attempt
        What `pplkit.fit` tried.
    var_names : tuple of str
        The variables in `idata` and `summary`.
    """

    method: str
    checks: Checks
    seconds: Mapping[str, float]
    var_names: tuple[str, ...]
    source: Posterior  # makes the marginals and the draws when they are first asked for
    evidence: Evidence | None = None
    gaussian: Gaussian | None = None
    elbo: Array | None = None
    attempts: tuple[Attempt, ...] = ()

    @property
    def naming(self) -> Naming:
        return self.source.naming

    @property
    def trusted(self) -> bool:
        return self.checks.trusted

    @property
    def verdict(self) -> str:
        return self.checks.verdict

    @property
    def log_evidence(self) -> float | None:
        return self.evidence.value if self.evidence else None

    def __getitem__(self, name: str) -> Marginal:
        variable = str(name).partition("[")[0]
        if (
            name not in self
            and variable in self
            and name in (labels := self.naming.labels(variable))
        ):
            return self[variable].ravel()[labels.index(name)]
        if name not in self:
            known = ", ".join(self.source.names)
            raise UnknownVariableError(f"This fit has no variable {name!r}. It has: {known}.")
        return self.source.marginal(name)

    def __contains__(self, name: object) -> bool:
        return name in self.source.names

    def __reduce__(self) -> Any:
        return _workflow("storage").pickled(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write ArviZ's netCDF, which `load` reopens. Only a whole file replaces an old one."""
        return _workflow("storage").save(self, path)

    def plot(self, var_names: Sequence[str] | str | None = None) -> Any:
        """A matplotlib figure: priors against posteriors, and forest plots for groups."""
        return _workflow("results").plot(self, var_names)

    def report(self, path: str | os.PathLike[str], title: str = "Results") -> Path:
        """Write one page for a colleague, as self-contained HTML or, for ".md", as Markdown.

        It has the model, the verdict, the summary, the plots, a predictive check and the
        sensitivity to the prior. Returns the path.
        """
        return _workflow("results").report(self, path, title)

    def __iter__(self) -> Iterator[str]:
        return iter(self.var_names)

    @cached_property
    def idata(self) -> Any:
        tree = self.source.idata(self.var_names or (PLACEHOLDER,))
        attributes: dict[str, Any] = {
            "pplkit_method": self.method,
            "pplkit_trusted": int(self.trusted),  # netCDF has no booleans or dicts
            "pplkit_verdict": self.verdict,
            "pplkit_checks": self.checks.table().reset_index().to_json(orient="records"),
        }
        if self.evidence:
            attributes["pplkit_log_evidence"] = self.evidence.value
            attributes["pplkit_log_evidence_error"] = self.evidence.error
            attributes["pplkit_log_evidence_method"] = self.evidence.method
        tree.attrs.update(attributes)
        tree["posterior"].attrs.update(attributes)
        return tree

    def summary(self, var_names: Sequence[str] | str | None = None) -> pd.DataFrame:
        """The mean, sd and 5%, 50% and 95% quantiles of every element.

        A mean and sd that hang on a tail too long to measure are NaN.
        """
        return self.summary_of([var_names] if isinstance(var_names, str) else var_names)

    def summary_of(self, names: Sequence[str] | None, most: int | None = None) -> pd.DataFrame:
        """The first `most` rows of the summary, without the work of the others."""
        frames = []
        for name in self.var_names if names is None else names:
            table = self[name].ravel()[:most].summary()
            table.index = pd.Index(self.naming.labels(name)[:most])
            if (corrected := self.source.linear_response(name)) is not None:
                table.insert(2, "sd_linear_response", corrected[:most])
            frames.append(table)
            if most is not None and (most := most - len(table)) <= 0:
                break
        return pd.concat(frames) if frames else pd.DataFrame()

    def _notes(self, rows: int) -> list[str]:
        shown = self.var_names[:ROWS_SHOWN]
        notes = [f"{name} ~ {self[name].describe()}" for name in shown if self[name].parameters]
        hidden = sum(map(self.naming.size, self.var_names)) - rows
        notes += [f"and {hidden:,} more rows in summary()"] * (hidden > 0)
        notes += [f"log evidence {self.evidence}"] * bool(self.evidence)
        notes += [
            f"passed over {a.method}: {a.outcome.removesuffix(' Use pk.fit.')}"
            for a in self.attempts[:-1]
        ]
        return [*notes, f"{self.method}, {sum(self.seconds.values()):.2g} s"]

    def text(self, rows: int = ROWS_SHOWN) -> str:
        """The verdict, the first rows of the summary, and how they were obtained."""
        table = self.summary_of(None, rows).to_string(float_format="{:.5g}".format)
        return "\n".join([self.verdict, *[table] * bool(self.var_names), *self._notes(rows)])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        colour = "#1a7f37" if self.trusted else "#cf222e"
        table = self.summary_of(None, ROWS_SHOWN).to_html(float_format="{:.5g}".format)
        return (
            f'<p style="color:{colour}"><strong>{html.escape(self.verdict)}</strong></p>{table}'
            f"<p>{'<br>'.join(map(html.escape, self._notes(ROWS_SHOWN)))}</p>"
            f"<details><summary>Checks</summary>{self.checks._repr_html_()}</details>"
        )


class NoTrustedFitError(PplkitError):
    """No method passed its checks.

    Attributes
    ----------
    best : Fit or None
        The attempt that came closest, if any method ran to the end.
    attempts : tuple of Attempt
        What was tried, and why it was passed over.
    """

    def __init__(
        self, message: str, best: Fit | None = None, attempts: tuple[Attempt, ...] = ()
    ) -> None:
        super().__init__(message)
        self.best, self.attempts = best, attempts
