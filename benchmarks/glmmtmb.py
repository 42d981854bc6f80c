"""Four mixed models, in PyMC with nearly flat priors and in glmmTMB through R."""

import json
import subprocess

import numpy as np
import pymc as pm
from scipy import special

# With REML, glmmTMB integrates the coefficients out along with the effects, as we do.
_SCRIPT = """suppressMessages(library(glmmTMB)); job <- jsonlite::fromJSON(file("stdin"))
data <- as.data.frame(job$data)
fit <- function() glmmTMB(as.formula(job$formula), data, get(job$family), REML = TRUE)
m <- fit(); seconds <- min(replicate(3, system.time(fit())[[3]]))
beta <- summary(m)$coefficients$cond; theta <- summary(m$sdr, "fixed")
theta <- theta[rownames(theta) == "theta", , drop = FALSE]
found <- rbind(beta[, 1:2], theta)
cat(jsonlite::toJSON(list(seconds = seconds, found = unname(found)), digits = 12))"""

# The family, the rows, and the levels of each grouping factor.
MIXED = {
    "binary, 100 groups": ("binomial", 1000, [100]),
    "counts, 60 groups and 240 rows' own effects": ("poisson", 240, [60, 240]),
    "negative binomial, 30 groups": ("nbinom2", 600, [30]),
    "normal, 200 × 50 crossed": ("gaussian", 5000, [200, 50]),
}


def simulated(family, rows, levels):
    rng = np.random.default_rng(0)
    groups = {f"g{i}": rng.permutation(np.arange(rows) % n) for i, n in enumerate(levels)}
    x = rng.normal(size=rows)
    eta = 1 + 0.5 * x + sum(rng.normal(0, 0.8, g.max() + 1)[g] for g in groups.values())
    y = {
        "binomial": lambda: rng.binomial(1, special.expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "nbinom2": lambda: rng.negative_binomial(3, 3 / (3 + np.exp(eta))),
        "gaussian": lambda: rng.normal(eta),
    }[family]()
    return x, y, groups


def in_pymc(family, x, y, groups):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 100, shape=2)
        sds = pm.math.exp(pm.Normal("log_sd", 0, 30, shape=len(groups)))
        eta = beta[0] + beta[1] * x
        for i, (name, g) in enumerate(groups.items()):
            eta += pm.Normal(name, 0, sds[i], shape=int(g.max()) + 1)[g]
        if family == "binomial":
            pm.Bernoulli("y", logit_p=eta, observed=y)
        elif family == "poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=y)
        elif family == "nbinom2":
            pm.NegativeBinomial("y", pm.math.exp(eta), pm.LogNormal("k", 0, 30), observed=y)
        else:
            pm.Normal("y", eta, pm.LogNormal("sigma", 0, 30), observed=y)
    return model


def in_r(family, x, y, groups):
    """Its seconds, and the estimates and standard errors of the coefficients and the log sds."""
    data = {name: column.tolist() for name, column in {"x": x, "y": y, **groups}.items()}
    formula = " + ".join(["y ~ x", *(f"(1 | {name})" for name in groups)])
    job = json.dumps({"data": data, "formula": formula, "family": family})
    done = subprocess.run(
        ["Rscript", "-e", _SCRIPT], input=job, stdout=subprocess.PIPE, text=True, check=True
    )
    found = json.loads(done.stdout)
    return found["seconds"][0], *np.array(found["found"]).T
