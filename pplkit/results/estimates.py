"""What a sample shows of some elements of a quantity, and what it cannot show."""

import numpy as np

from pplkit.checks.accuracy import Moments
from pplkit.density.predictions import growth
from pplkit.geometry.poles import pole_counts
from pplkit.geometry.tails import count_moments_of
from pplkit.graph.node import Node
from pplkit.graph.ops.draws import is_random
from pplkit.graph.thresholds import margins
from pplkit.numerics.arrays import Array, evenly
from pplkit.results.draws import Draws
from pplkit.results.quantity import conditional_moments

# A threshold is rare if fewer than this many of these many draws cross it.
_FEW, _DRAWS = 25, 2048
# What lies past one is looked for on draws spread this many times as widely, or this many for a few
# elements. It matters if it is this many times further out, in sds, than that spreading is.
_SPREAD, _SPREAD_IF_FEW, _FEW_ELEMENTS, _FAR = 3, 10, 16, 10


def estimated(draws: Draws, node: Node, size: int, rng: np.random.Generator) -> Moments:
    values, *variances = draws.evaluate(conditional_moments(node), size, rng)
    return Moments.weighted(values, draws.weights, draws.batch, *variances)


def moment_counts(draws: Draws, node: Node, size: int, walks: bool) -> Array:
    """How many moments each element has, by its poles and, if it `walks`, the posterior's tails."""
    density, counts = draws.density, np.full(size, 2)
    for part, least in growth(node) if is_random(node) else [(node, 0)]:
        if draws.has_all:
            counts = np.minimum(counts, pole_counts(density, part, size, draws.free).clip(least))
        if walks and part.sources:
            counts = np.minimum(counts, count_moments_of(density, part, size).clip(least))
    return counts


def hides_rare_values(draws: Draws, node: Node, found: Moments) -> Array:
    """The elements that turn large past some threshold in their graph that draws seldom cross."""
    density, size, rng = draws.density, found.mean.size, np.random.default_rng(0)
    hidden, edges = np.zeros(size, bool), [] if is_random(node) else margins(node)
    if not edges or not draws.has_all:
        return hidden
    draws = draws.resampled(_DRAWS, rng)
    crossed = ((draws.evaluate([edge], edge.size)[0] > 0).sum(axis=0) for edge in edges)
    if all((np.minimum(count, _DRAWS - count) >= _FEW).all() for count in crossed):
        return hidden
    points = density.free(draws.free)
    centre, whole = np.median(points, axis=0), density.target.discrete
    for factor in evenly(np.array([_SPREAD, _SPREAD_IF_FEW]), 1 + (size <= _FEW_ELEMENTS)):
        spread = centre + factor * (points - centre)
        spread = np.where(whole, np.round(spread), spread)
        (values,) = Draws.at(density, spread).evaluate([node], size)
        hidden |= (np.abs(values - found.mean) > _FAR * factor * found.scale(0)).any(axis=0)
    return hidden
