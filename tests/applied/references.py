"""Regenerate references.json from long runs of `pm.sample`, without pplkit.

Usage: python tests/applied/references.py [model ...]
"""

import inspect
import json
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
from further import MODELS

PATH = Path(__file__).with_name("references.json")
SCORED = {
    "hsgp_counts": ["intercept", "ell", "eta", "alpha", "f"],
    "spline_logistic": ["tau", "effect", "w"],
    # The slab leaves lam with no posterior mean, and tau and c2 with no posterior variance.
    "horseshoe_logistic": ["intercept", "beta"],
    "dirichlet_forests": ["concentration", "share", "p"],
    "autoregressive_counts": ["mu", "rho", "sigma", "x"],
    "football": ["intercept", "home", "sd_attack", "sd_defence", "attack", "defence"],
    "correlated_poisson": ["beta", "sd", "rho", "u"],
    "location_scale": ["mu", "tau", "nu", "omega", "slope", "level", "log_sd"],
    "robust_meta_analysis": ["mu", "tau", "nu", "theta"],
    "disease_map": ["intercept", "slope", "alpha", "tau", "phi"],
}
DRAWS = {"autoregressive_counts": 25_000, "robust_meta_analysis": 60_000, "disease_map": 25_000}
TARGET_ACCEPT = {"horseshoe_logistic": 0.995}


def summary(values):
    values = values.reshape(*values.shape[:2], -1)
    size = values.shape[-1]
    at = np.linspace(0, size - 1, min(size, 6)).round().astype(int)
    statistics = {
        "mean": np.mean,
        "sd": np.std,
        "q05": lambda x: np.quantile(x, 0.05),
        "q95": lambda x: np.quantile(x, 0.95),
        "mcse_mean": lambda x: az.mcse(x, method="mean"),
        "mcse_sd": lambda x: az.mcse(x, method="sd"),
    }
    row = {"at": at.tolist()}
    for key, statistic in statistics.items():
        row[key] = [float(f"{float(statistic(values[..., i])):.5g}") for i in at]
    ess = min(float(az.ess(values[..., i])) for i in at)
    return row, ess, max(float(az.rhat(values[..., i])) for i in at)


def reference(name):
    factory = MODELS[name]
    has_twin = "as_written" in inspect.signature(factory).parameters
    trace = pm.sample(
        draws=DRAWS.get(name, 8000),
        tune=1500,
        chains=4,
        target_accept=TARGET_ACCEPT.get(name, 0.97),
        nuts_sampler="nutpie",
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
        model=factory(as_written=False) if has_twin else factory(),
    )
    rows, ess, rhat = zip(*(summary(trace.posterior[v].values) for v in SCORED[name]), strict=True)
    divergences = int(trace.sample_stats["diverging"].sum())
    print(f"{name}: ESS {min(ess):.0f}, R-hat {max(rhat):.4f}, {divergences} divergences")
    if min(ess) < 3000 or max(rhat) >= 1.01 or divergences > 5:
        raise RuntimeError(f"The run of {name} is too poor to be a reference.")
    return dict(zip(SCORED[name], rows, strict=True))


def write(references):
    """One variable to a line, so that a change is easy to read."""
    blocks = []
    for name in filter(references.__contains__, MODELS):
        lines = ",\n".join(f'  "{v}": {json.dumps(row)}' for v, row in references[name].items())
        blocks.append(f' "{name}": {{\n{lines}\n }}')
    PATH.write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    references = json.loads(PATH.read_text(encoding="utf-8")) if PATH.exists() else {}
    for name in sys.argv[1:] or MODELS:
        references[name] = reference(name)
        write(references)
