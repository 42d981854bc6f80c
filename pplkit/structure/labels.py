"""The conditional of a discrete variable with few values, found by trying each."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pplkit.density.algebra import apply, gather, log, spread, switch
from pplkit.density.linear import fold, linear, total
from pplkit.density.model import Density
from pplkit.density.node import Array, Node, const
from pplkit.density.program import Program
from pplkit.density.rewrite import in_each_case, random, substitute
from pplkit.density.target import Target
from pplkit.density.variable import Variable
from pplkit.structure.dependence import blanket, locality, support

# The most rows, over all values and colours, that enumerating one variable may spell out.
MAX_CASES = 10_000_000
_MAX_COLOURS = 64


@dataclass(frozen=True)
class Labels:
    """`logits` has a row of log weights for each of `values`, and a column for each element."""

    variable: Variable
    elements: Array
    values: Array
    logits: Node

    @property
    def ids(self) -> Array:
        """For each element, where its log weights are."""
        return np.arange(self.values.size * self.elements.size).reshape(self.values.size, -1).T

    def draw(self) -> Node:
        """New values for the elements."""
        logits = spread(self.logits, self.ids.size)
        return random("category", self.elements.size, logits) + self.values[0]


def enumerated(density: Density, variable: Variable) -> list[Labels] | None:
    """One `Labels` for each set of conditionally independent elements; None past the limits."""
    key = f"labels of {variable.name}"
    if key not in density.memo:
        density.memo[key] = _enumerate(density, variable)
    return density.memo[key]


def _enumerate(density: Density, variable: Variable) -> list[Labels] | None:
    low, high = support(density, variable)
    x, count = variable.node, high - low + 1
    if not np.isfinite(count):
        return None
    local = locality(blanket(density, variable), x)
    cases = count * len(local.colours) * sum(size for _, size in local.rows)
    if cases > MAX_CASES or len(local.colours) > _MAX_COLOURS:
        return None
    values, count, out = np.arange(low, high + 1), int(count), []
    for elements in local.colours:
        changing = np.tile(np.isin(np.arange(x.size), elements), count)
        trials = switch(changing, np.repeat(values, x.size), gather(x, np.tile(range(x.size), count)))
        logits = const(0)
        for i, node in enumerate(in_each_case(local.rows, x, trials, count)):
            reads = local.patterns[i].T.tocsr()[elements] if local.patterns else np.ones((1, local.rows[i][1]))
            logits = logits + linear(sparse.kron(sparse.eye_array(count), reads, "csr"), node)
        out.append(Labels(variable, elements, values, logits))
    return out


def log_normaliser(logits: Node, ids: Array) -> Node:
    """The log of the sum of the weights in each row of `logits[ids]`."""
    top = fold("maximum", logits, ids)
    owner = np.argsort(ids.ravel()) // ids.shape[1]
    return top + log(fold("add", apply("exp", logits - gather(top, owner)), ids))


class Smooth:
    """The posterior of the continuous variables, and a way to fill in the discrete ones.

    If the discrete variables are conditionally independent labels they are summed out, and
    `is_marginal` is true. Otherwise they are held at the start.
    """

    def __init__(self, density: Density) -> None:
        self.density = density
        self.continuous = [v for v in density.variables if not v.discrete]
        discrete = {v.node for v in density.discrete}
        found = [enumerated(density, v) or [] for v in density.discrete]
        self.labels = [sets[0] for sets in found if len(sets) == 1]
        self.is_marginal = len(self.labels) == len(found) and all(
            labels.logits.sources.isdisjoint(discrete) for labels in self.labels
        )
        self.target: Target = density.target
        if not discrete:
            return
        logp = density.logp
        for labels in self.labels if self.is_marginal else []:
            chosen = (density.start[labels.variable] - labels.values[0]).astype(int)
            ids = labels.ids
            at_start = gather(labels.logits, ids[np.arange(len(ids)), chosen])
            logp = logp + total(log_normaliser(labels.logits, ids) - at_start, len(ids))
        held = {v.node: density.start[v] for v in density.discrete}
        logp, *nodes = substitute([logp, *(node for node, _ in density.watch.values())], held)
        watch = {k: (n, size) for (k, (_, size)), n in zip(density.watch.items(), nodes, strict=True)}
        self.target = density.target_over(self.continuous, logp, watch)

    def complete(self, points: Array, rng: np.random.Generator) -> list[Array]:
        """Every variable's natural values at `points`, with the labels drawn given them."""
        density, target = self.density, self.target
        if not self.labels:
            return density.natural(points)
        drawn = {labels.variable: labels.draw() for labels in self.labels}
        nodes = [drawn.get(v, v.node) for v in density.variables]
        nodes = density.unconstrained(nodes, self.continuous)
        sized = [(node, v.size) for node, v in zip(nodes, density.variables, strict=True)]
        return Program(target.inputs, sized)(*target.split(points), rng=rng, rows=len(points))


def smooth_of(density: Density) -> Smooth:
    if "smooth" not in density.memo:
        density.memo["smooth"] = Smooth(density)
    return density.memo["smooth"]
