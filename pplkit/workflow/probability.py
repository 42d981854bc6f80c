"""The probability of an event, with its error."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pplkit.checks.accuracy import standard_error
from pplkit.checks.verdict import LEAST_TAIL, TAIL_NOISE, TOLERANCE
from pplkit.clock import progress
from pplkit.errors import InputError, NotApplicableError
from pplkit.graph.lowering.tensor import Tensor
from pplkit.graph.node import Node
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops.moves import spread
from pplkit.graph.thresholds import is_rounded, margins
from pplkit.methods.run import Run
from pplkit.numerics.arrays import Array, blocks
from pplkit.results.draws import Draws
from pplkit.results.marginal import Marginal
from pplkit.results.posterior import Posterior
from pplkit.results.quantity import Quantity
from pplkit.results.tails import MAX_TILTED
from pplkit.workflow.fit import run_fit

# An event that no draw shows has a probability below this many over their effective number.
_UNSEEN = 3
# A chain's draws are worth at least this share of their number, or its checks would have failed.
_EFFECTIVE = 0.25
# Multiples of the draws, of which the last resort is the largest that is within reach.
_ANY = 2.0 ** np.arange(8)
# The sds past the last draw that no affordable number of further draws would reach.
_OUT_OF_REACH = 3


@dataclass(frozen=True)
class Probability:
    """Of an event, or of each element of one.

    Attributes
    ----------
    value, error : float or ndarray
        The error is a standard error. Where the value is 0 or 1, as when no draw could be found on
        the other side, it is a bound on that side's probability.
    is_precise : bool
        Whether every error is at most a tenth of the smaller tail.
    """

    value: Any
    error: Any

    @property
    def is_precise(self) -> bool:
        return bool(np.all(self.error <= TOLERANCE * np.minimum(self.value, 1 - self.value)))

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        told = np.vectorize(_in_words)(self.value, self.error)
        return np.array2string(told, separator=", ", formatter={"numpystr": str})


def _in_words(value: float, error: float) -> str:
    if error and value in (0, 1):
        return f"above 1 - {error:.1g}" if value else f"below {error:.1g}"
    shown = f"1 - {1 - value:.3g}" if 0.999 < value < 1 else f"{value:.3g}"
    return shown + f" ± {error:.1g}" * bool(error)


def probability(event: Marginal, *, progressbar: bool = True) -> Probability:
    """The posterior probability of an event, such as ``fit["p"]["B"] > fit["p"]["A"]``.

    It is read from a known marginal if it can be. Otherwise more draws are taken, and then draws
    towards the event, until the error is a thirtieth of the smaller tail or no more can be done.
    An approximation's tails may be far off, so its model is passed to `fit` first.

    Parameters
    ----------
    event : Marginal
        True or false: a comparison of a trusted fit's marginals, or several joined by &, | and ~.
    progressbar : bool

    Returns
    -------
    Probability

    Raises
    ------
    NotApplicableError
        If the fit is not trusted.

    References
    ----------
    Rubinstein and Kroese (2004). The Cross-Entropy Method.
    """
    if not (isinstance(event, Marginal) and event.quantity.is_indicator):
        raise InputError(
            f'Expected an event, such as fit["a"] > 0; got {getattr(event, "name", event)!r:.60}.'
        )
    source, quantity = event.source, event.quantity
    if source.doubt:
        raise NotApplicableError(
            f"A probability needs a trusted fit, and this one is {source.doubt}."
        )
    with progress("probability", progressbar):
        if source.is_approximate:
            source = run_fit(Run.of(source.model, source.seed, density=source.density)).source
        found = _known(source, quantity)
        unknown = np.flatnonzero(np.isnan(found[0]))
        found[:, unknown] = _sampled(source, quantity, unknown)
    return Probability(*(x.reshape(event.shape)[()] for x in found))


def _known(source: Posterior, event: Quantity) -> Array:
    """Values and errors from an exact fit's own laws; NaN where they do not reach."""
    node, shape, size = event.value.node, event.value.shape, event.value.size
    found = np.full((2, size), np.nan)
    if node.constant:
        return np.array([spread(node, size).data, np.zeros(size)])
    if source.solution is None:
        return found
    if (law := source.make_law(event)) and law.family == "summation":
        found[0] = law.moments()[0]
    elif node.op in (fn.lt, fn.le):
        (a, b), side = node.args, 1
        if b.constant:
            (a, b), side = (b, a), -1
        elif not a.constant:
            a, b = 0.0 * a, b - a
        marginal = source.marginal_of(Quantity(event.name, Tensor(b, shape), "float64")).quick()
        if marginal.family not in ("draws", "summation") and not marginal.discrete:
            x = spread(a, size).data.reshape(shape)
            found[0] = np.ravel(marginal.sf(x) if side > 0 else marginal.cdf(x))
    least = source.solution.least_tail
    found[1] = TAIL_NOISE * least
    return np.where(np.minimum(found[0], 1 - found[0]) >= least, found, np.nan)


def _sampled(source: Posterior, event: Quantity, elements: Array) -> Array:
    found, left = np.empty((2, elements.size)), np.arange(elements.size)
    sample: Draws | None = source.sample if elements.size else None
    while sample:
        found[:, left] = _counted(source, sample, event, elements[left])
        growths = _shortfall(found[:, left]) ** 2
        left, growths = left[growths > 1], growths[growths > 1]
        sample = source.larger(sample, growths, event.part(elements[left])) if left.size else None
    for i in left[:MAX_TILTED]:
        node, is_likely = event.part(elements[[i]]), found[0, i] > 0.5
        tilted = source.tilting and source.tilting.chance(1.0 - node if is_likely else node)
        if tilted and tilted[1] < found[1, i]:
            found[:, i] = 1 - tilted[0] if is_likely else tilted[0], tilted[1]
    left = left[
        (_shortfall(found[:, left]) > TOLERANCE / TAIL_NOISE) & (found[1, left] > LEAST_TAIL)
    ]
    is_near = left.size and _is_within_reach(source, event.part(elements[left]))
    if is_near and (sample := source.larger(source.sample, _ANY, event.part(elements[left]))):
        counted = _counted(source, sample, event, elements[left])
        found[:, left] = np.where(counted[1] < found[1, left], counted, found[:, left])
    return found


def _is_within_reach(source: Posterior, event: Node) -> bool:
    """Whether the draws come so near to any threshold in it that more of them may cross."""
    edges = margins(event)
    for edge in edges:
        (gaps,) = source.sample.evaluate([edge], edge.size, source.rng())
        is_far = np.maximum(gaps.min(axis=0), -gaps.max(axis=0)) > _OUT_OF_REACH * gaps.std(axis=0)
        if not is_far.all() or edge.whole:
            return True
    return not edges or is_rounded(event)


def _shortfall(found: Array) -> Array:
    with np.errstate(divide="ignore"):
        return found[1] / (TAIL_NOISE * np.minimum(found[0], 1 - found[0]))


def _counted(source: Posterior, sample: Draws, event: Quantity, elements: Array) -> Array:
    weights = np.full(len(sample), 1 / len(sample)) if sample.weights is None else sample.weights
    found = np.empty((2, elements.size))
    for part in blocks(elements.size, len(sample)):
        (hits,) = sample.evaluate(
            [event.part(elements[part])], part.stop - part.start, source.rng()
        )
        value = np.where(hits.all(axis=0), 1, weights @ hits)
        found[:, part] = value, standard_error(hits - value, weights, sample.batch)
    bound = _UNSEEN * (weights @ weights) / (_EFFECTIVE if sample.is_chain else 1)
    found[1, np.isin(found[0], (0, 1))] = bound
    return found
