"""A Deterministic that divides by something near zero may have no mean, however light the tails."""

from collections.abc import Sequence

import numpy as np

from pplkit.density.model import Density
from pplkit.density.node import Array, Node, Range, ancestry

_MAX_CROSSINGS = 256


def divisors(density: Density) -> list[tuple[str, Node]]:
    """What each Deterministic divides by, where that is continuous and may change sign."""
    found = []
    for name, (output, _) in density.watch.items():
        for node in ancestry([output]):
            if node.kind == "power" and node.data < 0 and not all(x.whole for x in node.sources):
                base = node.args[0]
                while base.is_map("abs") or (base.kind == "power" and base.data > 0):
                    base = base.args[0]
                found += [(name, base)] * (base.range == Range.ANY)
    return found


def without_poles(density: Density, moments: Array, values: Sequence[Array]) -> Array:
    """`moments`, lowered by how fast each Deterministic grows where a divisor crosses zero."""
    moments = moments.copy()
    for name, node in divisors(density):
        order = _pole_order(density, node, name, [v[:4000] for v in values])
        part = density.columns[name][0]
        moments[part] = np.minimum(
            moments[part], np.select([order > 0.95, order > 0.45], [0, 1], 2)
        )
    return moments


def _pole_order(density: Density, divisor: Node, name: str, values: list[Array]) -> Array:
    """For each element, p such that it grows as distance**-p towards a zero of the divisor."""
    signed = density.program([(divisor, divisor.size)])
    (draws,) = signed(*values)
    crossing = np.flatnonzero((draws.min(axis=0) < 0) & (draws.max(axis=0) > 0))[:_MAX_CROSSINGS]
    below, above = draws[:, crossing].argmin(axis=0), draws[:, crossing].argmax(axis=0)

    def between(t: Array) -> list[Array]:
        pairs = zip(density.variables, values, strict=True)
        return [x[below] + (not v.discrete) * t[:, None] * (x[above] - x[below]) for v, x in pairs]

    t = np.zeros(crossing.size)
    for step in 0.5 ** np.arange(1, 45):
        t += step * (signed(*between(t + step))[0][np.arange(t.size), crossing] < 0)
    quantity = density.program([density.watch[name]])
    with np.errstate(all="ignore"):
        growth = [
            np.log10(
                np.abs(
                    quantity(*between(t + side * 1e-10))[0] / quantity(*between(t + side * 1e-7))[0]
                )
            )
            / 3
            for side in (1, -1)
        ]
    return np.nan_to_num(growth, posinf=0).max(axis=(0, 1), initial=0)
