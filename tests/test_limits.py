"""Past a size limit the refusal comes before any large allocation."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource, numpy as np, pymc as pm, pplkit as pk
from pplkit import advi, exact, gibbs, laplace, nuts

with pm.Model():
    pm.Poisson("y", pm.math.exp(pm.Normal("a", shape=50_000)), observed=np.ones(50_000))
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, -1))
    for method, options in [
        (laplace, {}), (exact, {}), (advi, {"family": "fullrank"}), (gibbs, {}), (nuts, {})
    ]:
        try:
            method(draws=5000 if method in (gibbs, nuts) else 100, **options)
        except pk.TooLargeError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory cap")
def test_refusals_fit_under_a_memory_cap():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    refusals = done.stdout.splitlines()
    assert len(refusals) == 5
    assert all("limit" in line and ("pk." in line or "meanfield" in line) for line in refusals)
