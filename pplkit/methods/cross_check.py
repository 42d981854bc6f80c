"""Measure MCMC draws of a hierarchy's scales against importance sampling of them alone.

Chains can agree while all keep out of a funnel's neck, which the collapsed density lacks.
"""

from collections.abc import Sequence

import numpy as np

from pplkit.cache import cached
from pplkit.checks.accuracy import Columns, Errors, Moments, cross_check
from pplkit.checks.verdict import Check
from pplkit.checks.weights import weight_checks
from pplkit.density.model import Density
from pplkit.geometry.bulk import laplace_mixture
from pplkit.geometry.modes import modes_of
from pplkit.graph.evaluators.program import Program
from pplkit.methods.weighing import importance_sample
from pplkit.numerics.arrays import Array, weighted_moments
from pplkit.numerics.proposal import Proposal
from pplkit.structure.reduced import Reduced, reduced_of

# With more scales than this, importance sampling is no better a witness than the chains.
_MAX_SCALES = 20


def cross_checks(density: Density, values: Sequence[Array], columns: Columns) -> list[Check]:
    """One check, or none if there is nothing reliable to measure against."""
    reduced = reduced_of(density)
    scales = reduced.target.variables
    if not reduced.collapsed or not 0 < reduced.target.dim <= _MAX_SCALES:
        return []
    if (columns.moment_counts < 2).any() or (reference := _weighed_scales(reduced)) is None:
        return []
    chosen = np.r_[tuple(density.columns[v.name][0] for v in scales)]
    kept = [x for v, x in zip(density.variables, values, strict=True) if v in scales]
    found = Moments(*weighted_moments(np.hstack(kept), None))
    return [cross_check(Errors.of(found, reference, columns.subset(chosen)))]


@cached
def _weighed_scales(reduced: Reduced) -> Moments | None:
    target = reduced.target
    if not (modes := modes_of(target, reduced.density)).peaks:
        return None
    sample, checks = importance_sample(
        target,
        Proposal(*laplace_mixture(target, modes)),
        np.random.default_rng(0),
        lambda sample: weight_checks(sample, reduced, ""),
    )
    if not all(check.passed for check in checks):
        return None
    natural = Program(target.inputs, [target.promised[v.name] for v in target.variables])
    return Moments.weighted(np.hstack(natural(*target.split(sample.points))), sample.weights)
