"""The one driver that draws until the checks pass."""

from collections.abc import Callable

import numpy as np

from pplkit.checks.verdict import Check

# Growth is itself estimated, so this much more is drawn, rounded up to a multiple of `_ROUND`.
_SPARE, _ROUND = 1.5, 500


def until_passed[S](
    draw: Callable[[int], S], judge: Callable[[S], list[Check]], count: int, most: float
) -> tuple[S, list[Check]]:
    """Draw `count`, and then as many as the failed checks ask for, while that is within `most`.

    `draw` is given the total wanted, and may add to the draws that it has or start again.
    """
    while True:
        sample = draw(count)
        checks = judge(sample)
        growth = max((check.growth for check in checks if not check.passed), default=1.0)
        if not 1 < growth <= most / count:
            return sample, checks
        count = int(min(np.ceil(most), np.ceil(count * growth * _SPARE / _ROUND) * _ROUND))
