"""Assemble a Gibbs sweep for the compiled kernel, and run chains of it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pplkit.cache import cached
from pplkit.clock import check_time
from pplkit.density.model import Density
from pplkit.density.prior import prior_points
from pplkit.geometry.bulk import jumping
from pplkit.graph.evaluators import opcodes as op
from pplkit.graph.evaluators.assembler import Assembler
from pplkit.graph.evaluators.machine import Worker, compiled_module
from pplkit.graph.node import ancestry
from pplkit.numerics.arrays import Array, split
from pplkit.structure.analysis import structure_of
from pplkit.structure.updates import Draw, Slice, updates
from pplkit.threads import cores, one_blas_thread

# Work done between looks at the clock, about a tenth of a second, and that pays for a thread.
_SPELL, _PARALLEL_WORK = 1e8, 2e7
# A slice step evaluates its density about this many times for each colour.
_EVALUATIONS = 6
# The work in moving one element's slice step on, and in a call back to Python.
_STEP_WORK, _CALLBACK_WORK = 10, 3e4
# The draws from a prior, and the quantiles of them, that give its width.
_PRIOR_DRAWS, _SPAN = 256, (0.02, 0.98)


class Sweep:
    """The code for one sweep, which ends by recording the quantities in `names`."""

    def __init__(self, density: Density, names: Sequence[str]) -> None:
        self.density, self.kernel = density, compiled_module("sweep").sweep
        steps = updates(structure_of(density))
        self.slices = [step for step in steps if isinstance(step, Slice)]
        self._assembler = assembler = Assembler(
            [v.node for v in density.variables] + [s.position for s in self.slices]
        )
        self.places = assembler.fixed
        for step in steps:
            self._draw(step) if isinstance(step, Draw) else self._slice(step)
        recorded = [density.quantities[name] for name in names]
        slots = assembler.emit([value.node for value in recorded])
        places = [
            slot.place + np.arange(value.size) * (slot.size > 1)
            for slot, value in zip(slots, recorded, strict=True)
        ]
        self.width = sum(value.size for value in recorded)
        assembler.add(op.RECORD, 0, self.width, assembler.integers(np.concatenate(places)))
        self.work = assembler.work + self.width
        self.machine = assembler.finish()

    def _draw(self, step: Draw) -> None:
        for variable, slot in zip(step.variables, self._assembler.emit(step.values), strict=True):
            self._assembler.copy(slot, self.places[variable.node])

    def _slice(self, step: Slice) -> None:
        assembler, x = self._assembler, step.position
        if step.refresh:
            assembler.copy(assembler.emit([step.refresh])[0], self.places[x])
        # What does not depend on the position is computed once, before the loop.
        inside = ancestry([step.logp, step.value], through=[x])
        outside = [arg for node in inside for arg in node.args if x not in arg.sources]
        known = dict(zip(outside, assembler.emit(outside), strict=True))
        top, before, count = assembler.position, assembler.work, len(step.colours)
        logp, value = assembler.emit([step.logp, step.value], known)
        assembler.work += _EVALUATIONS * (count * (assembler.work - before) + _STEP_WORK * x.size)
        fields = np.zeros(op.SLICE_FIELDS * x.size + 1)
        fields[: x.size] = 1  # the first widths
        if step.variable in jumping(self.density):  # so that a step can reach any tread
            prior = prior_points(self.density, _PRIOR_DRAWS, np.random.default_rng(0))
            ends = np.quantile(prior[:, self.density.target.slices[step.variable]], _SPAN, axis=0)
            fields[op.LEAST_WIDTH * x.size :][: x.size] = ends[1] - ends[0]
        ends = np.cumsum([0] + [colour.size for colour in step.colours])
        colours = assembler.integers(np.concatenate([[count], ends, *step.colours]))
        state = assembler.constant(fields)
        assembler.add(op.SLICE, self.places[x], x.size, logp, logp.size > 1, state, colours, top)
        assembler.copy(value, self.places[step.variable.node])


@cached
def sweep_of(density: Density, names: tuple[str, ...]) -> Sweep:
    return Sweep(density, names)


class Chain:
    """One chain's memory and random stream."""

    def __init__(self, sweep: Sweep, start: Array, rng: np.random.Generator) -> None:
        self.sweep, self.rng, self.worker = sweep, rng, Worker(sweep.machine)
        self.memory, density = self.worker.memory, sweep.density
        values = np.hstack(density.natural(start[None]))[0]
        self._size = values.size
        self.memory[: values.size] = values
        for step in sweep.slices:
            position = start[density.target.slices[step.variable]]
            self.memory[sweep.places[step.position].span] = position + 0.5 * step.variable.discrete

    @property
    def state(self) -> Array:
        """The natural values of all variables, end to end."""
        return self.memory[: self._size].copy()

    def fill(self, rows: Array, adapt: bool) -> None:
        """One sweep for each row."""
        self.sweep.kernel(self.worker.address, self.rng, rows, adapt)
        self.worker.raise_any_error()


def advance(chains: list[Chain], count: int, record: bool, stops: int = 1) -> tuple[Array, Array]:
    """Run `count` sweeps of each chain, tuning unless they are recorded.

    Returns the records and the full state at `stops` evenly spaced times, both chain by chain.
    """
    sweep = chains[0].sweep
    out = np.empty((len(chains), count, sweep.width if record else 0))
    marks = np.linspace(0, count, stops + 1).astype(int)[1:]
    cost = sweep.work + _CALLBACK_WORK * len(sweep.machine.callbacks)
    ends = np.union1d(marks, np.arange(0, count, max(1, int(_SPELL / cost / len(chains)))))
    parallel = count * sweep.work > _PARALLEL_WORK and not sweep.machine.callbacks
    states = []
    with ThreadPoolExecutor(cores()) as pool, one_blas_thread():
        for start, end in zip([0, *ends], ends, strict=False):
            check_time(start / max(count, 1) if record else None)
            jobs = [
                (chain, rows[start:end], not record)
                for chain, rows in zip(chains, out, strict=True)
            ]
            list(
                (pool.map if parallel and cores() > 1 else map)(lambda job: Chain.fill(*job), jobs)
            )
            if end in marks:
                states.append([chain.state for chain in chains])
    return out, np.swapaxes(states, 0, 1)


def by_variable(density: Density, states: Array) -> list[Array]:
    """Each variable's values, a row for each state."""
    return split(states.reshape(-1, states.shape[-1]), [v.size for v in density.variables])
