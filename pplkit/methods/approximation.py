"""What Laplace and the variational methods share: a normal's marginals, and measuring the error."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from pplkit.cache import cached
from pplkit.checks.accuracy import (
    Columns,
    Errors,
    Moments,
    not_measured,
)
from pplkit.checks.modes import modes_check
from pplkit.checks.verdict import ENDS, TOLERANCE, Check
from pplkit.checks.weights import weight_checks
from pplkit.density.model import Density
from pplkit.errors import NotApplicableError
from pplkit.geometry.bulk import laplace_mixture
from pplkit.geometry.modes import modes_of
from pplkit.geometry.poles import without_poles
from pplkit.geometry.tails import count_moments
from pplkit.graph.node import const
from pplkit.methods.bridge import bridge
from pplkit.methods.nuts import run_nuts
from pplkit.methods.run import Run
from pplkit.methods.split import run_split
from pplkit.methods.weighing import MAX_WEIGHED, draws_are_cheap, importance_sample
from pplkit.numerics.arrays import Array, affordable
from pplkit.numerics.laws import Law, mapped_normal
from pplkit.numerics.normal import Normal, even_points
from pplkit.numerics.proposal import Proposal, Weighted
from pplkit.numerics.stratified import Stratified
from pplkit.results.draws import Draws
from pplkit.results.estimates import hides_rare_values
from pplkit.results.fit import Evidence, Fit
from pplkit.results.posterior import Posterior
from pplkit.results.quantity import Quantity
from pplkit.structure.recentre import Recentred
from pplkit.structure.reduced import reduced_of

# The ESS aimed at first. Where draws are cheap, at least `_PLENTY` are taken.
_FIRST_ESS, _PLENTY = 500, 8192
# With a lower ESS than this, not even the size of the error can be told.
_HOPELESS = 30
# The approximation joins the proposal unless its mean is within this many sds of a mode.
_AT_A_MODE = 0.2
# Draws from the approximation that show which modes it reaches.
_VISITORS = 1000
# The numbers that may stand behind marginals with no formula, and the fewest and most draws.
_ROOM, _DRAWS = 4e6, (2**11, 2**15)
_ELSEWHERE = "use pk.fit, or compare with pk.gibbs or pk.nuts"


def sample_size(run: Run) -> int:
    """How many draws stand behind marginals that have no formula."""
    return 2 ** int(np.log2(affordable(_ROOM, run.density.target.dim, *_DRAWS)))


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


def by_name_only(
    density: Density, law: Callable[[str], Law | None]
) -> Callable[[Quantity], Law | None]:
    """For a method that has laws only for what the model names."""
    return lambda q: law(q.name) if q.is_named(density) else None


def normal_posterior(
    run: Run, normal: Normal, response: Callable[[], Array | None] = lambda: None
) -> Posterior:
    """A normal on the unconstrained scale, carried to the natural one."""
    density, seed, mean = run.density, run.seed(), normal.mean
    by_name = {v.name: v for v in density.variables}

    def draws(z: Array) -> Draws:
        return Draws.at(density, normal.at(z))

    def law(name: str, sd: Array = normal.sd) -> Law | None:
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
        None,
        lambda count, rng: draws(rng.standard_normal((count, mean.size))),
        make_sample=cache(
            lambda: draws(even_points(sample_size(run), mean.size, np.random.default_rng(seed)))
        ),
        make_law=by_name_only(density, law),
        linear_response=corrected,
    )


def reported_moments(posterior: Posterior) -> Moments:
    """What a fit reports for the promised columns, before anything is refined."""
    found = []
    for name, (_, elements) in posterior.density.columns.items():
        law, sample = posterior.make_law(Quantity.of(posterior.density, name)), posterior.sample
        if law is None or law.family == "draws":
            found.append(Moments.weighted(sample.get(name, elements), sample.weights).rows)
        else:
            ends = law.ppf(np.repeat(ENDS, elements.size), np.tile(elements, 2)).reshape(2, -1)
            found.append(np.vstack([law.moments_of(elements), ends]))
    rows = np.hstack(found)
    return Moments(rows[0], rows[1], rows[2:])


def error_checks(
    run: Run, posterior: Posterior, own: Normal, remedy: Callable[[Errors], str]
) -> tuple[Posterior, list[Check], Evidence | None]:
    """An approximation with its reference, its checks, and the true evidence if they give it.

    Its error is measured by importance sampling from it and from every mode found, or by chains
    in a hierarchy that is beyond that. `own` is the approximation on all the free coordinates.
    """
    density, reduced = run.density, reduced_of(run.density)
    target = reduced.target
    if target.dim > MAX_WEIGHED and not isinstance(target, Recentred):
        return posterior, [_unmeasured(f"{target.dim:,} coordinates are too many")], None
    if not reduced.is_marginal:
        return posterior, [_unmeasured("the discrete variables are too entangled")], None
    modes, own = modes_of(target, density), own.marginal(reduced.kept)
    fitted = reported_moments(posterior)
    columns = run.columns(without_poles(density, count_moments(density), posterior.sample.free))

    def audit(reference: Moments) -> list[Check]:
        errors = Errors.of(fitted, reference, columns)
        return errors.checks(remedy(errors))

    has_chains = isinstance(target, Recentred)
    weighs = reduced.suits_weights or not has_chains
    found = _by_weights(run, own, columns, audit) if weighs else None
    if has_chains and not (found and found.is_decisive):
        found = _by_chains(run, audit) or found
    found = found or _Measured([_unmeasured("the chains mix too poorly")], [], None, None)
    accuracy = [*found.accuracy, *_rare_value_checks(found.draws, fitted, columns)]
    visitors = run.rng.standard_normal((_VISITORS if len(modes.peaks) > 1 else 1, target.dim))
    inside = target.from_model(own.at(visitors))
    elsewhere = modes_check(target, modes, inside, "use pk.fit, which weighs every mode")
    checks = [elsewhere, *accuracy] if elsewhere.passed is False else [*accuracy, elsewhere]
    checks += found.reliability
    reference = found.draws if all(check.passed for check in checks) else None
    return posterior.vouched_by(reference), checks, found.evidence


def _rare_value_checks(draws: Draws | None, fitted: Moments, columns: Columns) -> list[Check]:
    """One that is not passed, if a Deterministic turns large where no draw would show it."""
    if draws is None:
        return []
    for name, (node, _) in draws.density.promised.items():
        part = draws.density.columns[name][0]
        hidden = hides_rare_values(draws, node, Moments(fitted.mean[part], fitted.sd[part]))
        if (hidden := np.flatnonzero(hidden & (columns.floor[part] == 0))).size:
            message = f"{columns.label(part.start + hidden[0])} hangs on an event too rare to draw"
            return [Check("rare values", None, np.nan, TOLERANCE, message, "use pk.fit")]
    return []


class _Measured(NamedTuple):
    """Checks of an approximation, and of the reference that it was measured against."""

    accuracy: list[Check]
    reliability: list[Check]
    evidence: Evidence | None
    draws: Draws | None

    @property
    def is_decisive(self) -> bool:
        is_clear = all(check.passed or check.growth == 1 for check in self.accuracy)
        return is_clear and all(check.passed for check in self.reliability)


def _unmeasured(why: str) -> Check:
    return not_measured(f"{why} to measure the error", _ELSEWHERE)


def _by_weights(
    run: Run, own: Normal, columns: Columns, audit: Callable[[Moments], list[Check]]
) -> _Measured:
    density, reduced = run.density, reduced_of(run.density)
    target, width = reduced.target, columns.moment_counts.size
    normals, shares = laplace_mixture(target, modes_of(target, density))
    is_new = not any((np.abs(n.mean - own.mean) < _AT_A_MODE * n.sd).all() for n in normals)
    if is_new and not isinstance(target, Recentred):  # in whose coordinates it is no normal
        normals, shares = [*normals, own], [*shares, 1.0]

    draws = None

    def judge(sample: Weighted) -> list[Check]:
        if not sample.ess or (sample.ess < _HOPELESS and (columns.moment_counts == 2).all()):
            return [_unmeasured("the posterior is too far from normal")]
        nonlocal draws
        values = reduced.complete(sample.points, Stratified(run.rng))
        draws = Draws.weighted(density, values, sample.weights)
        return audit(Moments.of_table(draws.promised(), draws.weights))

    least = _PLENTY * draws_are_cheap(target, width)
    sample, accuracy = importance_sample(
        target, Proposal(normals, shares), run.rng, judge, _FIRST_ESS, least, width
    )
    weights = weight_checks(sample, reduced, _ELSEWHERE, failure=None)
    is_reliable = all(check.passed for check in weights)
    evidence = Evidence(*sample.log_mass, "importance sampling") if is_reliable else None
    return _Measured(accuracy, weights, evidence, draws)


def _by_chains(run: Run, audit: Callable[[Moments], list[Check]]) -> _Measured | None:
    """None if no sampler is trusted. Its draws are doubled while the verdict is too close."""
    if (found := _chains(run.part_of or run, run.density)) is None:
        return None
    fit, evidence = found
    sample: Draws | None = fit.source.sample
    while sample:
        draws, accuracy = sample, audit(_moments(sample))
        is_close = any(not check.passed and check.growth > 1 for check in accuracy)
        sample = fit.source.larger(sample, np.ones(1), const(0)) if is_close else None
    reliability = [fit.checks[name] for name in ("R-hat", "ESS", "divergences")]
    return _Measured(accuracy, reliability, evidence, draws)


@cached
def _moments(draws: Draws) -> Moments:
    return Moments.of_table(draws.promised(), None, draws.batch)


@cached
def _chains(call: Run, density: Density) -> tuple[Fit, Evidence | None] | None:
    """One run, with its evidence, serves every approximation in a comparison."""
    samplers: list[Callable[[Run], Fit]] = [run_split, run_nuts]
    if reduced_of(density).is_dear:
        samplers.insert(1, partial(run_nuts, as_written=True))
    for sampler in samplers:
        with suppress(NotApplicableError):
            run = Run.of(call.model, call.rng, density=density)
            if (fit := sampler(run)).trusted:
                with suppress(NotApplicableError):
                    return fit, bridge(fit.source.sample, run.rng)
                return fit, None
    return None


def approximate_evidence(value: float, method: str, reference: Evidence | None) -> Evidence:
    """An approximate log evidence, with its distance from an accurate one as its error."""
    if reference is None:
        return Evidence(value, np.inf, method)
    return Evidence(value, float(np.hypot(value - reference.value, reference.error)), method)
