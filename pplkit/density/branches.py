"""The peaks of a density's parts: where a mixture's components would each put a mode."""

import numpy as np

from pplkit.density.algebra import apply, concat
from pplkit.density.climb import climb
from pplkit.density.derivatives import gradient
from pplkit.density.linear import total
from pplkit.density.node import Array, Node, ancestry, const, symbol
from pplkit.density.peak import Peak, shrink, stretch
from pplkit.density.program import Program
from pplkit.density.target import Target

# A longer branch has a row for each observation, and is no component of the parameters' density.
_MAX_BRANCH = 64


def _branches(output: Node) -> list[Node]:
    """The arguments of a maximum, as in a stable log-sum-exp, and the exponents in a plain one."""
    found: dict[Node, None] = {}
    for node in ancestry([output]):
        if node.is_map("maximum"):
            found |= dict.fromkeys(node.args)
        elif node.is_map("log", "log1p"):
            terms = list(node.args)
            while terms:
                term = terms.pop()
                if term.is_map("exp"):
                    found[term.args[0]] = None
                elif term.size <= _MAX_BRANCH and (
                    term.is_map("add", "mul") or term.kind in ("linear", "gather", "concat")
                ):
                    terms += term.args if len(found) + len(terms) < 4 * _MAX_BRANCH else ()
    return [node for node in found if node.sources and node.size <= _MAX_BRANCH][:_MAX_BRANCH]


def branch_tops(target: Target, base: Peak, most: int, rng: np.random.Generator) -> Array:
    """From `base`, climb each of up to `most` branches alone, and return where they end."""
    if "branches" not in target.memo:
        nodes, target.memo["branches"] = _branches(target.node), None
        if nodes:
            pick = symbol("pick", sum(node.size for node in nodes))
            chosen = total(apply("chain", pick, concat([(n, n.size) for n in nodes])), pick.size)
            slopes = gradient([(chosen, const(1))], target.inputs)
            outputs = [
                (chosen, 1),
                *((g, x.size) for g, x in zip(slopes, target.inputs, strict=True)),
            ]
            target.memo["branches"] = Program([*target.inputs, pick], outputs), pick.size
    if target.memo["branches"] is None:
        return np.empty((0, target.dim))
    program, size = target.memo["branches"]
    picks = np.eye(size)[rng.permutation(size)[:most]]

    def objective(rows: Array) -> tuple[Array, Array]:
        """Each row carries its pick with it, in columns that have no slope."""
        z, pick = np.split(rows, [target.dim], axis=1)
        value, *parts = program(*target.split(base.point + stretch(base.root, z)), pick)
        slopes = np.nan_to_num(shrink(base.root, np.hstack(parts)), posinf=0, neginf=0)
        return np.where(np.isfinite(value[:, 0]), value[:, 0], -np.inf), np.hstack(
            [slopes, 0 * pick]
        )

    start = np.hstack([np.zeros((len(picks), target.dim)), picks])
    ends = climb(objective, start, iterations=20, tolerance=1e-2).points[:, : target.dim]
    return base.point + stretch(base.root, ends)
