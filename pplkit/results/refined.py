"""The law behind a fit's marginal, which checks what is read from it and works on it if need be."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from copy import copy
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from pplkit.cache import cached
from pplkit.checks.accuracy import Errors, Moments, is_long_tailed, noise_limit, noise_of
from pplkit.checks.verdict import ENDS
from pplkit.density.moments import has_every_moment
from pplkit.errors import NotApplicableError, UntrustedFitWarning
from pplkit.graph.lowering.tensor import Tensor
from pplkit.graph.ops.draws import is_random
from pplkit.graph.ops.outcomes import conditional_moments, elements_of
from pplkit.numerics.arrays import Array, blocks, columns_of, evenly, weighted_moments
from pplkit.numerics.laws import NUDGE, Law, or_infinite
from pplkit.numerics.sampled import Sampled, Tail
from pplkit.results.draws import Draws
from pplkit.results.estimates import estimated, hides_rare_values, moment_counts
from pplkit.results.quantity import Quantity
from pplkit.results.tails import MAX_TILTED, Asked, better_tails, groups

if TYPE_CHECKING:
    from pplkit.results.posterior import Posterior

# Elements that are worked out together, and those whose tails are walked together.
_TOGETHER, _WALKED = 256, 4096
# The most elements that a table or a figure waits to have sampled towards.
_FEW_TILTED = 8
# The quantiles between `ENDS` have their own promise, so they are refined only below this work,
# counting this much for drawing each coordinate.
_CHEAP, _FOR_COORDINATE = 500, 30
# Predictive draws are repeated over the posterior's until there are about this many, room allowing.
_PREDICTIVE_DRAWS, _ROOM = 16_000, 4_000_000


def _chunks(x: Array, size: int) -> list[Array]:
    return [x[at : at + size] for at in range(0, x.size, size)]


def _of_part(label: Callable[[int], str], part: Array, i: int) -> str:
    return label(part[i])


class Refined(Law):
    """Of `quantity`: by the method's own law if it has one, and otherwise from the draws.

    Elements that could not be worked out raise an error when read, or are NaN if it `is_quick`.
    """

    is_quick = False

    def __init__(
        self,
        source: Posterior,
        quantity: Quantity,
        label: Callable[[int], str],
        own: Law | None = None,
    ) -> None:
        self.source, self.quantity, self._label = source, quantity, label
        self.own = own or source.make_law(quantity) or self._from_draws()
        self.family, self.discrete = self.own.family, self.own.discrete
        self.parameters, size = self.own.parameters, quantity.value.size
        self._moments, self._is_known = np.empty((2, size)), np.zeros(size, bool)
        self._is_undefined, self._is_long = np.zeros((2, size), bool)
        self._is_audited = self._was_checked.copy()

    def quick(self) -> Refined:
        """With the tails as they stand, for tables and figures."""
        other = copy(self)
        other.is_quick = True
        return other

    def _from_draws(self) -> Sampled:
        quantity, size = self.quantity, self.quantity.value.size
        if not is_random(quantity.value.node):
            return self.source.sample.law(quantity)
        sample, value = self._held
        behind = self.source.for_simulating(sample, value, _PREDICTIVE_DRAWS, _ROOM)
        weights = None if behind.weights is None else behind.weights / behind.weights.sum()

        @cache
        def drawn(count: int) -> Array:
            rows = behind.rows(evenly(np.arange(len(behind)), count))
            return rows.evaluate([value.node], size, self.source.rng())[0]

        # Enough are drawn now to show bad parameters. Means and sds do not need the others.
        drawn(min(len(behind), max(1, _ROOM // max(size, 1))))
        return Sampled(
            lambda i: columns_of(drawn(len(behind)), i),
            size,
            len(behind),
            weights,
            quantity.discrete,
        )

    @cached_property
    def _held(self) -> tuple[Draws, Tensor]:
        return self.source.sample.with_parameters_held(self.quantity.value, self.source.rng())

    @cached_property
    def _was_checked(self) -> Array:
        """The elements that were among the fit's promised columns."""
        density, name = self.source.density, self.quantity.name
        found = np.zeros(self.quantity.value.size, bool)
        if self.quantity.is_named(density):
            found[density.columns[name][1]] = True
        return found

    # Means and sds

    def moments(self) -> tuple[Array, Array]:
        mean, sd = self.moments_of(np.arange(self.quantity.value.size))
        return mean, sd

    def moments_of(self, i: Array) -> Array:
        wanted = np.unique(i)
        self._audit(wanted)
        pending = wanted[~self._is_known[wanted]]
        counts = np.concatenate([pending[:0], *map(self._counts, _chunks(pending, _WALKED))])
        chunks = (_chunks(x, _TOGETHER) for x in (pending, counts))
        hard = np.concatenate([pending[:0], *map(self._work_out, *chunks)])
        if hard.size <= (_FEW_TILTED if self.is_quick else MAX_TILTED):
            for element in hard:
                self._by_tilting(element)
        if self.source.make_reference and (long := wanted[self._is_long[wanted]]).size:
            message = f"Not reliable: the sd of {self._label(long[0])} hangs on a few draws"
            warnings.warn(f"{message}; use pk.fit.", UntrustedFitWarning, 4)
        if not self.is_quick:
            self._require_sound(wanted, hard.size > MAX_TILTED)
        return self._moments[:, i]

    def _require_sound(self, wanted: Array, is_too_many: bool) -> None:
        if (undefined := wanted[self._is_undefined[wanted]]).size:
            raise NotApplicableError(
                f"{self._label(undefined[0])} is NaN on part of the posterior, so it has no mean."
            )
        if (failed := wanted[np.isnan(self._moments[1, wanted])]).size:
            remedy = (
                "Read fewer elements at once" if is_too_many else "Take its log if it is positive"
            )
            raise NotApplicableError(
                f"The mean and sd of {self._label(failed[0])} hang on a tail too long to measure. "
                f"{remedy}, or use its quantiles."
            )

    @cached_property
    def _own_moments(self) -> Array:
        """NaN where only draws can tell."""
        if isinstance(self.own, Sampled) and not self.own.known:
            return np.full(self._moments.shape, np.nan)
        return np.array(self.own.moments())

    def _counts(self, elements: Array) -> Array:
        source, name, node = self.source, self.quantity.name, self.quantity.part(elements)
        if source.is_variable(self.quantity):
            return source.moment_counts[source.density.columns[name][0]][elements]
        if self.parameters:  # a named family knows its own
            return np.full(elements.size, 2)
        if has_every_moment(source.density, node) and not is_random(node):
            return np.full(elements.size, 2)
        return moment_counts(source.sample, node, elements.size, not source.is_approximate)

    def _work_out(self, elements: Array, counts: Array) -> Array:
        """Store their moments, and return those that more draws did not settle."""
        node, moments = self.quantity.part(elements), self._own_moments[:, elements]
        left = np.flatnonzero(np.isnan(moments[1]))
        sample = self.source.sample if left.size else None
        while sample:
            moments[:, left], growth = self._from_sample(sample, elements[left])
            left, growth = (x[(growth > 1) & (counts[left] == 2)] for x in (left, growth))
            sample = self.source.larger(sample, growth, node) if left.size else None
        moments[:, left] = np.nan
        self._moments[:, elements] = np.where(counts <= np.array([[0], [1]]), np.inf, moments)
        self._mark_undefined(elements[np.isinf(moments[0]) & (counts == 2)])
        self._is_known[np.delete(elements, left)] = True
        return elements[left]

    def _mark_undefined(self, elements: Array) -> None:
        if elements.size and isinstance(self.own, Sampled):
            values = self.own.fetch(elements)
            found = elements[np.isnan(values).any(axis=0) & ~np.isinf(values).any(axis=0)]
            self._is_undefined[found], self._moments[:, found] = True, np.nan

    def _from_sample(self, sample: Draws, elements: Array) -> tuple[Array, Array]:
        """Their moments, and how many times as many draws each needs."""
        source, quantity, node = self.source, self.quantity, self.quantity.part(elements)
        is_stored = self._was_checked.any() and quantity.name in sample.values
        if is_stored or (source.is_approximate and not is_random(node)):
            values = sample.law(quantity).fetch(elements)
            moments = np.array(weighted_moments(values, sample.weights))
            self._is_long[elements] = not is_stored and is_long_tailed(values, sample.weights)
            return or_infinite(moments), np.zeros(elements.size)
        is_drawn = is_random(node) and len(conditional_moments(node)) == 1
        if is_drawn and sample is source.sample and isinstance(self.own, Sampled):
            found = Moments.weighted(self.own.fetch(elements), self.own.weights)
        elif sample is source.sample:
            held, value = self._held
            found = estimated(held, elements_of(value.node, elements), elements.size, source.rng())
        else:
            found = estimated(sample, node, elements.size, source.rng())
        noise = noise_of(found, quantity.columns(elements.size, self._label))
        growth = (noise / noise_limit(1)) ** 2
        if (checked := self._was_checked[elements] & source.checks_derived).any():
            long_tailed = is_long_tailed(sample.law(quantity).fetch(elements), sample.weights)
            growth[checked & ~long_tailed] = 0
        if not quantity.floor:
            growth[hides_rare_values(sample, node, found)] = np.inf
        moments = or_infinite(np.array([found.mean, found.sd]))
        return moments, np.where(np.isinf(moments[1]) | source.is_approximate, 0, growth)

    def _by_tilting(self, element: int) -> None:
        tilting = self.source.tilting
        found = tilting and tilting.moments(self.quantity.part(np.array([element])))
        self._moments[:, element] = (found.mean[0], found.sd[0]) if found else np.nan
        self._is_known[element] = True

    def _audit(self, elements: Array) -> None:
        """Warn if a trusted approximation is wrong about elements that its checks did not see."""
        source, elements = self.source, elements[~self._is_audited[elements]]
        if not elements.size or source.reference is None:
            return
        self._is_audited[elements] = True
        for part in (elements[block] for block in blocks(elements.size, len(source.reference))):
            node = self.quantity.part(part)
            own, right = (
                estimated(x, node, part.size, source.rng())
                for x in (source.sample, source.reference)
            )
            columns = self.quantity.columns(part.size, partial(_of_part, self._label, part))
            hidden = hides_rare_values(source.reference, node, right) & (not self.quantity.floor)
            worst = Errors.of(own, right, columns).clear_failure()
            if worst or hidden.any():
                why = worst or f"{self._label(part[hidden][0])} hangs on a rare event"
                warnings.warn(f"Not reliable: {why}; use pk.fit.", UntrustedFitWarning, 5)
                return

    # Probabilities and quantiles

    def density(self, x: Array, i: Array) -> Array:
        return self.own.density(x, i)

    def cdf(self, x: Array, i: Array) -> Array:
        return self._share(x, i, -1)

    def sf(self, x: Array, i: Array) -> Array:
        return self._share(x, i, 1)

    def _share(self, x: Array, i: Array, wanted: int) -> Array:
        """Of the mass above `x` if `wanted` is 1, and of that at or below it if -1."""
        out = (self.own.sf if wanted > 0 else self.own.cdf)(x, i)
        sides, small = np.where(out < 0.5, wanted, -wanted), np.minimum(out, 1 - out)
        for rows, side, tail in self._tails(i, sides, np.where(np.isinf(x), np.nan, small), x):
            found = tail.beyond(side * x[rows], inclusive=side < 0)
            out[rows] = found if side == wanted else 1 - found
        return out

    def ppf(self, q: Array, i: Array) -> Array:
        out, small = self.own.ppf(q, i), np.minimum(q, 1 - q)
        sides = np.where(q < 0.5, -1, 1)
        target = self.source.density.target
        is_cheap = target.work + _FOR_COORDINATE * target.dim < _CHEAP
        is_tail = (small > 0) & (is_cheap | (small < ENDS[0] - NUDGE))
        for rows, side, tail in self._tails(i, sides, np.where(is_tail, small, np.nan)):
            out[rows] = side * tail.point(small[rows])
        return out

    def _tails(
        self, i: Array, sides: Array, small: Array, x: Array | None = None
    ) -> Iterator[tuple[Array, int, Tail]]:
        """Better tails than the law's own, each with its side and the rows that it is for."""
        self._audit(np.unique(i))
        if self.is_quick or not self.source.refines_tails:
            return
        asked = [
            Asked(element, side, rows, small[rows], None if x is None else side * x[rows])
            for (element, side), rows in groups(i, sides, small < self._sure_above)
        ]
        if asked:
            given = self.source, self.quantity, self.own
            yield from better_tails(*given, asked, self._label, self._tilted)

    @cached
    def _tilted(self, element: int, side: int) -> tuple[Tail, float] | None:
        tilting = self.source.tilting
        return tilting.tail(self.quantity.part(np.array([element])) * side) if tilting else None

    @property
    def _sure_above(self) -> float:
        """The least tail that the law's own is sure of."""
        if self.own.family == "draws":
            return np.inf
        solution = self.source.solution
        return solution.least_tail if solution and not self.parameters else 0.0
