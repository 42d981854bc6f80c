"""A ladder of proposals that reaches the rare values of some function of a model's variables.

Each rung is fitted to the highest tenth of the posterior mass that the last one covered. All rungs
together then draw one weighted sample, which is as precise far out in the tail as near the bulk.

References
----------
Rubinstein and Kroese (2004). The Cross-Entropy Method.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from pplkit.checks.weights import has_tame_tail
from pplkit.clock import check_time
from pplkit.density.coordinates import Rounded
from pplkit.geometry.bulk import laplace_mixture
from pplkit.geometry.modes import modes_of
from pplkit.graph.evaluators.program import Program
from pplkit.graph.node import Node, const, symbol
from pplkit.graph.ops.draws import inverted, standard_normal
from pplkit.graph.ops.moves import concat, gather
from pplkit.graph.rewrite import substitute
from pplkit.graph.thresholds import has_steps, softened
from pplkit.methods.weighing import importance_sample
from pplkit.numerics.arrays import TINY, Array, affordable
from pplkit.numerics.covering import covering
from pplkit.numerics.normal import Normal
from pplkit.numerics.proposal import Proposal
from pplkit.results.draws import Draws
from pplkit.structure.completion import Completion
from pplkit.structure.dependence import pattern
from pplkit.structure.links import LinkError

# The most random draws that are tilted along with the coordinates.
_MAX_NOISE = 200
# The draws of the fit that the first proposal is fitted to, and the least share of its own that
# must be effective.
_FITTED_TO, _USABLE = 4000, 0.02
# The variance of a uniform step, which a discrete coordinate has even if it never moves.
_STEP_VARIANCE = 1 / 12
# Each rung keeps this share of the mass, and there are at most so many.
KEPT, RUNGS = 0.1, 40
# A rung takes at least this many draws, or this many for each coordinate.
_DRAWS, _FOR_COORDINATE = 4096, 100
# The share of the final sample that covers the bulk, the limits on its size, and its most work.
_BULK, _FINAL, _WORK = 0.2, (2**15, 2**20), 5e9
# The final sample grows this much more than it seems to need.
_SPARE = 1.3


@dataclass(frozen=True)
class Bulk:
    """A `proposal` that covers a posterior, a `frame` with its spread, and the log of its mass."""

    complete: Completion
    draws: Draws
    proposal: Proposal
    frame: Normal
    log_mass: float

    @classmethod
    def of(cls, complete: Completion, sample: Draws, rng: np.random.Generator) -> "Bulk | None":
        """None if importance weights cannot be relied on."""
        target, draws = complete.target, sample.resampled(_FITTED_TO, rng)
        points = complete.coordinates(draws.free)
        points = points[np.isfinite(points).all(axis=1)]
        offsets = points - points.mean(axis=0)
        cov = offsets.T @ offsets / len(points) + np.diag(target.discrete * _STEP_VARIANCE)
        sd = np.sqrt(np.diag(cov))
        roots, axes = np.linalg.eigh(cov / sd / sd[:, None])
        frame = Normal(points.mean(axis=0), sd[:, None] * axes * np.sqrt(np.abs(roots)))
        normals, shares = [frame], [1.0]
        modes = None if target.discrete.any() else modes_of(target, complete.density)
        if modes and len(modes.peaks) > 1:
            others, weights = laplace_mixture(target, modes)
            normals, shares = [*normals, *others], [KEPT, *weights]
        found, _ = importance_sample(Rounded(target), Proposal(normals, shares), rng, lambda _: [])
        if found.ess < _USABLE * len(found) or (target.dim and not has_tame_tail(found)):
            return None
        return cls(complete, draws, found.proposal, frame, found.log_mass[0])


@dataclass(frozen=True)
class Rung:
    """The outputs at the draws that it keeps, and those draws' probabilities."""

    outputs: Array
    weights: Array

    @property
    def mass(self) -> float:
        return float(self.weights.sum())


class Ladder:
    """Over the posterior's coordinates, and the standard normals behind the draws in `outputs`.

    Each output is one number. If the first has steps, a softened copy of it leads a second climb.
    """

    def __init__(self, bulk: Bulk, outputs: Sequence[Node], rng: np.random.Generator) -> None:
        self.bulk, self.rng, self.target = bulk, rng, Rounded(bulk.complete.target)
        nodes = inverted(outputs)
        self.has_steps = has_steps(nodes[0])
        nodes.append(softened(nodes[0], self._spread) if self.has_steps else nodes[0])
        noise, nodes = _with_noise_as_input(bulk.complete.nodes(nodes, in_logs=True))
        self.program = Program([*bulk.complete.target.inputs, noise], [(x, 1) for x in nodes])
        self.frame = _widened(bulk.frame, noise.size)
        normals = [_widened(normal, noise.size) for normal in bulk.proposal.normals]
        self.proposals = [Proposal(normals, bulk.proposal.shares)]
        self.is_at_end = False  # whether a climb found that nothing lies beyond
        self._count = max(_DRAWS, _FOR_COORDINATE * self.frame.dim)

    def _spread(self, margin: Node) -> Node:
        (values,) = self.bulk.draws.evaluate([margin], margin.size, self.rng)
        sd = np.nan_to_num(values.std(axis=0), posinf=0)
        return const(np.where(sd > 0, sd, 1.0))

    def _drawn(self, proposal: Proposal, count: int) -> tuple[Array, Array, Array]:
        """Points of positive density, their outputs, and the logs of their importance ratios."""
        check_time()
        points, inner = proposal.draw(count, self.rng), self.bulk.complete.target
        own, noise = np.split(points, [inner.dim], axis=1)
        ratios = self.target.logp(own) - self.bulk.log_mass - proposal.logpdf(points)
        ratios -= ((noise**2).sum(axis=1) + noise.shape[1] * np.log(2 * np.pi)) / 2
        alive = ratios > np.log(TINY)
        given = inner.split(inner.to_model(self.target.rounded(own[alive])))
        outputs = np.hstack(self.program(*given, noise[alive], rng=self.rng, rows=alive.sum()))
        return points[alive], outputs, ratios[alive]

    def climb(
        self, score: Callable[[Array], Array], is_deep: Callable[[list[Rung]], bool]
    ) -> float:
        """Towards high scores of the outputs. Returns the least probability that was reached."""
        leaders = [0, -1] if self.has_steps else [0]
        return [self._climb(leader, score, is_deep) for leader in leaders][-1]

    def _climb(
        self, leader: int, score: Callable[[Array], Array], is_deep: Callable[[list[Rung]], bool]
    ) -> float:
        proposal, mass, rungs = self.proposals[0], 1.0, []
        for _ in range(RUNGS):
            points, outputs, ratios = self._drawn(proposal, self._count)
            weights = np.exp(ratios) / self._count
            scores = score(np.column_stack([outputs[:, leader], outputs[:, 1:-1]]))
            order = np.argsort(-scores)[: np.count_nonzero(~np.isnan(scores))]
            place = np.searchsorted(np.cumsum(weights[order]), KEPT * mass)
            if place >= order.size:
                break
            if not (kept := scores > scores[order[place]]).any():
                self.is_at_end = leader != 0 or not self.has_steps
                break
            rungs.append(Rung(outputs[kept, :-1], weights[kept]))
            proposal, mass = covering(self.frame, points[kept], weights[kept]), rungs[-1].mass
            self.proposals.append(proposal)
            if is_deep(rungs):
                break
        return mass

    def sample(self, shortfall: Callable[[Array, Array], float]) -> tuple[Array, Array]:
        """Outputs and weights, drawn until their error is at most once that which is wanted."""
        each = (1 - _BULK) / max(len(self.proposals) - 1, 1)
        shares = [p.shares * (each if i else _BULK) for i, p in enumerate(self.proposals)]
        mixture = Proposal([n for p in self.proposals for n in p.normals], np.concatenate(shares))
        cost = self.target.work + self.program.work + len(mixture.normals) * self.frame.dim**2 / 8
        most, wanted = affordable(_WORK, cost, *_FINAL), float(_FINAL[0])
        parts: list[tuple[Array, ...]] = []
        while True:
            while len(parts) * _FINAL[0] < wanted:
                parts.append(self._drawn(mixture, _FINAL[0])[1:])
            outputs, ratios = map(np.concatenate, zip(*parts, strict=True))
            found = outputs[:, :-1], special.softmax(ratios)
            growth, count = shortfall(*found) ** 2, len(parts) * _FINAL[0]
            if not growth > 1 or count >= most:
                return found
            wanted = min(most, _SPARE * growth * count)


def _widened(normal: Normal, extra: int) -> Normal:
    root = linalg.block_diag(normal.full_root.reshape(normal.dim, normal.dim), np.eye(extra))
    size = normal.dim + extra
    return Normal(np.r_[normal.mean, np.zeros(extra)], root.reshape(size, size))


def _with_noise_as_input(outputs: Sequence[Node]) -> tuple[Node, list[Node]]:
    """An input for the standard normals that the outputs read, and the outputs in terms of it."""
    symbols: list[Node] = []

    def new(size: int) -> Node:
        symbols.append(symbol("noise", size))
        return symbols[-1]

    nodes = inverted(outputs, new)
    joined = concat([(node, 1) for node in nodes])
    used = {z: _read(joined, len(nodes), z) for z in symbols}
    tilted = [z for z in symbols if used[z].sum() <= _MAX_NOISE / len(symbols)]
    noise = symbol("noise", sum(used[z].sum() for z in tilted))
    padded, start = concat([(noise, noise.size), (const(0), 1)]), 0
    values = {z: standard_normal(z.size) for z in symbols}
    for z in tilted:
        values[z] = gather(padded, np.where(used[z], start + np.cumsum(used[z]) - 1, noise.size))
        start += used[z].sum()
    return noise, substitute(nodes, values)


def _read(output: Node, size: int, z: Node) -> Array:
    try:
        return pattern(output, size, z).sum(axis=0) > 0
    except LinkError:
        return np.ones(z.size, bool)
