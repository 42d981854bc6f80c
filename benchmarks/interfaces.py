"""Every call that follows a fit, timed on a weekly series of counts in groups."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pymc as pm

import pplkit as pk

from .job import QUIET

WEEKS = 30


def weekly_counts(groups):
    rng = np.random.default_rng(1)
    group, week = np.divmod(np.arange(groups * WEEKS), WEEKS)
    x = rng.normal(size=group.size)
    truth = (
        1 + 0.3 * x + rng.normal(0, 0.5, groups)[group] + rng.normal(0, 0.1, WEEKS).cumsum()[week]
    )
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=groups)
        step, first = pm.HalfNormal("step", 0.3), pm.Normal.dist(0, 2)
        level = pm.GaussianRandomWalk("level", 0, step, init_dist=first, shape=WEEKS)
        eta = pm.Normal("b") * pm.Data("x", x) + u[group] + level[week]
        pm.Poisson("y", pm.math.exp(eta), observed=rng.poisson(np.exp(truth)))
    return model


def _command_line(groups, folder):
    script = Path(folder, "counts.py")
    script.write_text(
        f"import sys\nsys.path.insert(0, {str(Path.cwd())!r})\n"
        f"from benchmarks.interfaces import weekly_counts\nmodel = weekly_counts({groups})\n"
    )
    command = [Path(sys.executable).with_name("pplkit"), "fit", script]
    subprocess.run(command, check=True, capture_output=True)


def timings(groups):
    """Seconds for each call, by name."""
    model, seconds = weekly_counts(groups), {}

    def timed(name, call):
        start = time.perf_counter()
        result = call()
        seconds[name] = time.perf_counter() - start
        return result

    with tempfile.TemporaryDirectory() as folder:
        fit = timed("fit", lambda: pk.fit(model, **QUIET))
        timed("summary", fit.summary)
        timed("idata", lambda: fit.idata)
        other = {"x": -model["x"].get_value()}
        timed("predictive, its means", lambda: pk.predictive(fit, "y", other).mean())
        timed("forecast, its summary", lambda: pk.forecast(fit, "level", 10).summary())
        timed("probability", lambda: pk.probability(fit["u"][0] > fit["u"][1]).value)
        timed("extend", lambda: pk.extend(fit))
        timed("evidence", lambda: pk.evidence(fit))
        timed("the report of a fit", lambda: fit.report(Path(folder, "fit.html")))
        timed("save", lambda: fit.save(Path(folder, "fit.nc")))
        timed("load", lambda: pk.load(Path(folder, "fit.nc"), model))
        comparison = timed("compare", lambda: pk.compare(model, **QUIET))
        timed("the report of a comparison", lambda: comparison.report(Path(folder, "all.html")))
        timed(
            "stepwise, five steps", lambda: pk.stepwise(model, batch=groups * WEEKS // 5, **QUIET)
        )
        timed("the command line", lambda: _command_line(groups, folder))
    return seconds
