"""Tails, rare events and long-tailed moments, each by sampling towards them up a `Ladder`."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from pplkit.checks.accuracy import Moments, noise_limit, standard_error
from pplkit.checks.verdict import LEAST_TAIL, TAIL_NOISE
from pplkit.graph.node import Node, work_of
from pplkit.graph.ops.outcomes import conditional_moments
from pplkit.methods.ladder import KEPT, RUNGS, Bulk, Ladder, Rung
from pplkit.numerics.arrays import Array
from pplkit.numerics.sampled import Tail
from pplkit.results.draws import Draws
from pplkit.structure.completion import Completion

# The most coordinates, and the most work in the number that is asked about.
_MAX_DIM, _MAX_WORK = 300, 1e5
# The probabilities at which a tail's error is measured.
_LEVELS = np.geomspace(LEAST_TAIL, 0.3, 12)
# Thresholds are sought down to this probability. A rung adds nothing to a variance once it holds
# this share of what the richest did.
_RAREST, _SPENT = 1e-10, 1e-3


class Tilted:
    """For the posterior that `complete` makes draws of, and of which `sample` gives some."""

    def __init__(
        self, complete: Callable[[], Completion | None], sample: Callable[[], Draws], seed: int
    ) -> None:
        self._complete, self._sample, self._seed = complete, sample, seed

    @cached_property
    def _bulk(self) -> Bulk | None:
        complete, sample = self._complete(), self._sample()
        if complete is None or complete.target.dim > _MAX_DIM or not sample.has_all:
            return None
        return Bulk.of(complete, sample, np.random.default_rng(self._seed))

    def _ladder(self, outputs: Sequence[Node]) -> Ladder | None:
        if work_of(outputs) > _MAX_WORK or self._bulk is None:
            return None
        return Ladder(self._bulk, outputs, np.random.default_rng([self._seed, 1]))

    def tail(self, node: Node) -> tuple[Tail, float] | None:
        if not (ladder := self._ladder([node])):
            return None
        deepest = ladder.climb(lambda x: x[:, 0], lambda rungs: rungs[-1].mass < LEAST_TAIL / 3)

        def shortfall(x: Array, weights: Array) -> float:
            return (
                Tail(x[:, 0], weights).error(_LEVELS[deepest < _LEVELS]).max(initial=0) / TAIL_NOISE
            )

        outputs, weights = ladder.sample(shortfall)
        return Tail(outputs[:, 0], weights), 0.0 if ladder.is_at_end else deepest

    def chance(self, event: Node) -> tuple[float, float] | None:
        if not (ladder := self._ladder([event])):
            return None

        def is_deep(rungs: list[Rung]) -> bool:
            return bool(rungs[-1].weights @ rungs[-1].outputs[:, 0] > rungs[-1].mass / 2)

        def estimate(x: Array, weights: Array) -> tuple[float, float]:
            value = weights @ x[:, 0]
            return float(value), float(standard_error(x[:, 0] - value, weights))

        def shortfall(x: Array, weights: Array) -> float:
            value, error = estimate(x, weights)
            return error / (TAIL_NOISE * value) if value else 0.0

        deepest = ladder.climb(lambda x: x[:, 0], is_deep)
        value, error = estimate(*ladder.sample(shortfall))
        return (value, error) if value else (0.0, deepest)

    def moments(self, node: Node) -> Moments | None:
        if not (ladder := self._ladder(outputs := conditional_moments(node))):
            return None
        centre = np.median(ladder.bulk.draws.evaluate(outputs[:1], 1, ladder.rng)[0])

        def size(x: Array) -> Array:
            with np.errstate(all="ignore"):
                return (x[:, 0] - centre) ** 2 + x[:, 1:].sum(axis=1)

        def is_deep(rungs: list[Rung]) -> bool:
            shares = [rung.weights @ size(rung.outputs) for rung in rungs]
            is_past = rungs[-1].mass < (_RAREST if ladder.has_steps else _SPENT)
            return is_past and shares[-1] <= _SPENT * max(shares) < np.inf

        def estimate(x: Array, weights: Array) -> Moments:
            return Moments.weighted(x[:, :1], weights, 1, *x.T[1:, :, None])

        def shortfall(x: Array, weights: Array) -> float:
            found = estimate(x, weights)
            return float(np.max(np.asarray(found.noise)[:2] / found.scale(0))) / noise_limit(1)

        if ladder.climb(size, is_deep) < KEPT ** (RUNGS - 1):  # it never stopped mattering
            return None
        sample = ladder.sample(shortfall)
        return estimate(*sample) if shortfall(*sample) <= 1 else None
