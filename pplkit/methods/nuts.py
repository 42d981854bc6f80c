"""The No-U-Turn sampler, run by nutpie on our log density."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm

from pplkit.checks.mcmc import divergence_check, growth_needed, mcmc_checks
from pplkit.checks.poles import without_poles
from pplkit.checks.survey import (
    anchor,
    cross_checks,
    dispersed_starts,
    finite_moments,
    sample_modes_check,
)
from pplkit.checks.tails import existence_check
from pplkit.clock import check_time
from pplkit.density.algebra import gather
from pplkit.density.backends import pointwise
from pplkit.density.linear import linear
from pplkit.density.node import Array, symbol
from pplkit.density.peak import Peak, stretch
from pplkit.density.program import blas, cores
from pplkit.density.rewrite import substitute
from pplkit.density.target import Target
from pplkit.errors import InputError, NotApplicableError
from pplkit.methods.posterior import Draws
from pplkit.methods.run import MAX_STORED, Names, Run, Seed, named_method, whole_number
from pplkit.results.fit import Fit

_MOST_DRAWS = 16_000
# Work in one gradient past which two threads gain more than they lose in passing the GIL.
_PARALLEL_WORK = 20_000
_STATS = {
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "step_size": "step_size",
    "depth": "tree_depth",
    "n_steps": "n_steps",
    "mean_tree_accept": "acceptance_rate",
}


def nuts(
    model: pm.Model | None = None,
    *,
    draws: int | None = None,
    tune: int = 500,
    chains: int = 4,
    target_accept: float = 0.85,
    random_seed: Seed = None,
    progressbar: bool = True,
    var_names: Names = None,
) -> Fit:
    """Sample with NUTS, and enforce its diagnostics.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    draws : int, optional
        Draws in each chain. By default 1,000, or up to 16,000 if the checks need more.
    tune, chains, target_accept
        As in `pm.sample`.
    random_seed, progressbar, var_names
        As for `laplace`.

    Returns
    -------
    Fit
        With R-hat, ESS, Monte Carlo error, divergences and other modes as checks.

    Raises
    ------
    DiscreteVariableError, ImproperPosteriorError, TooLargeError

    References
    ----------
    Hoffman and Gelman (2014). The No-U-Turn sampler.
    """
    return named_method(
        "nuts",
        progressbar,
        lambda: run_nuts(Run(model, random_seed, draws, var_names), tune, chains, target_accept),
    )


def run_nuts(run: Run, tune: int = 500, chains: int = 4, target_accept: float = 0.85) -> Fit:
    tune, chains = whole_number("tune", tune, 0), whole_number("chains", chains, 1)
    if not 0 < target_accept < 1:
        raise InputError(f"target_accept must lie between 0 and 1; got {target_accept!r}.")
    density, draws = run.density, run.draws or run.least_draws
    density.require_continuous("nuts")
    target = density.target
    run.require_room(chains * draws, [*run.var_names, *(v.name for v in density.variables)])
    run.clock.lap("compile")
    moments = finite_moments(density)
    mode = anchor(density)
    starts = dispersed_starts(density, 4 * chains, run.rng)
    slopes = target.logp_and_gradient(starts)[1]
    if not slopes.all(axis=1).any():  # nutpie scales its first steps by the gradient
        flat = ", ".join(target.names(~slopes.all(axis=0)))
        raise NotApplicableError(
            f"NUTS cannot start, as the density is flat in {flat}. Use pk.gibbs."
        )
    starts = starts[slopes.all(axis=1)]
    run.clock.lap("check")
    sampler = _Sampler(target, mode, starts, run.rng, 10 * chains * (draws + tune))
    run.clock.lap("compile")
    most = min(_MOST_DRAWS, MAX_STORED // (4 * chains * target.dim))
    while True:
        points, stats = sampler.sample(draws, tune, chains, target_accept, run.seed())
        values = density.natural(points.reshape(-1, target.dim))
        run.clock.lap("run")
        moments = without_poles(density, moments, values)
        watched = density.watched_values(values).reshape(chains, draws, -1)
        mixing = mcmc_checks(watched, run.columns(moments), "take more draws, or reparameterise")
        remedy = "raise target_accept, or use a non-centred parameterisation"
        divergences = divergence_check(stats["diverging"], remedy)
        run.clock.lap("check")
        growth = growth_needed(mixing)
        if run.draws or growth == 1 or not divergences.passed or draws * growth > most:
            break
        draws = min(most, int(np.ceil(draws * growth * 1.5 / 500)) * 500)
    checks = [sample_modes_check(density, values, chains), divergences, *mixing, existence_check()]
    checks += cross_checks(density, values, run.columns(moments))
    found = Draws.of(density, values, chains=chains)
    posterior = run.posterior(moments, make_draws=lambda: found, sample_stats=stats, is_chain=True)
    return run.finish("nuts", posterior, checks)


class _Sampler:
    """nutpie on coordinates that are centred, scaled and, if it helps, decorrelated."""

    def __init__(
        self, target: Target, mode: Peak, starts: Array, rng: np.random.Generator, calls: float
    ) -> None:
        import nutpie.compiled_pyfunc

        self.target, self.centre = target, mode.point
        self.root, self.starts = _whitening(target, mode, rng), starts
        z = symbol("z", target.dim)
        dense = self.root.ndim == 2
        x = (linear(self.root, z) if dense else z * self.root) + self.centre
        parts = {
            v.free: gather(x, np.arange(target.dim)[part]) for v, part in target.slices.items()
        }
        logp, slope = substitute([target.node, target.gradient_node], parts)
        slope = linear(self.root.T, slope) if dense else slope * self.root
        self.make = pointwise([z], [(logp, 1), (slope, target.dim)], calls)
        self.model = nutpie.compiled_pyfunc.from_pyfunc(
            target.dim,
            self._make_logp,
            lambda *_: lambda z: {"z": z},
            [np.dtype(float)],
            [(target.dim,)],
            ["z"],
            make_initial_point_fn=self._start,
        )

    def _make_logp(self) -> Callable[[Array], tuple[float, Array]]:
        function = self.make()

        def logp(z: Array) -> tuple[float, Array]:
            out = function(z)
            return out[0], out[1:]

        return logp

    def _start(self, seed: int) -> Array:
        """nutpie does not say which chain asks, so each takes a start at random."""
        offset = self.starts[np.random.default_rng(seed).integers(len(self.starts))] - self.centre
        return offset / self.root if self.root.ndim == 1 else np.linalg.solve(self.root, offset)

    def sample(
        self, draws: int, tune: int, chains: int, target_accept: float, seed: int
    ) -> tuple[Array, dict[str, Array]]:
        import nutpie

        finished = [0.0]

        def note(reports: Any) -> None:
            finished[0] = sum(chain.finished_draws for chain in reports) / (chains * (draws + tune))

        parallel = self.target.gradient_program.work > _PARALLEL_WORK
        with blas().limit(limits=1, user_api="blas"):
            job = nutpie.sample(
                self.model,
                draws=draws,
                tune=max(tune, 1),  # nutpie panics at 0
                chains=chains,
                cores=min(chains, cores()) if parallel else 1,
                seed=seed,
                target_accept=target_accept,
                save_warmup=False,
                progress_bar=False,
                progress_callback=note,
                blocking=False,
            )
            trace = _wait(job, lambda: check_time(finished[0]))
        stats = {ours: trace["sample_stats"][theirs].values for theirs, ours in _STATS.items()}
        return self.centre + stretch(self.root, trace["posterior"]["z"].values), stats


def _wait(job: Any, tick: Callable[[], None]) -> Any:
    """Wait in short spells, so that Ctrl-C and the time budget are noticed."""
    try:
        while True:
            try:
                return job.wait(timeout=0.1)
            except TimeoutError:
                tick()
    except BaseException as error:
        with suppress(BaseException):  # if it has failed already, this panics
            job.cancel()
        # A panic in nutpie's Rust code is not an Exception.
        if isinstance(error, RuntimeError) or type(error).__name__ == "PanicException":
            raise NotApplicableError(
                f"NUTS could not run on this model ({' '.join(str(error).split())}). Use pk.gibbs."
            ) from error
        raise


def _whitening(target: Target, mode: Peak, rng: np.random.Generator) -> Array:
    """The mode's covariance if it describes the posterior; else only its sds."""
    if not mode.is_mode or mode.root.ndim == 1:
        return mode.sd
    z = rng.standard_normal((32, target.dim))
    ratios = target.logp(mode.point + stretch(mode.root, z)) + (z**2).sum(axis=1) / 2
    low, high = np.quantile(np.maximum(ratios, -1e300), [0.25, 0.75])
    return mode.root if high - low < 2 + np.sqrt(target.dim) / 2 and low > -1e300 else mode.sd
