"""Assemble a Gibbs sweep for the compiled kernel, and run chains of it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pplkit.clock import check_time
from pplkit.density import opcodes as op
from pplkit.density.machine import Assembler
from pplkit.density.model import Density
from pplkit.density.node import Array, ancestry
from pplkit.density.program import cores
from pplkit.structure.analysis import structure_of
from pplkit.structure.updates import Draw, Slice, updates

# Work done between looks at the clock, about a tenth of a second, and that pays for a thread.
_SPELL, _PARALLEL_WORK = 1e8, 2e7
# A slice step evaluates its density about this many times for each colour.
_EVALUATIONS = 6


class Sweep:
    """The code for one sweep, which ends by recording the quantities in `names`."""

    def __init__(self, density: Density, names: Sequence[str]) -> None:
        from pplkit.density.sweep import sweep

        self.density, self.kernel = density, sweep
        steps = updates(structure_of(density))
        self.slices = [step for step in steps if isinstance(step, Slice)]
        self._assembler = assembler = Assembler(
            [v.node for v in density.variables] + [s.position for s in self.slices]
        )
        self.places = assembler.fixed
        for step in steps:
            self._draw(step) if isinstance(step, Draw) else self._slice(step)
        recorded = [density.quantities[name] for name in names]
        at = assembler.emit([value.node for value in recorded])
        places = [at[v.node] + np.arange(v.size) * (v.node.size > 1) for v in recorded]
        self.width = sum(value.size for value in recorded)
        assembler.add(op.RECORD, 0, self.width, assembler.integers(np.concatenate(places)))
        self.work = assembler.work + self.width
        self.machine = assembler.finish()
        Chain(self, density.target.start, np.random.default_rng(0)).fill(np.empty((0, 0)), False)

    def _draw(self, step: Draw) -> None:
        at = self._assembler.emit(step.values)
        for variable, value in zip(step.variables, step.values, strict=True):
            self._assembler.copy(value, at, self.places[variable.node], variable.size)

    def _slice(self, step: Slice) -> None:
        assembler, x = self._assembler, step.position
        if step.refresh:
            assembler.copy(step.refresh, assembler.emit([step.refresh]), self.places[x], x.size)
        # What does not depend on the position is computed once, before the loop.
        inside = ancestry([step.logp, step.value], through=[x])
        at = assembler.emit([arg for node in inside for arg in node.args if x not in arg.sources])
        top, before = len(assembler.rows), assembler.work
        at = assembler.emit([step.logp], at)
        assembler.work += (
            (assembler.work - before + 10 * x.size / len(step.colours))
            * _EVALUATIONS
            * len(step.colours)
        )
        state = assembler.reserve(
            op.SLICE_FIELDS * x.size + 1,
            np.r_[np.ones(x.size), np.zeros((op.SLICE_FIELDS - 1) * x.size + 1)],
        )
        ends = np.cumsum([0] + [colour.size for colour in step.colours])
        colours = assembler.integers(np.concatenate([[len(step.colours)], ends, *step.colours]))
        assembler.add(
            op.SLICE, self.places[x], x.size, at[step.logp], step.logp.size > 1, state, colours, top
        )
        assembler.copy(
            step.value,
            assembler.emit([step.value], at),
            self.places[step.variable.node],
            step.variable.size,
        )


class Chain:
    """One chain's memory and random stream."""

    def __init__(self, sweep: Sweep, start: Array, rng: np.random.Generator) -> None:
        self.sweep, self.rng, self.memory = sweep, rng, sweep.machine.memory.copy()
        density = sweep.density
        values = np.hstack(density.natural(start[None]))[0]
        self._size = values.size
        self.memory[: values.size] = values
        for step in sweep.slices:
            at, position = sweep.places[step.position], start[density.target.slices[step.variable]]
            self.memory[at : at + position.size] = position + 0.5 * step.variable.discrete

    @property
    def state(self) -> Array:
        """The natural values of all variables, end to end."""
        return self.memory[: self._size].copy()

    def fill(self, rows: Array, adapt: bool) -> None:
        """One sweep for each row."""
        machine, place = self.sweep.machine, np.zeros(2, np.int64)
        while not self.sweep.kernel(
            machine.code, machine.ints, self.memory, self.rng, rows, place, adapt
        ):
            machine.call(place[0], self.memory)
            place[0] += 1


def advance(chains: list[Chain], count: int, record: bool, stops: int = 1) -> tuple[Array, Array]:
    """Run `count` sweeps of each chain, tuning unless they are recorded.

    Returns the records and the full state at `stops` evenly spaced times, both chain by chain.
    """
    sweep = chains[0].sweep
    out = np.empty((len(chains), count, sweep.width if record else 0))
    marks = np.linspace(0, count, stops + 1).astype(int)[1:]
    cost = sweep.work + 3e4 * len(sweep.machine.calls)
    ends = np.union1d(marks, np.arange(0, count, max(1, int(_SPELL / cost / len(chains)))))
    parallel = count * sweep.work > _PARALLEL_WORK and not sweep.machine.calls
    states = []
    with ThreadPoolExecutor(cores()) as pool:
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
    return np.split(
        states.reshape(-1, states.shape[-1]),
        np.cumsum([v.size for v in density.variables])[:-1],
        axis=1,
    )
