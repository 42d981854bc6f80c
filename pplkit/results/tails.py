"""Small tail probabilities: from more draws while that is cheap, then from draws towards them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pplkit.checks.verdict import LEAST_TAIL, TAIL_NOISE, TOLERANCE
from pplkit.errors import UntrustedFitWarning
from pplkit.graph.ops.draws import is_random
from pplkit.numerics.arrays import Array, blocks
from pplkit.numerics.laws import Law
from pplkit.numerics.sampled import Tail
from pplkit.results.draws import Draws
from pplkit.results.quantity import Quantity

if TYPE_CHECKING:
    from pplkit.results.posterior import Posterior

# The most elements that one reading may sample towards, at about half a second each.
MAX_TILTED = 100
# Of many elements, one is not sampled towards if the value asked about is this many times as far
# from its median as any draw.
_MANY, _OUT_OF_REACH = 16, 4


@dataclass(frozen=True)
class Asked:
    """The `rows` of a reading that are in one tail of one element, whose sign `side` turns upwards.

    `shares` are that tail's probabilities, roughly; `points` the values, if they were given.
    """

    element: int
    side: int
    rows: Array
    shares: Array
    points: Array | None

    def error(self, tail: Tail) -> float:
        """The worst standard error, as a share of the tail or of the least that is promised."""
        shares = self.shares if self.points is None else tail.beyond(self.points, self.side < 0)
        return float(tail.error(np.maximum(shares, LEAST_TAIL)).max())

    def is_out_of_reach(self, tail: Tail) -> bool:
        end, middle = tail.point(np.array([0, 0.5]))
        is_far = self.points is not None and self.points.min() - middle > _OUT_OF_REACH * (
            end - middle
        )
        return bool(is_far and end > middle)


def groups(i: Array, sides: Array, chosen: Array) -> list[tuple[tuple[int, int], Array]]:
    """The `chosen` rows, by element and side."""
    rows = np.flatnonzero(chosen)
    found = pd.Series(rows).groupby([i[rows], sides[rows]]).indices if rows.size else {}
    return [((int(element), int(side)), rows[at]) for (element, side), at in found.items()]


def better_tails(
    source: Posterior,
    quantity: Quantity,
    own: Law,
    asked: Sequence[Asked],
    label: Callable[[int], str],
    tilted: Callable[[int, int], tuple[Tail, float] | None],
) -> Iterator[tuple[Array, int, Tail]]:
    """For those that `own` does not have to `TAIL_NOISE`: their rows, their side, and a tail."""
    is_many = len(asked) > _MANY
    sample, errors = source.sample if own.family == "draws" else None, [np.inf] * len(asked)
    while sample:
        left, errors = [], []
        for each, tail in _tails_in(sample, source, quantity, asked):
            error = each.error(tail)
            if sample is not source.sample or is_random(quantity.value.node):
                yield each.rows, each.side, tail
            if error > TAIL_NOISE and not (is_many and each.is_out_of_reach(tail)):
                left.append(each)
                errors.append(error)
        if not (asked := left):
            return
        node = quantity.part(np.array([each.element for each in asked]))
        sample = source.larger(sample, (np.array(errors) / TAIL_NOISE) ** 2, node)
    doubtful = []
    for count, (each, error) in enumerate(zip(asked, errors, strict=True)):
        if count < MAX_TILTED and (found := tilted(each.element, each.side)):
            tail, deepest = found
            is_beyond = each.points is not None and not tail.beyond(each.points, True).any()
            error = 0.0 if is_beyond and deepest < LEAST_TAIL else each.error(tail)
            yield each.rows, each.side, tail
        doubtful += [each.element] * (error > TOLERANCE / 2)
    if doubtful:
        remedy = "read fewer elements at once" if len(asked) > MAX_TILTED else "see pk.probability"
        message = f"A tail of {label(doubtful[0])} is too far out to measure to 10%; {remedy}."
        warnings.warn(message, UntrustedFitWarning, stacklevel=7)


def _tails_in(
    sample: Draws, source: Posterior, quantity: Quantity, asked: Sequence[Asked]
) -> Iterator[tuple[Asked, Tail]]:
    for block in blocks(len(asked), len(sample)):
        elements = np.array([each.element for each in asked[block]])
        (values,) = sample.evaluate([quantity.part(elements)], elements.size, source.rng())
        for each, column in zip(asked[block], values.T, strict=True):
            yield each, Tail(each.side * column, sample.weights)
