"""Adaptive importance sampling from a mixture of Student t distributions.

References
----------
Cappé, Douc, Guillin, Marin and Robert (2008). Adaptive importance sampling in general mixture
classes. Vehtari, Simpson, Gelman, Yao and Gabry (2024). Pareto smoothed importance sampling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from arviz_stats.base import array_stats
from scipy import special
from scipy.stats import qmc

from pplkit.clock import check_time
from pplkit.density.node import Array
from pplkit.density.peak import stretch
from pplkit.density.target import Target
from pplkit.results.checks import Check
from pplkit.results.fit import Evidence

# Past this many coordinates no proposal is close enough for weights to be of use.
MAX_DIM = 1000
MAX_K = 0.7
# The usual limit on k holds only while the ESS is this share of the draws. With a poorer proposal
# the tails of hierarchical models were missed, by 14% in an sd, at k near 0.6.
_CLOSE, _STRICT_K = 0.3, 0.3
MIN_ESS = 400
_ROUNDS = 10
# Each component sends this share of its draws much further out, to keep the weights bounded.
_SCOUTS, _SCOUT_DOF, _SCOUT_REACH = 0.08, 3.0, 1.5
# Elementwise operations that one call may spend, and the draws that it may take.
_BUDGET, _MAX_DRAWS = 2e9, 2**17


def normal_points(count: int, dim: int, rng: np.random.Generator) -> Array:
    """Standard normal draws, spread evenly by a scrambled Sobol sequence."""
    if not 0 < dim <= MAX_DIM:
        return rng.standard_normal((count, dim))
    cube = qmc.Sobol(dim, rng=rng).random_base2(int(np.ceil(np.log2(count))))[:count]
    return special.ndtri(cube + 2.0**-31)  # the middle of each cell, so never 0


@dataclass(frozen=True)
class Component:
    """A Student t with about the covariance `root @ root.T`, a little heavier in the tails."""

    mean: Array
    root: Array
    share: float

    @property
    def dof(self) -> float:
        return 8.0 + 3 * self.mean.size  # more in high dimensions, where the radius matters more

    @property
    def sd(self) -> Array:
        return self.root if self.root.ndim == 1 else np.linalg.norm(self.root, axis=1)

    def marginal(self, kept: Array) -> "Component":
        """For the coordinates marked `kept`."""
        root = self.root[kept]
        if root.ndim == 2 and not kept.all():
            root = np.linalg.qr(root.T, mode="r").T
        return Component(self.mean[kept], root, self.share)

    def draw(self, z: Array, rng: np.random.Generator) -> Array:
        scout = rng.random(len(z)) < _SCOUTS
        dof = np.where(scout, _SCOUT_DOF, self.dof)
        radius = np.sqrt(dof / rng.chisquare(dof)) * np.where(scout, _SCOUT_REACH, 1)
        return self.mean + stretch(self.root, z * radius[:, None])

    def logpdf(self, points: Array) -> Array:
        d, offsets = self.mean.size, points - self.mean
        if self.root.ndim == 1:
            z, log_volume = offsets / self.root, np.log(self.root).sum()
        else:
            z, log_volume = offsets @ np.linalg.inv(self.root).T, np.linalg.slogdet(self.root)[1]
        squared = np.einsum("ij,ij->i", z, z)

        def student(dof: float, reach: float) -> Array:
            constant = special.gammaln((dof + d) / 2) - special.gammaln(dof / 2)
            constant -= d / 2 * np.log(dof * np.pi * reach**2)
            return constant - (dof + d) / 2 * np.log1p(squared / (dof * reach**2))

        main, scouts = student(self.dof, 1), student(_SCOUT_DOF, _SCOUT_REACH)
        return np.logaddexp(main + np.log1p(-_SCOUTS), scouts + np.log(_SCOUTS)) - log_volume


@dataclass(frozen=True)
class Weighted:
    """Draws from `proposal` with the logs of their importance ratios."""

    proposal: list[Component]
    points: Array
    log_ratios: Array

    @cached_property
    def weights(self) -> Array:
        if not np.isfinite(self.log_ratios).any():
            return np.zeros(len(self.points))
        return special.softmax(self.log_ratios)

    @cached_property
    def ess(self) -> float:
        return float(1 / (self.weights @ self.weights)) if self.weights.any() else 0.0

    @cached_property
    def pareto_k(self) -> float:
        return pareto_k(self.log_ratios)

    @property
    def evidence(self) -> Evidence:
        n = len(self.points)
        value = special.logsumexp(self.log_ratios) - np.log(n)
        return Evidence(
            float(value), float(np.sqrt(max(1 / self.ess - 1 / n, 0))), "importance sampling"
        )

    def checks(self, remedy: str, failure: bool | None = False) -> list[Check]:
        """`failure` is what a bad value means: the fit is wrong, or (None) it cannot be judged."""
        k, n = self.pareto_k, len(self.points)
        limit = MAX_K if self.ess >= _CLOSE * n else _STRICT_K
        # k describes only the shape of the largest weights, so it is moot if they are all slight.
        tame = k <= limit or self.weights.max() < 3 / n
        heavy = (
            f"the importance weights have {'a light enough' if tame else 'too heavy a'} tail "
            f"(Pareto k {k:.2f})"
        )
        worth = f"{n:,} importance draws are worth {self.ess:,.0f} from the posterior"
        return [
            Check(
                "importance ESS", self.ess >= MIN_ESS or failure, self.ess, MIN_ESS, worth, remedy
            ),
            Check("Pareto k", tame or failure, k, limit, heavy, remedy),
        ]


def pareto_k(log_ratios: Array) -> float:
    """The shape of the ratios' upper tail; above 0.7 their mean cannot be estimated."""
    finite = log_ratios[np.isfinite(log_ratios)]
    if finite.size < 100:
        return np.inf
    if np.ptp(np.sort(finite)[-20:]) < 1e-9:  # ArviZ refuses weights that are all the same
        return -np.inf
    with np.errstate(all="ignore"):
        k = float(array_stats.psislw(-finite)[1])  # psislw negates its input
    return np.inf if np.isnan(k) else k


def _log_joint(proposal: Sequence[Component], points: Array) -> Array:
    return np.array([np.log(c.share) + c.logpdf(points) for c in proposal])


def _sample(
    target: Target, proposal: list[Component], count: int, rng: np.random.Generator
) -> Weighted:
    check_time()
    ends = np.round(np.cumsum([c.share for c in proposal]) * count).astype(int)
    z = np.split(normal_points(count, target.dim, rng), ends[:-1])
    points = np.vstack([c.draw(part, rng) for c, part in zip(proposal, z, strict=True)])
    log_proposal = np.logaddexp.reduce(_log_joint(proposal, points), axis=0)
    return Weighted(proposal, points, target.logp(points) - log_proposal)


def _normalised(proposal: Sequence[Component]) -> list[Component]:
    """Give every component draws enough to show its true mass."""
    shares = np.array([c.share for c in proposal])
    shares = 0.9 * shares / shares.sum() + 0.1 / len(shares)
    return [replace(c, share=share) for c, share in zip(proposal, shares, strict=True)]


def _adapted(sample: Weighted) -> list[Component]:
    """One EM step, on weights flattened until enough draws count."""
    dim, power = sample.points.shape[1], 1.0
    enough = min(len(sample.points) / 4, (40 + 4 * dim) * len(sample.proposal))
    while (
        flat := replace(sample, log_ratios=power * sample.log_ratios)
    ).ess < enough and power > 1e-6:
        power *= 0.6
    memberships = special.softmax(_log_joint(sample.proposal, sample.points), axis=0)
    out = []
    for component, weights in zip(sample.proposal, memberships * flat.weights, strict=True):
        share = weights.sum()
        if share > 1e-12:
            weights = weights / share
            root = np.diag(component.root) if component.root.ndim == 1 else component.root
            z = (sample.points - component.mean) @ np.linalg.inv(root).T
            count, centre = 1 / (weights @ weights), weights @ z
            cov = (z - centre).T @ ((z - centre) * weights[:, None])
            # Keep only as much of the change as stands out from its own sampling noise.
            change = cov - np.eye(dim)
            trust = np.clip(1 - dim * (dim + 1) / count / max((change**2).sum(), 1e-300), 0, 1)
            trust = min(trust, count / (count + dim))
            mean = component.mean + root @ centre * count / (count + 2)
            component = Component(
                mean, root @ np.linalg.cholesky(np.eye(dim) + trust * change), share
            )
        out.append(replace(component, share=max(share, 1e-12)))
    return _normalised(out)


def importance_sample(
    target: Target, start: Sequence[Component], rng: np.random.Generator
) -> Weighted:
    """Adapt the mixture `start` while that helps, then take a fresh sample from the best found."""
    affordable = _BUDGET / 8 / _cost(target, start)
    count = 2 ** int(
        np.log2(np.clip(affordable, 1024, max(2048, 32 * target.dim, 256 * len(start))))
    )
    sample = best = _sample(target, _normalised(start), count, rng)
    if sample.ess > 0.6 * count:  # nothing was chosen by looking at it, so it can be kept
        return sample
    setbacks = 0
    for _ in range(_ROUNDS):
        if (
            not sample.ess
            or best.ess > 0.6 * count
            or setbacks > (1 if best.ess > 0.1 * count else 3)
        ):
            break
        sample = _sample(target, _adapted(sample), count, rng)
        setbacks += sample.ess < 1.15 * best.ess
        best = sample if sample.ess > best.ess else best
    return _sample(target, best.proposal, count, rng)


def _cost(target: Target, proposal: Sequence[Component]) -> float:
    return 10 + target.work + len(proposal) * target.dim * (10 + target.dim / 4)


def extended(
    target: Target, sample: Weighted, ess: float, rng: np.random.Generator, width: int
) -> Weighted:
    """More draws, towards that ESS, as far as time and room for `width` columns allow."""
    have = len(sample.points)
    most = int(
        np.clip(
            _BUDGET / _cost(target, sample.proposal), 4096, np.clip(3e7 / width, 4096, _MAX_DRAWS)
        )
    )
    wanted = have * ess / max(sample.ess, 1e-9)
    futile = sample.ess >= MIN_ESS and sample.ess < _CLOSE * have / 2 and sample.pareto_k > 0.5
    if futile or sample.ess >= ess or have >= most or wanted * MIN_ESS / ess > most:
        return sample
    count = max(1024, int(np.ceil((min(wanted, most) - have) / 1024)) * 1024)
    more = _sample(target, sample.proposal, count, rng)
    return Weighted(
        sample.proposal,
        np.vstack([sample.points, more.points]),
        np.r_[sample.log_ratios, more.log_ratios],
    )
