"""Print every benchmark, or those named on the command line, as Markdown tables."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from arviz_stats.base import array_stats
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import pplkit as pk
from pplkit import models
from pplkit.density.model import density_of
from pplkit.graph.evaluators.machine import Worker
from pplkit.methods.nutpie_chains import machine_for

from . import glmmtmb, jags, problems
from .applied import APPLIED
from .job import QUIET

SMALL = ("regression", "logistic", "robust", "random_intercepts")
EXTRAS = Path(os.environ.get("EXTRAS_PYTHON", ".venv-extras/bin/python"))


def job(*arguments, python=sys.executable, cache=None):
    """Run `benchmarks.job`, with the compile caches in `cache` if given."""
    caches = (
        {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache} if cache else {}
    )
    command = [python, "-m", "benchmarks.job", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def cold_and_warm(*arguments, **options):
    with tempfile.TemporaryDirectory() as cache:
        return job(*arguments, cache=cache, **options), job(*arguments, cache=cache, **options)


def has_r(package):
    command = ["Rscript", "-e", f"library({package}); library(jsonlite)"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def row(*cells):
    print(
        "|",
        " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))


def error(found, right):
    """The worst error of a mean in sds, or of an sd as a share."""
    sd = np.array(right["std"])
    return float(
        max(
            np.abs((np.array(found["mean"]) - right["mean"]) / sd).max(),
            np.abs(found["std"] / sd - 1).max(),
        )
    )


def reference(problem):
    model = getattr(problems, problem)()
    fit = pk.nuts(model, draws=10_000, **QUIET)
    return {
        s: np.concatenate([np.ravel(getattr(fit[v.name], s)()) for v in model.free_RVs])
        for s in ("mean", "std")
    }


def against(ours, theirs, names, python=sys.executable):
    header(
        "Model", f"{ours}, s (empty cache, full)", f"{theirs}, s", "Ratios", "Errors (ours, theirs)"
    )
    ratios = []
    for name in names:
        a, b, right = (
            cold_and_warm(ours, name),
            cold_and_warm(theirs, name, python=python),
            reference(name),
        )
        seconds = np.array([[run["seconds"] for run in pair] for pair in (a, b)])
        ratios.append(seconds[1] / seconds[0])
        pairs = (*seconds, ratios[-1], (error(a[0], right), error(b[0], right)))
        row(name, *(f"{x:.2f}, {y:.2f}" for x, y in pairs))
    row("geometric mean", "", "", "{:.1f}, {:.1f}".format(*gmean(ratios)), "")


def latency():
    """Model to trusted answer in a new process"""
    against("fit", "pm.sample", SMALL)


def laplace():
    """Laplace in a new process"""
    if not EXTRAS.exists():
        return print(f"Skipped: there is no {EXTRAS} with pymc-extras; see docs/performance.md.")
    against("laplace", "fit_laplace", SMALL[:3], EXTRAS)


def advi():
    """Mean-field ADVI in a new process"""
    against("advi", "pm.fit", SMALL[:3])


def first_gibbs():
    """The first Gibbs call in a new process"""
    against("gibbs", "pm.sample", ("normal_gamma", "failure_rates", "random_intercepts"))


def gibbs(sweeps=20_000):
    """Effective draws a second, as a multiple of JAGS's, on one core"""
    if not has_r("rjags"):
        return print(
            "Skipped: JAGS is not installed (Debian's jags, r-cran-rjags and r-cran-jsonlite)."
        )
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    header("Model", "Sampling", "Whole call", "Largest difference, sd")
    ratios = []
    for name, (code, data, watch) in problems.JAGS.items():
        model = getattr(problems, name)()
        their_seconds, theirs = jags.sample(
            code, data(model) | {"y": model.rvs_to_values[model["y"]].data}, watch, sweeps
        )
        for _ in range(2):
            start = time.perf_counter()
            fit = pk.gibbs(model, draws=sweeps, var_names=watch, **QUIET)
            seconds = time.perf_counter() - start
        ours = np.concatenate(
            [fit.idata["posterior"][v].values.reshape(4, sweeps, -1) for v in watch], axis=2
        )
        our_ess, their_ess = (array_stats.ess(np.moveaxis(x, 2, 0)).min() for x in (ours, theirs))
        ratios.append(our_ess / their_ess * their_seconds / np.array([fit.seconds["run"], seconds]))
        row(
            name,
            *ratios[-1],
            error(*({"mean": x.mean((0, 1)), "std": x.std((0, 1))} for x in (ours, theirs))),
        )
    row("geometric mean", *gmean(ratios), "")
    os.sched_setaffinity(0, cores)


def nested():
    """`nested_laplace` against glmmTMB with REML, in a warm process"""
    if not has_r("glmmTMB"):
        return print("Skipped: it needs Debian's r-cran-glmmtmb and r-cran-jsonlite.")
    header("Model", "Ours, s", "Its check, s", "glmmTMB, s", "Modes differ, SEs", "SEs differ")
    for name, (family, *sizes) in glmmtmb.MIXED.items():
        problem = family, *glmmtmb.simulated(family, *sizes)
        for _ in range(2):
            fit = pk.nested_laplace(glmmtmb.in_pymc(*problem), **QUIET)
        seconds, mode, errors = glmmtmb.in_r(*problem)
        ours, check = fit.gaussian, fit.seconds["check"]
        gap = np.abs((ours.mean[: mode.size] - mode) / errors).max()
        spread = np.abs(ours.sd[: mode.size] / errors - 1).max()
        row(name, sum(fit.seconds.values()) - check, check, seconds, f"{gap:.4f}", f"{spread:.2%}")


def seconds_a_call(function):
    count = timeit.Timer(function).autorange()[0]
    return min(timeit.repeat(function, number=count, repeat=3)) / count


def gradients():
    """One gradient on one core, against PyTensor's compiled function, both called from Python"""
    header("Model", "Ours, µs", "PyTensor, µs", "Ours / PyTensor")
    ratios = []
    for name, build in APPLIED.items():
        model = build()
        theirs = model.logp_dlogp_function(ravel_inputs=True)._pytensor_function
        theirs.trust_input = True
        target = density_of(model).target
        ours, point = Worker(machine_for(target)), target.start + 0.01
        np.testing.assert_allclose(ours(point), np.r_[*theirs(point)], rtol=1e-6, atol=1e-6)
        with threadpool_limits(1):
            times = [1e6 * seconds_a_call(partial(f, point)) for f in (ours, theirs)]
        ratios.append(times[0] / times[1])
        row(name, *times, ratios[-1])
    row("geometric mean", "", "", gmean(ratios))


def other():
    """Other ratios"""
    header("Work", "Ours, s", "Against, s", "Ratio")

    def compared(work, ours, theirs):
        row(work, ours, theirs, theirs / ours)

    model = models.normal_gamma()
    sweeps = min(
        pk.gibbs(model, draws=10_000, chains=1, tune=0, **QUIET).seconds["run"] for _ in range(5)
    )
    compared(
        "Exercise 4: `cavi` against 10,000 sweeps, run time",
        min(pk.cavi(model, **QUIET).seconds["run"] for _ in range(5)),
        sweeps,
    )
    found = job("refit", "logistic")
    compared("Refit after `set_data` against the first fit", found["again"], found["seconds"])
    for cache, a, b in zip(
        ("empty", "full"),
        *(cold_and_warm(tool, "grouped_counts") for tool in ("fit", "pm.sample")),
        strict=True,
    ):
        work = (
            f"`fit` ending in {a['method']} against `pm.sample`, per 1,000 effective draws, "
            f"{cache} cache"
        )
        compared(work, *(1000 * run["seconds"] / run["ess"] for run in (a, b)))
    compared(
        "`fit` against `pm.sample`, logistic with 100,000 rows",
        *(job(tool, "logistic", 100_000, 20)["seconds"] for tool in ("fit", "pm.sample")),
    )


def scale():
    """Time, and peak memory above the data, at one size and at ten times that"""
    header("Model", "Method", "Seconds", "Megabytes", "Trusted")
    for title, problem, sizes, tools in (
        (
            "Logistic, 100,000 and 1,000,000 rows",
            "logistic",
            [(100_000, 20), (1_000_000, 20)],
            ("laplace", "advi", "fit"),
        ),
        (
            "Random intercepts, 1,000 and 10,000 groups",
            "random_intercepts",
            [(1000,), (10_000,)],
            ("gibbs", "cavi", "advi"),
        ),
    ):
        for tool in tools:
            runs = [job(tool, problem, *size) for size in sizes]
            figures = (
                ", ".join(form.format(run[key]) for run in runs)
                for key, form in (
                    ("seconds", "{:.1f}"),
                    ("megabytes", "{:,.0f}"),
                    ("trusted", "{}"),
                )
            )
            row(title, tool, *figures)


BENCHMARKS = {
    f.__name__: f
    for f in (latency, gradients, gibbs, laplace, nested, advi, first_gibbs, other, scale)
}

if not set(sys.argv[1:]) <= set(BENCHMARKS):
    sys.exit(f"Choose from: {', '.join(BENCHMARKS)}")
for chosen in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {BENCHMARKS[chosen].__doc__}\n", flush=True)
    BENCHMARKS[chosen]()
