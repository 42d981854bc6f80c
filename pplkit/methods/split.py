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

import numpy as np
from arviz_stats.base import array_stats
from scipy.stats import gmean

from pplkit.density.target import GraphTarget
from pplkit.errors import NotApplicableError, SlowMixingError
from pplkit.geometry.bulk import main_peak
from pplkit.graph.derivatives import gradient
from pplkit.graph.evaluators.assembler import Slot
from pplkit.graph.node import const
from pplkit.graph.ops.moves import concat
from pplkit.methods.chains import Chain, advance
from pplkit.methods.markov import Stats, sampled_fit, starts_in
from pplkit.methods.run import Run, require_room
from pplkit.methods.split_sweep import QUARTER, Split, SplitSweep, steps_for
from pplkit.numerics.arrays import Array, affordable, evenly
from pplkit.numerics.skewed import Skewed
from pplkit.results.fit import Fit
from pplkit.structure.recentre import Recentred
from pplkit.structure.reduced import Reduced, reduced_of

# Jumps without a gradient suit no more coordinates than this.
MAX_SCALES = 12
_CHAINS = 4
# The sweeps in each stretch of tuning, and how fast the lengths of the moves adapt in it.
_TUNING = (30, 0.5), (60, 0.25), (120, 0.1)
# Where a sweep takes less work than this, tuning is up to this many times as long.
_CHEAP, _LONGER = 1e6, 4
# A sweep has as many jumps as cost this share of its turn, up to this many.
_JUMP_SHARE, _MOST_JUMPS = 1.0, 6
# The most draws that the jumps are fitted to.
_FITTED = 8000
# A difference is clear at this many standard errors, reckoned as if the draws were independent.
_CLEAR = 5
# Draws are kept so far apart that this share of them is effective, for up to so many sweeps.
_EFFECTIVE, _MOST_SWEEPS = 0.4, 96_000
# NUTS is the better sampler if less than the first of these shares of the sweeps is effective, or
# less than the second and an effective draw costs this many evaluations of the model's density.
_HOPELESS, _POOR, _NUTS_WORK = 0.02, 0.1, 200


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
    chains = _Chains(_split(space.target), inner, starts, Skewed.like(normal), run.rng)
    run.clock.lap("compile")
    share = chains.tune()
    is_dear = chains.sweep.work > _NUTS_WORK * run.density.target.work * share
    if not share >= (_POOR if is_dear else _HOPELESS):
        raise SlowMixingError(f"Jumps mix {space.target.names(~inner)} too slowly.")
    chains.repeats = repeats = max(1, round(_EFFECTIVE / share))
    plain, most = space.without_recentring(), _MOST_SWEEPS // repeats
    return sampled_fit(run, "split", plain, chains.sample, _CHAINS, "use pk.nuts", most, space)


def _split(target: GraphTarget) -> Split:
    if not isinstance(target, Recentred):
        return Split(target.inputs, [], target.node, const([]), const([]))
    inner = [v.free for v in target.effects]
    slopes = zip(gradient([(target.node, const(1))], inner), (x.size for x in inner), strict=True)
    scales = [x for x in target.inputs if x not in inner]
    return Split(scales, inner, target.node, concat(list(slopes)), target.effects_node)


class _Chains:
    """All the chains, which share their settings."""

    def __init__(
        self, split: Split, inner: Array, starts: Array, law: Skewed, rng: np.random.Generator
    ) -> None:
        self.inner, self.sweep = inner, SplitSweep(split, inner)
        self.chains = [Chain(self.sweep, stream) for stream in rng.spawn(len(starts))]
        sweep = self.sweep
        self._set(sweep.u, starts[:, inner])
        self._set(sweep.scales, starts[:, ~inner])
        self._set(sweep.sd, 1.0)
        self._set(sweep.step, QUARTER / 4)
        self._set(sweep.reach, 1.0)
        self.repeats, self._paths = 1, list[Array]()
        self._use(law)
        if not np.isfinite(self._get(sweep.logp)).all():
            raise NotApplicableError("The gradient is not finite where the chains would start.")

    def _get(self, slot: Slot) -> Array:
        return np.array([chain.memory[slot.span] for chain in self.chains])

    def _set(self, slot: Slot, values: Array | float) -> None:
        """For all the chains, or a row for each."""
        rows = np.broadcast_to(values, (len(self.chains), slot.size))
        for chain, row in zip(self.chains, rows, strict=True):
            chain.memory[slot.span] = row

    def _use(self, law: Skewed) -> None:
        """Take a new law for the jumps, and pool the lengths of the chains' moves."""
        sweep, self.law = self.sweep, law
        step, reach = (gmean(self._get(x), axis=None) for x in (sweep.step, sweep.reach))
        parts = law.centre, law.width, law.skew, law.normal.mean, law.normal.root.ravel()
        for slot, values in zip(sweep.law, parts, strict=True):
            self._set(slot, values)
        self._set(sweep.z, law.standardised(self._get(sweep.scales)))
        for slot in (sweep.reach, sweep.pace, sweep.jumps, sweep.repeats):
            self._set(slot, 0.0)
        self._set(sweep.logp, -np.inf)
        self._set(sweep.step, step)
        advance(self.chains, 1, record=False)
        turn = steps_for(step) * sweep.step_work
        jumps = affordable(_JUMP_SHARE * turn, sweep.jump_work, 1, _MOST_JUMPS)
        self._set(sweep.jumps, jumps)
        self._set(sweep.reach, reach)
        self._set(sweep.repeats, self.repeats)
        sweep.work = self.repeats * (turn + jumps * sweep.jump_work)

    def _follow(self, count: int) -> None:
        """Take the effects' mean and sd where those are clearly not a standard normal's."""
        sweep, clear = self.sweep, _CLEAR / (count * len(self.chains)) ** 0.5
        mean, squares = (self._get(x).mean(axis=0) / count for x in (sweep.sums, sweep.squares))
        sd = np.sqrt(np.maximum(squares - mean**2, 0))
        self._set(sweep.mean, np.where(np.abs(mean) > clear, mean, 0.0))
        self._set(sweep.sd, np.where((np.abs(sd - 1) > clear) & (sd > 0), sd, 1.0))

    def tune(self) -> float:
        """Returns the share of the last stretch's draws of the scales that were effective."""
        sweep = self.sweep
        for i, (length, pace) in enumerate(_TUNING):
            length *= affordable(_CHEAP, sweep.work, 1, _LONGER)
            self._set(sweep.pace, pace)
            advance(self.chains, length // 4, record=False)
            for slot in (sweep.sums, sweep.squares):
                self._set(slot, 0.0)
            path = advance(self.chains, length, record=True)[0][..., np.flatnonzero(~self.inner)]
            if i:
                self._follow(length)
            self._use(self.law.fitted(np.vstack(list(path))))
        self._paths.append(np.vstack(list(path)))
        ess = np.min(array_stats.ess(path.T, chain_axis=2, draw_axis=1, method="bulk"))
        import os

        if os.environ.get("DBG"):
            print(
                "steps",
                steps_for(self._get(sweep.step)[0]),
                "jumps",
                self._get(sweep.jumps)[0],
                sweep.work,
                "share",
                ess / path[..., 0].size,
                length,
            )
        return float(ess / path[..., 0].size)

    def sample(self, count: int) -> tuple[Array, Stats]:
        """In the variables' own coordinates. The jumps are first fitted to all earlier draws."""
        self._use(self.law.fitted(evenly(np.vstack(self._paths), _FITTED)))
        records = advance(self.chains, count, record=True)[0]
        self._paths += list(records[..., np.flatnonzero(~self.inner)])
        return records[..., :-2], {"diverging": records[..., -1] > 0, "lp": records[..., -2].copy()}
