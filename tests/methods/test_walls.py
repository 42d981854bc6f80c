"""The search for where a density drops to zero."""

from types import SimpleNamespace

import numpy as np
import pytest

from pplkit.geometry.walls import _edge


def test_an_edge_may_move_by_rounding_between_batches():
    shifts = iter([1e-12, *[-1e-12] * 100])

    def logp(points):
        return np.where(points[:, 0] <= 2 + next(shifts), 0.0, -np.inf)

    target = SimpleNamespace(logp=logp, at=lambda point: 0.0)
    assert _edge(target, np.zeros(1), np.ones(1)) in (None, pytest.approx(2))
