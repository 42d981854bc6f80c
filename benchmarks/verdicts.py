"""Count how often `fit` says "trusted" and is wrong, on hard models that have exact answers."""

import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import pymc as pm

import pplkit as pk

from .hard import HARD, LEVELS

SEEDS, TIME_BUDGET = range(170), 60
# What the promise allows: of a mean in sds, of an sd as a share, and of each quantile in sds.
ALLOWED = np.array([0.1, 0.1, 0.2, 0.2])


class Trial(NamedTuple):
    """`error` is the worst as a multiple of what is allowed. A refusal has no `method`."""

    name: str
    seed: int
    method: str | None
    error: float


def trial(name, seed):
    """Fit one data set. The seed makes both the data and the fit's own draws."""
    with pm.Model() as model:
        truth = HARD[name](np.random.default_rng(seed))
    try:
        with warnings.catch_warnings(action="error", category=pk.UntrustedFitWarning):
            fit = pk.fit(model, random_seed=seed, time_budget=TIME_BUDGET, progressbar=False)
            errors = [worst_error(fit[variable], rows) for variable, rows in truth.items()]
    except (pk.PplkitError, pk.UntrustedFitWarning):
        return Trial(name, seed, None, np.nan)
    return Trial(name, seed, fit.method, max(errors))


def worst_error(marginal, rows):
    right, marginal = np.array(rows), marginal.ravel()
    found = np.column_stack([marginal.mean(), marginal.std(), *map(marginal.ppf, LEVELS)])
    errors = np.abs(found - right) / right[:, [1]] / ALLOWED
    return np.nan_to_num(errors, nan=np.inf)[~np.isnan(right)].max()


def trials(names=HARD, seeds=SEEDS):
    cases = [(name, seed) for seed in seeds for name in names]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        yield from pool.map(trial, *zip(*cases, strict=True))
