"""A recentred density in two stages, so that moving the effects repeats no factorisation."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from pplkit.density.target import GraphTarget
from pplkit.graph.derivatives import gradient
from pplkit.graph.evaluators.assembler import assemble
from pplkit.graph.evaluators.machine import Worker
from pplkit.graph.node import Node, ancestry, const, symbol, work_of
from pplkit.graph.ops.moves import concat, parts_of
from pplkit.graph.rewrite import cut_at, substitute
from pplkit.numerics.arrays import Array
from pplkit.structure.recentre import Recentred
from pplkit.threads import cores, one_blas_thread

# The work in one evaluation that repays handing it to a thread.
_PARALLEL_WORK = 2e5


class Stage:
    """A compiled function of one row for each chain."""

    def __init__(self, inputs: list[Node], outputs: list[tuple[Node, int]], chains: int) -> None:
        machine = assemble(inputs, outputs)
        self.work = work_of(node for node, _ in outputs)
        self.width = sum(size for _, size in outputs)
        count = min(cores(), chains) if self.work > _PARALLEL_WORK and not machine.callbacks else 1
        ends = np.linspace(0, chains, count + 1).astype(int)
        self._jobs = [(Worker(machine), slice(*ends[i : i + 2])) for i in range(count)]

    def __call__(self, rows: Array, pool: ThreadPoolExecutor) -> Array:
        out = np.empty((len(rows), self.width))
        (first, own), *others = self._jobs
        pending = [pool.submit(worker.fill, rows[part], out[part]) for worker, part in others]
        first.fill(rows[own], out[own])
        for job in pending:
            job.result()
        return out


def stages(target: GraphTarget, chains: int) -> tuple[Stage, Stage]:
    """All that depends on the outer coordinates alone; and from that and then the inner ones, the
    log density, its gradient by them, and the effects."""
    if not isinstance(target, Recentred):
        logp = symbol("logp", 1, finite=False)
        return Stage(target.inputs, [(target.node, 1)], chains), Stage([logp], [(logp, 1)], chains)
    inner = [v.free for v in target.effects]
    slopes = gradient([(target.node, const(1))], inner)
    outputs = [target.node, concat([(s, x.size) for s, x in zip(slopes, inner, strict=True)])]
    outputs.append(target.effects_node)
    inside = ancestry(outputs, through=inner)
    read = dict.fromkeys(arg for node in inside for arg in node.args)
    fixed = [node for node in read if node.sources.isdisjoint(inner) and not node.constant]
    outputs, symbols = cut_at(outputs, fixed)
    joined = symbol("fixed", sum(node.size for node in fixed), finite=False)
    parts = parts_of(joined, [node.size for node in fixed])
    logp, slope, effects = substitute(outputs, dict(zip(symbols, parts, strict=True)))
    dim = int(target.inner.sum())
    outer = [x for x in target.inputs if x not in inner]
    return (
        Stage(outer, [(node, node.size) for node in fixed], chains),
        Stage([joined, *inner], [(logp, 1), (slope, dim), (effects, dim)], chains),
    )


@contextmanager
def threads() -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor(cores()) as pool, one_blas_thread(), np.errstate(all="ignore"):
        yield pool
