"""Marginal likelihoods from any fit, and Bayes factors."""

from dataclasses import dataclass, replace

import numpy as np

from pplkit.density.family import Mass
from pplkit.density.model import Density
from pplkit.density.prior import cut_by_transform, improper, mass
from pplkit.errors import ImproperPosteriorError, InputError, NotApplicableError
from pplkit.methods.bridge import bridge
from pplkit.methods.registry import METHODS
from pplkit.methods.run import Run, Seed, generator
from pplkit.results.fit import Evidence, Fit, NoTrustedFitError
from pplkit.workflow.fit import run_fit

# A refit for its evidence aims at this many times less Monte Carlo error than usual.
_PRECISION = 2
# A custom likelihood is taken at its word.
_NOT_ONE = Mass.FINITE, Mass.INFINITE
_OVERFLOW = 700  # the log of about the largest float


@dataclass(frozen=True)
class BayesFactor:
    """How many times more probable the data are under the first model than under the second.

    Attributes
    ----------
    value, log_value : float
    error : float
        The error of `log_value`, which is also the relative error of `value`.
    evidence : tuple of Evidence
    """

    log_value: float
    error: float
    evidence: tuple[Evidence, Evidence]

    @property
    def value(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_value))

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        size = abs(self.log_value)
        times = f"{np.exp(size):.4g}" if size < _OVERFLOW else f"10^{size / np.log(10):.0f}"
        winner = "first" if self.log_value >= 0 else "second"
        return (
            f"Bayes factor {self.value:.4g} (log {self.log_value:.4f} ± {self.error:.1g}): the "
            f"data are {times} times as probable under the {winner} model"
        )


def evidence(fit: Fit, *, random_seed: Seed = 0) -> Evidence:
    """The log marginal likelihood of a fit's model, with its error.

    An exact or importance-sampled fit has it already. From MCMC draws it is found by bridge
    sampling. An approximation's own figure is biased, so its model is passed to `fit` first.

    Parameters
    ----------
    fit : Fit
    random_seed : int or Generator, optional

    Returns
    -------
    Evidence

    Raises
    ------
    NotApplicableError
        If no reliable estimate can be had from this fit.

    References
    ----------
    Meng and Wong (1996). Simulating ratios of normalizing constants via a simple identity.
    Frühwirth-Schnatter (2004). Estimating marginal likelihoods for mixture and Markov switching
    models using bridge sampling techniques.
    """
    if not isinstance(fit, Fit):
        raise InputError(
            f"Expected a Fit; got a {type(fit).__name__}. Call pk.fit on the model first."
        )
    source = fit.source
    if fit.method in METHODS and METHODS[fit.method].approximate:
        run = Run.of(source.model, random_seed, density=source.density)
        fit = run_fit(replace(run, precision=_PRECISION))
    if not fit.trusted:
        raise NotApplicableError(
            f"The evidence needs a trusted fit, and this {fit.method} fit is {fit.verdict}."
        )
    return fit.evidence or bridge(fit.source.sample, generator(random_seed))


def bayes_factor(a: Fit, b: Fit, *, random_seed: Seed = 0) -> BayesFactor:
    """The Bayes factor for the model of `a` against that of `b`.

    Parameters
    ----------
    a, b : Fit
        Fits, by any methods, of two models with proper priors to the same data.
    random_seed : int or Generator, optional

    Returns
    -------
    BayesFactor

    Raises
    ------
    InputError
        If a prior is improper or of unknown mass, or the data differ.

    References
    ----------
    Kass and Raftery (1995). Bayes factors.
    """
    rng = generator(random_seed)
    for fit in (a, b):
        if not isinstance(fit, Fit):
            raise InputError(
                f"Expected a Fit; got a {type(fit).__name__}. Call pk.fit on each model first."
            )
        _require_proper(fit.source.density)
    _require_same_data(a.source.density, b.source.density)
    first, second = (_normalised(fit, rng) for fit in (a, b))
    return BayesFactor(
        first.value - second.value, float(np.hypot(first.error, second.error)), (first, second)
    )


def _require_proper(density: Density) -> None:
    if flat := improper(density):
        raise InputError(
            f"{flat[0].name} has an improper prior, which makes the evidence arbitrary. Give it a "
            "proper one."
        )
    if lacking := [rv.name for rv in density.observed if mass(density, rv) in _NOT_ONE]:
        raise InputError(
            f"PyMC leaves a constant out of the likelihood of {lacking[0]}, which makes the "
            "evidence arbitrary. State it as an MvNormal."
        )
    if potentials := [term.name for term in density.terms if term.rv is None]:
        raise InputError(
            f"The Potential {potentials[0]} may make the prior improper or unnormalised, and the "
            "evidence arbitrary. State it as a distribution, such as pm.Truncated or pm.CustomDist."
        )


def _require_same_data(a: Density, b: Density) -> None:
    """Names and order do not matter, but a probability cannot be compared with a density."""

    def seen(density: Density, kind: bool) -> np.ndarray:
        found = (
            np.ravel(np.atleast_1d(value)[: density.seen.get(rv)])
            for rv, value in density.observed.items()
            if rv.dtype.startswith("float") == kind
        )
        return np.sort(np.concatenate([np.empty(0), *found]))

    if not all(np.array_equal(seen(a, kind), seen(b, kind)) for kind in (True, False)):
        names = [", ".join(rv.name for rv in density.observed) or "nothing" for density in (a, b)]
        raise InputError(
            f"The fits are to different data ({names[0]} and {names[1]}), or one treats them as "
            "discrete and the other as continuous. A Bayes factor needs the same observations."
        )


def _normalised(fit: Fit, rng: np.random.Generator) -> Evidence:
    """The evidence, divided by the prior's own mass where that may not be 1.

    A transform such as ordering cuts it, and some families leave out their constant.
    """
    found, density = evidence(fit, random_seed=rng), fit.source.density
    unnormalised = cut_by_transform(density)
    unnormalised += [v for v in density.variables if mass(density, v.rv) is not Mass.ONE]
    if not unnormalised:
        return found
    prior = Density(density.graphs, density.data, dict.fromkeys(density.observed, 0))
    try:
        total = evidence(run_fit(Run.of(fit.source.model, rng, density=prior)), random_seed=rng)
    except (ImproperPosteriorError, NotApplicableError, NoTrustedFitError) as error:
        raise InputError(
            f"The prior of {unnormalised[0].name} may lack its constant, and its mass could not be "
            "measured, so the evidence is arbitrary. State it with a normalised distribution."
        ) from error
    return Evidence(
        found.value - total.value, float(np.hypot(found.error, total.error)), found.method
    )
