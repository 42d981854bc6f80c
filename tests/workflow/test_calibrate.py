import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import QUIET, built, correlated

import pplkit as pk
from pplkit import models


def test_catches_meanfield_and_passes_gibbs():
    wrong, right = (
        pk.calibrate(correlated(), method, replications=100, **QUIET)
        for method in ("advi", pk.gibbs)
    )
    assert not wrong.passed
    assert wrong.verdict.startswith("not calibrated")
    assert wrong.untrusted == 100
    assert right.passed
    assert (np.abs(right.table["coverage_90%"] - 0.9) < 4 * 0.03).all()
    assert len(right.plot().axes) == 2


def test_discrete_ranks_are_uniform():
    model, _ = built(
        lambda: pm.Normal("y", pm.Bernoulli("z", 0.3) + pm.Normal("m"), observed=[0.0, 0])
    )
    assert pk.calibrate(model, "exact", replications=100, **QUIET).passed


def test_failures_are_counted_and_shown():
    """With no counts the density is highest at zero, and there is no mode."""
    found = pk.calibrate(
        models.poisson_gamma([0], alpha=1, beta=1), "laplace_natural", replications=20, **QUIET
    )
    assert 0 < len(found.failures) == found.ranks.theta.isna().sum() < len(found.ranks) == 20
    assert f"{len(found.failures)} of 20" in found.verdict
    assert "BoundaryModeError" in repr(found)
    assert not found.passed


def test_an_improper_prior_is_refused():
    with pytest.raises(pk.NotApplicableError, match="improper prior of beta"):
        pk.calibrate(models.bernoulli_logit())


def test_threads_change_nothing():
    options = {"replications": 12, **QUIET}
    with ThreadPoolExecutor(3) as pool:
        threaded = pk.calibrate(correlated(), "gibbs", executor=pool, **options)
    pd.testing.assert_frame_equal(
        threaded.ranks, pk.calibrate(correlated(), "gibbs", **options).ranks, check_exact=True
    )


def test_a_dask_cluster_that_loses_a_worker_changes_nothing():
    distributed = pytest.importorskip("distributed")
    options, killed = {"replications": 40, **QUIET}, []
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        victim, executor, submitted = (
            next(iter(client.run(os.getpid).values())),
            client.get_executor(),
            [],
        )

        def kill(_):
            killed.append(sum(not future.done() for future in submitted))
            os.kill(victim, signal.SIGKILL)

        class Sabotaged:
            def submit(self, *args):
                submitted.append(executor.submit(*args))
                if len(submitted) == 10:
                    submitted[-1].add_done_callback(kill)
                return submitted[-1]

        found = pk.calibrate(correlated(), "gibbs", executor=Sabotaged(), **options)
    assert killed[0] > 0
    assert not found.failures
    pd.testing.assert_frame_equal(
        found.ranks, pk.calibrate(correlated(), "gibbs", **options).ranks, check_exact=True
    )
