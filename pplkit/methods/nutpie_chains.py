"""Run nutpie on a log density, through a C function so that no chain needs the GIL.

nutpie gives all chains of a call one pointer to their data, and our code needs memory of its own
for each. So each chain is a call. The classes used are private to nutpie, hence its pinned version.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from pplkit.clock import SPELL, check_time
from pplkit.density.interface import LogDensity
from pplkit.errors import NotApplicableError
from pplkit.graph.evaluators.assembler import assemble
from pplkit.graph.evaluators.machine import Machine, Worker
from pplkit.graph.node import symbol
from pplkit.numerics.arrays import Array
from pplkit.threads import cores, one_blas_thread

# nutpie's names for the statistics that are kept, and ArviZ's.
_STATS = {
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "step_size": "step_size",
    "depth": "tree_depth",
    "n_steps": "n_steps",
    "mean_tree_accept": "acceptance_rate",
}
# About how many numbers nutpie stores with each draw besides its coordinates.
STORED_STATS = 24


def machine_for(density: LogDensity) -> Machine:
    """Code for the log density and then its gradient."""
    x = symbol("x", density.dim)
    value, slopes = density.expression(x)
    return assemble([x], [(value, 1), (slopes, density.dim)])


class _Chain:
    """One chain, which starts to run as it is made. It tries its `starts` in turn."""

    def __init__(self, machine: Machine, starts: Array, **settings: Any) -> None:
        import nutpie
        from nutpie.compile_pymc import CompiledPyMCModel

        self.worker, self._progress = Worker(machine), [0]
        dim, pending, progress = starts.shape[1], cycle(starts), self._progress
        model = CompiledPyMCModel(
            compiled_logp_func=self.worker.kernel["log_density"],
            compiled_expand_func=self.worker.kernel["keep_point"],
            initial_point_func=lambda seed: next(pending).copy(),
            user_data=self.worker.header,
            n_expanded=dim,
            shape_info=(["x"], None, [(dim,)]),
            _n_dim=dim,
            _shapes={"x": (dim,)},
            **dict.fromkeys(["dims", "shared_data", "shared_var_keys", "_coords"], {}),  # noqa: RUF024
            **dict.fromkeys(["logp_func", "expand_func"]),
        )

        def note(reports: Any) -> None:
            progress[0] = reports[0].finished_draws

        self.job = nutpie.sample(
            model,
            chains=1,
            cores=1,
            progress_bar=False,
            progress_callback=note,
            blocking=False,
            return_raw_trace=True,
            **settings,
        )

    @property
    def finished_draws(self) -> int:
        return self._progress[0]

    def cancel(self) -> None:
        self.worker.halt()
        with suppress(BaseException):  # if it has failed already, this panics
            self.job.cancel()


def sample_chains(
    machine: Machine,
    starts: Sequence[Array],
    seeds: Sequence[int],
    draws: int,
    tune: int,
    **options: Any,
) -> tuple[Array, dict[str, Array]]:
    """Draws of shape (chains, draws, coordinates), and statistics. The `options` are nutpie's."""
    tune = max(tune, 1)  # nutpie panics at 0
    # Twice as many chains as cores keep them busy to the end, unless Python makes them take turns.
    at_once = 1 if machine.callbacks else 2 * cores()
    chains: list[_Chain] = []
    traces = []

    def done() -> float:
        return sum(chain.finished_draws for chain in chains) / (len(seeds) * (draws + tune))

    try:
        with one_blas_thread():
            for i in range(len(seeds)):
                for j in range(len(chains), min(i + at_once, len(seeds))):
                    settings = {"draws": draws, "tune": tune, **options}
                    chains.append(_Chain(machine, starts[j], seed=seeds[j], **settings))
                traces.append(_wait(chains[i], done))
    except BaseException:
        for chain in chains[len(traces) :]:
            chain.cancel()
        raise
    points = np.array([_column(found, "x").reshape(tune + draws, -1)[tune:] for found, _ in traces])
    return points, {
        ours: np.array([_column(stats, theirs)[tune:] for _, stats in traces])
        for theirs, ours in _STATS.items()
    }


def _wait(chain: _Chain, done: Callable[[], float]) -> tuple[Any, Any]:
    """Wait in short spells, so that Ctrl-C and the time budget are noticed."""
    while True:
        try:
            (draws,), (stats,) = chain.job.wait(timeout=SPELL).get_arrow_trace()
        except TimeoutError:
            check_time(done())
        except BaseException as error:
            chain.worker.raise_any_error()
            # A panic in nutpie's Rust code is not an Exception.
            if isinstance(error, RuntimeError) or type(error).__name__ == "PanicException":
                cause = " ".join(str(error).split())
                raise NotApplicableError(
                    f"NUTS could not run on this model ({cause}). Use pk.gibbs."
                ) from error
            raise
        else:
            chain.worker.raise_any_error()
            return draws, stats


def _column(batch: Any, name: str) -> Array:
    import pyarrow

    column = pyarrow.array(batch.column(name))
    return (column.flatten() if name == "x" else column).to_numpy(zero_copy_only=False)
