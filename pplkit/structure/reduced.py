"""The smallest smooth density that stands for a model, on which its checks are run.

Integrating out group effects removes a hierarchical model's funnel, and summing out labels leaves
a density with a gradient. Modes, tails and importance weights are all easier to judge there.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pplkit.cache import cached
from pplkit.density.model import Density
from pplkit.density.target import GraphTarget
from pplkit.graph.evaluators.program import Program
from pplkit.graph.ops.linear import total
from pplkit.graph.ops.moves import gather
from pplkit.graph.rewrite import substitute
from pplkit.numerics.arrays import Array
from pplkit.structure.analysis import structure_of
from pplkit.structure.collapse import Collapsed, collapsed_of
from pplkit.structure.labels import Labels, enumerated, log_normaliser

# Collapsing may cost this much work in each evaluation, or this many times the joint density's.
_CHEAP, _DEARER = 3e4, 30


class Reduced:
    """`target` is over the coordinates marked `kept`.

    It is their marginal posterior if `is_marginal`. If not, the discrete variables could not be
    summed out and are held at the start.
    """

    def __init__(self, density: Density) -> None:
        self.density, self.is_marginal = density, True
        self.collapsed: Collapsed | None = None
        self.labels: list[Labels] = []
        self.target = self._without_labels() if density.discrete else self._without_conjugates()
        self.kept = density.target.mask(self.target.variables)

    def _without_conjugates(self) -> GraphTarget:
        joint = self.density.target
        if joint.dim == 1:
            return joint
        collapsed = collapsed_of(structure_of(self.density))
        if not collapsed.conditionals:
            return joint
        target = collapsed.target
        if target.work > max(_CHEAP, _DEARER * joint.work) or np.isinf(target.at(target.start)):
            return joint
        self.collapsed = collapsed
        return target

    def _without_labels(self) -> GraphTarget:
        density = self.density
        discrete = {v.node for v in density.discrete}
        found = [enumerated(density, v) or [] for v in density.discrete]
        self.is_marginal = all(
            len(sets) == 1 and sets[0].logits.sources.isdisjoint(discrete) for sets in found
        )
        self.labels = [sets[0] for sets in found] if self.is_marginal else []
        logp = density.logp
        for labels in self.labels:
            chosen, ids = (
                (density.start[labels.variable] - labels.values[0]).astype(int),
                labels.ids,
            )
            at_start = gather(labels.logits, ids[np.arange(len(ids)), chosen])
            logp = logp + total(log_normaliser(labels.logits, ids) - at_start, len(ids))
        held = {v.node: density.start[v] for v in density.discrete}
        continuous = [v for v in density.variables if not v.discrete]
        return density.target_over(continuous, substitute([logp], held)[0], held)

    def complete(self, points: Array, rng: Any) -> list[Array]:
        """Every variable's natural values, those that are not kept drawn given `points`."""
        density, target = self.density, self.target
        if self.collapsed:
            return self.collapsed.complete(points, rng)
        if not self.labels:
            return density.natural(points)
        drawn = {labels.variable: labels.draw() for labels in self.labels}
        nodes = density.unconstrained(
            [drawn.get(v, v.node) for v in density.variables], target.variables
        )
        sized = [(node, v.size) for node, v in zip(nodes, density.variables, strict=True)]
        return Program(target.inputs, sized)(*target.split(points), rng=rng, rows=len(points))

    def coordinates(self, values: Sequence[Array]) -> Array:
        """The kept coordinates of rows of every variable's natural values."""
        program = self.density.program([(v.forward, v.free.size) for v in self.target.variables])
        return np.hstack([np.empty((len(values[0]), 0)), *program(*values)])

    def centre(self, point: Array) -> Array:
        """All free coordinates, those that were integrated out at their conditional centre."""
        if not self.collapsed:
            return point
        outputs = [
            (self.collapsed.centres.get(v.node, v.node), v.size) for v in self.density.variables
        ]
        whole = self.density.free(self.collapsed.evaluate(outputs, point[None]))[0]
        whole[self.kept] = point
        return whole


@cached
def reduced_of(density: Density) -> Reduced:
    return Reduced(density)
