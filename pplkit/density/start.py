"""Find a point of positive density, or the variable that rules one out."""

from collections.abc import Sequence

import numpy as np

from pplkit.density.algebra import apply
from pplkit.density.linear import total
from pplkit.density.node import Array, Node
from pplkit.density.program import Program
from pplkit.density.variable import Variable
from pplkit.errors import DataError

_ROUNDS, _TRIALS = 60, 256


def feasible_start(
    variables: Sequence[Variable],
    guess: Array,
    terms: dict[str, tuple[Node, int]],
    observed: set[str],
) -> dict[Variable, Array]:
    """Move `guess` at random, over many scales, until no element of any term is impossible."""
    sizes = [v.free.size for v in variables]
    cuts = np.cumsum(sizes)[:-1]
    whole = np.repeat([v.discrete for v in variables], sizes)
    counts = [total(apply("isnan", n) + apply("isinf", n), size) for n, size in terms.values()]
    program = Program([v.free for v in variables], [(count, 1) for count in counts])

    def faults(points: Array) -> Array:
        return np.hstack(program(*np.split(points, cuts, axis=1)))

    best = np.where(np.isfinite(guess), guess, 0.0)
    found = faults(best[None])[0]
    rng = np.random.default_rng(0)
    trials = int(np.clip(2e7 / max(program.work, 1), 8, _TRIALS))
    for _ in range(_ROUNDS):
        if not found.any():
            return dict(zip(variables, np.split(best, cuts), strict=True))
        steps = rng.standard_normal((trials, best.size))
        steps[::3] = steps[::3, :1]  # all coordinates the same way
        steps[1::3] *= rng.random(steps[1::3].shape) < 1.5 / best.size  # a few at a time
        reach = np.repeat([30 if v.transform else 1e9 for v in variables], sizes)
        points = best + steps * 0.1 * (10 * reach) ** rng.random((trials, 1)) ** 2
        points = np.where(whole, np.round(points), points)
        results = faults(points)
        winner = np.lexsort((np.abs(points - best).sum(1), results.sum(1)))[0]
        if results[winner].sum() < found.sum():
            best, found = points[winner], results[winner]
    failing = [name for name, count in zip(terms, found, strict=True) if count]
    data = [name for name in failing if name in observed]
    if data:
        raise DataError(
            f"No parameter value was found that can produce the data of {', '.join(data)}: the "
            "likelihood is zero or NaN everywhere tried. Check that the data lie in the "
            "distribution's support and that the predictors are finite, or set an initval."
        )
    raise DataError(
        f"The density of {', '.join(failing)} is zero or NaN at every point tried. Check its "
        "parameters, or set an initval where it is positive."
    )
