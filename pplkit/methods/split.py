"""Sample a hierarchy in its recentred coordinates: the scales and the effects in turn.

There the two are nearly independent, and the effects nearly standard normal. So the scales can
make long jumps with no gradient, and Hamiltonian steps for the effects can turn the normal part
exactly. The factorisation is never differentiated. If the effects were integrated out, only the
jumps are left.

References
----------
Shahbaba, Lan, Johnson and Neal (2014). Split Hamiltonian Monte Carlo.
Grumitt, Karamanis and Seljak (2024). Sequential Kalman tuning of the t-preconditioned
Crank-Nicolson algorithm.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from arviz_stats.base import array_stats

from pplkit.clock import check_time
from pplkit.density.target import GraphTarget
from pplkit.errors import NotApplicableError, SlowMixingError
from pplkit.geometry.bulk import main_peak
from pplkit.methods.markov import Stats, sampled_fit, starts_in
from pplkit.methods.run import Run, require_room
from pplkit.methods.staged import stages, threads
from pplkit.numerics.arrays import Array
from pplkit.numerics.skewed import Skewed
from pplkit.results.fit import Fit
from pplkit.structure.reduced import Reduced, reduced_of

# Jumps without a gradient suit no more coordinates than this.
MAX_SCALES = 12
_CHAINS = 4
# Iterations of each stretch of tuning. After all but the last, the jumps are fitted to it.
_TUNING = 60, 120, 240, 200
# The acceptance rates aimed at, and how fast the lengths of the moves adapt to them.
_JUMP_RATE, _TURN_RATE, _ADAPTING = 0.3, 0.85, 0.2
# A quarter turn gives a standard normal a fresh draw. It takes at most this many steps, each
# varied in length over this share so that no path is periodic.
_QUARTER, _MAX_STEPS, _JITTER = np.pi / 2, 24, 0.3
# An error in energy that is a divergence, as in Stan.
_DIVERGENT = 1000
# The jumps' degrees of freedom.
_DOF = 8
# A difference is clear at this many standard errors, reckoned as if the draws were independent.
_CLEAR = 5
# Draws are kept so far apart that this share of them is effective. If that takes more iterations
# than `_HOPELESS` for each, or `_MOST_ITERATIONS` in a chain, NUTS is the better sampler.
_EFFECTIVE, _HOPELESS, _MOST_ITERATIONS = 0.5, 8, 24_000


def _require_few_scales(space: Reduced) -> None:
    target, inner = space.target, space.inner
    if not space.is_hierarchy:
        raise NotApplicableError("There are no effects with a learnt prior.")
    if (count := (~inner).sum()) > MAX_SCALES:
        raise NotApplicableError(
            f"{target.names(~inner)} have {count} coordinates, past its limit of {MAX_SCALES}."
        )


def run_split(run: Run) -> Fit:
    space = reduced_of(run.density)
    _require_few_scales(space)
    inner = space.inner
    require_room(_CHAINS * (run.draws or run.least_draws), run.sizes())
    run.clock.lap("compile")
    normal = main_peak(run.density).normal.marginal(~inner)
    starts = starts_in(space, _CHAINS, run.rng)
    if inner.any():
        starts[:, inner] /= np.maximum(1, starts[:, inner].std(axis=1, keepdims=True))
    run.clock.lap("check")
    chains = _Chains(space.target, inner, starts, Skewed.like(normal), run.rng)
    run.clock.lap("compile")
    chains.tune()
    plain, most = space.without_recentring(), _MOST_ITERATIONS // chains.spacing
    return sampled_fit(run, "split", plain, chains.sample, _CHAINS, "use pk.nuts", most, space)


class _Chains:
    """All chains, moved together. A row of `state` is its first stage's results and its effects."""

    def __init__(
        self,
        target: GraphTarget,
        inner: Array,
        starts: Array,
        law: Skewed,
        rng: np.random.Generator,
    ) -> None:
        self.target, self.inner, self.law, self.rng = target, inner, law, rng
        self.prepare, self.evaluate = stages(target, len(starts))
        self.effects, dim = slice(self.prepare.width, None), int(inner.sum())
        self.slopes, self.placed = slice(1, 1 + dim), slice(1 + dim, None)
        self.scales = np.ascontiguousarray(starts[:, ~inner])
        with threads() as pool:
            self.state = np.hstack([self.prepare(self.scales, pool), starts[:, inner]])
            self.found = self.evaluate(self.state, pool)
        if not np.isfinite(self.found).all():
            raise NotApplicableError("The gradient is not finite where the chains would start.")
        self.reach, self.step, self.spacing = 1.0, _QUARTER / 4, 1
        self.mean, self.sd = np.zeros(dim), np.ones(dim)  # of the normal that is turned exactly

    def _accept(self, gain: Array, state: Array, found: Array) -> tuple[Array, float]:
        """Which chains moved, and the mean chance of it."""
        valid = np.isfinite(found).all(axis=1) & ~np.isnan(gain)
        chance = np.where(valid, np.exp(np.minimum(gain, 0)), 0)
        moved = self.rng.random(len(gain)) < chance
        self.state[moved], self.found[moved] = state[moved], found[moved]
        return moved, float(chance.mean())

    def _jump(self, pool: ThreadPoolExecutor) -> float:
        """A move of the scales that leaves a skewed Student t as it is."""
        z, before = self.law.standardised(self.scales)
        count, dim = z.shape
        squares = (z * z).sum(axis=1)
        spread = np.sqrt((_DOF + squares) / self.rng.chisquare(_DOF + dim, count))[:, None]
        z = np.sqrt(1 - self.reach**2) * z + self.reach * spread * self.rng.normal(size=z.shape)
        scales, after = self.law.at(z)
        state = np.hstack([self.prepare(scales, pool), self.state[:, self.effects]])
        found = self.evaluate(state, pool)
        tails = (_DOF + dim) / 2 * np.log((_DOF + (z * z).sum(axis=1)) / (_DOF + squares))
        gain = found[:, 0] - self.found[:, 0] + tails + after - before
        moved, chance = self._accept(gain, state, found)
        self.scales[moved] = scales[moved]
        return chance

    def _turn(self, pool: ThreadPoolExecutor) -> tuple[float, Array]:
        """A Hamiltonian move of the effects: its chance, and which chains diverged."""
        if not self.inner.any():
            return _TURN_RATE, np.zeros(len(self.state), bool)
        state, found = self.state.copy(), self.found
        u = (state[:, self.effects] - self.mean) / self.sd
        p = self.rng.standard_normal(u.shape)
        energy = np.einsum("ij,ij->i", p, p) / 2 - found[:, 0]
        steps = min(int(np.ceil(_QUARTER / self.step)), _MAX_STEPS)
        step = min(self.step, _QUARTER / steps) * (1 + _JITTER * (self.rng.random() - 0.5))
        cos, sin = np.cos(step), np.sin(step)
        for i in range(steps):
            p += (step if i else step / 2) * (found[:, self.slopes] * self.sd + u)
            u, p = cos * u + sin * p, cos * p - sin * u
            state[:, self.effects] = self.mean + self.sd * u
            found = self.evaluate(state, pool)
        p += step / 2 * (found[:, self.slopes] * self.sd + u)
        gain = energy - (np.einsum("ij,ij->i", p, p) / 2 - found[:, 0])
        return self._accept(gain, state, found)[1], ~(gain > -_DIVERGENT)

    def _follow(self, effects: Array) -> None:
        """Take their mean and sd where those are clearly not a standard normal's."""
        mean, sd, clear = effects.mean(axis=0), effects.std(axis=0), _CLEAR / len(effects) ** 0.5
        self.mean = np.where(np.abs(mean) > clear, mean, 0.0)
        self.sd = np.where((np.abs(sd - 1) > clear) & (sd > 0), sd, 1.0)

    def tune(self) -> None:
        with threads() as pool:
            for i, length in enumerate(_TUNING):
                path = np.empty((length, *self.scales.shape))
                effects = np.empty((length, len(self.scales), self.sd.size), np.float32)
                for t in range(length):
                    check_time()
                    pace = _ADAPTING / np.sqrt(1 + t / 10)
                    self.step *= np.exp(2 * pace * (self._turn(pool)[0] - _TURN_RATE))
                    self.reach *= np.exp(2 * pace * (self._jump(pool) - _JUMP_RATE))
                    self.step, self.reach = min(self.step, _QUARTER), min(self.reach, 1.0)
                    path[t], effects[t] = self.scales, self.state[:, self.effects]
                if i + 1 < len(_TUNING):
                    self.law = self.law.fitted(path[length // 4 :].reshape(-1, path.shape[2]))
                    if i:
                        self._follow(np.vstack(list(effects[length // 4 :])))
            ess = np.min(array_stats.ess(path.T, chain_axis=1, draw_axis=2, method="bulk"))
        spacing = _EFFECTIVE * len(path) * len(self.scales) / ess
        if not spacing <= _HOPELESS:
            raise SlowMixingError(f"Jumps mix {self.target.names(~self.inner)} too slowly.")
        self.spacing = max(1, round(spacing))

    def sample(self, count: int) -> tuple[Array, Stats]:
        """In the variables' own coordinates."""
        inner, chains = self.inner, len(self.scales)
        points, logp = np.empty((chains, count, inner.size)), np.empty((chains, count))
        diverging = np.zeros((chains, count), bool)
        places = np.flatnonzero(inner), np.flatnonzero(~inner)
        with threads() as pool:
            for t in range(count):
                check_time(t / count)
                for _ in range(self.spacing):
                    diverging[:, t] |= self._turn(pool)[1]
                    self._jump(pool)
                points[:, t, places[0]] = self.found[:, self.placed]
                points[:, t, places[1]], logp[:, t] = self.scales, self.found[:, 0]
        return points, {"diverging": diverging, "lp": logp}
