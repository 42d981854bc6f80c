"""What Laplace and the variational methods share: a normal's marginals, and measuring the error."""

from collections.abc import Callable

import numpy as np

from pplkit.checks.accuracy import Errors, Moments, independent_noise, noise_check
from pplkit.checks.importance import (
    MAX_DIM,
    Component,
    Weighted,
    extended,
    importance_sample,
    normal_points,
)
from pplkit.checks.modes import modes_check, modes_of
from pplkit.checks.poles import without_poles
from pplkit.checks.survey import components, finite_moments, rounding_checks
from pplkit.checks.tails import existence_check
from pplkit.density.node import Array
from pplkit.density.peak import stretch
from pplkit.methods.posterior import Draws, Posterior, Stratified
from pplkit.methods.run import Run
from pplkit.results.checks import TOLERANCE, Check
from pplkit.results.fit import Evidence
from pplkit.results.laws import Law, mapped_normal, weighted_moments
from pplkit.structure.reduced import reduced_of

# The ESS aimed at first, and when the verdict is still in doubt after that.
_ESS_STEPS = (500, 1500, 6000, 40_000)
# Where draws are cheap, at least this many are taken, so that the errors reported are precise.
_PLENTY = 8192


def sample_size(run: Run) -> int:
    """How many draws stand behind marginals that have no formula."""
    return 2 ** int(np.clip(np.log2(4e6 / run.density.target.dim), 11, 15))


def coordinate_labels(run: Run) -> list[str]:
    """Names for the unconstrained coordinates, as PyMC gives them: "sigma_log__"."""
    labels = []
    for v in run.density.variables:
        name = run.model.rvs_to_values[run.model[v.name]].name
        if v.free.size == v.size:
            labels += [name + label[len(v.name) :] for label in run.naming.labels(v.name)]
        else:
            labels += [f"{name}[{i}]" for i in range(v.free.size)]
    return labels


def normal_posterior(
    run: Run, mean: Array, root: Array, response: Callable[[], Array | None] = lambda: None
) -> Posterior:
    """The normal with covariance root root' on the unconstrained scale, on the natural one."""
    density, count, seed = run.density, run.count(), run.seed()
    sd = root if root.ndim == 1 else np.linalg.norm(root, axis=1)
    by_name = {v.name: v for v in density.variables}

    def draws(z: Array) -> Draws:
        return Draws.of(density, density.natural(mean + stretch(root, z)))

    def law(name: str, sd: Array = sd) -> Law | None:
        variable = by_name.get(name)
        if variable is None or variable.bijection is None:
            return None
        part = density.target.slices[variable]
        return mapped_normal(mean[part], sd[part], variable.bijection)

    def corrected(name: str) -> Array | None:
        better = response()
        found = None if better is None else law(name, better)
        return found.moments()[1] if found else None

    return run.posterior(
        make_draws=lambda: draws(np.random.default_rng(seed).standard_normal((count, mean.size))),
        make_sample=lambda: draws(
            normal_points(sample_size(run), mean.size, np.random.default_rng(seed))
        ),
        make_law=law,
        linear_response=corrected,
    )


def watched_moments(posterior: Posterior) -> Moments:
    """The means and sds that a fit reports for the watched columns."""
    found = []
    for name, (_, elements) in posterior.density.columns.items():
        if law := posterior.make_law(name):
            found.append(np.array(law.moments())[:, elements])
        else:
            found.append(
                np.array(
                    weighted_moments(posterior.sample.get(name, elements), posterior.sample.weights)
                )
            )
    return Moments(*np.hstack(found))


def draws_check(run: Run, draws: Draws, names: list[str], moments: Array) -> Check:
    """Whether independent draws are enough for the means and sds of these quantities."""
    columns = run.columns(moments, names)
    values = np.hstack([draws.get(name, run.density.columns[name][1]) for name in names])
    weights = np.full(len(draws), 1 / len(draws)) if draws.weights is None else draws.weights
    return noise_check(independent_noise(values, weights, columns), columns, "take more draws")


def measured(
    run: Run, posterior: Posterior, own: Component, remedy: Callable[[Errors], str]
) -> tuple[list[Check], Weighted | None]:
    """An approximation's checks, by importance sampling from it and from every mode found.

    `own` is the approximation on all the free coordinates. The weighted sample is returned too,
    if it can be relied on.
    """
    density, reduced = run.density, reduced_of(run.density)
    target, other = reduced.target, "use pk.fit, or compare with pk.gibbs or pk.nuts"

    def unmeasured(why: str) -> list[Check]:
        return [Check("mean error", None, np.nan, TOLERANCE, f"{why} to measure the error", other)]

    if target.dim > MAX_DIM:
        return [*unmeasured(f"{target.dim:,} coordinates are too many"), existence_check()], None
    if not reduced.is_marginal:
        return [*unmeasured("the discrete variables are too entangled"), existence_check()], None
    modes, own = modes_of(density, target), own.marginal(reduced.kept)
    start = components(target, modes)
    if not any(np.abs((c.mean - own.mean) / c.sd).max(initial=0) < 0.2 for c in start):
        start.append(own)
    sample, fitted = importance_sample(target, start, run.rng), watched_moments(posterior)
    columns = run.columns(without_poles(density, finite_moments(density), posterior.sample.free))
    width = columns.moments.size
    for ess in _ESS_STEPS if sample.ess else ():
        sample = extended(target, sample, ess, run.rng, width)
        values = density.watched_values(reduced.complete(sample.points, Stratified(run.rng)))
        errors = Errors.of(fitted, Moments.weighted(values, sample.weights), columns)
        if not errors.undecided and (
            len(values) >= _PLENTY or ess >= 6000 or target.work + 30 * width > 1e4
        ):
            break
    weights = sample.checks(other, None) + rounding_checks(reduced, sample)
    reliable = all(check.passed for check in weights)
    hopeless = not sample.ess or (sample.ess < 30 and (columns.moments == 2).all())
    accuracy = (
        unmeasured("the posterior is too far from normal")
        if hopeless
        else errors.checks(remedy(errors))
    )
    inside = own.mean + stretch(own.root, run.rng.standard_normal((1000, target.dim)))
    elsewhere = modes_check(target, modes, inside, "use pk.fit, which weighs every mode")
    checks = [elsewhere, *accuracy] if elsewhere.passed is False else [*accuracy, elsewhere]
    return [*checks, *weights, existence_check()], sample if reliable else None


def measured_evidence(value: float, method: str, sample: Weighted | None) -> Evidence:
    """An approximate log evidence, with its distance from the importance estimate as its error."""
    if sample is None:
        return Evidence(value, np.inf, method)
    return Evidence(
        value, float(np.hypot(value - sample.evidence.value, sample.evidence.error)), method
    )
