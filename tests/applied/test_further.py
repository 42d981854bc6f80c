"""`fit` on applied models, against long runs of another sampler."""

import json
from pathlib import Path

import numpy as np
import pytest
from applied.further import MODELS
from helpers import QUIET

import pplkit as pk

REFERENCES = json.loads(Path(__file__).with_name("references.json").read_text(encoding="utf-8"))
# The Monte Carlo error of a normal's 5% quantile, as a multiple of its mean's.
QUANTILE_ERROR = 2.1


@pytest.mark.parametrize("name", MODELS)
def test_fit_is_trusted_and_matches_the_reference(name):
    fit = pk.fit(MODELS[name](), **QUIET)
    assert fit.trusted
    for variable, row in REFERENCES[name].items():
        for moment, values in {"mean": fit[variable].mean(), "sd": fit[variable].std()}.items():
            error = np.abs(np.ravel(values)[row["at"]] - row[moment])
            allowed = 0.1 * np.array(row["sd"]) + 2 * np.array(row[f"mcse_{moment}"])
            assert np.all(error <= allowed), f"the {moment} of {variable}"
        for level, key in ((0.05, "q05"), (0.95, "q95")):
            error = np.abs(fit[variable].ravel()[row["at"]].ppf(level) - row[key])
            allowed = 0.2 * np.array(row["sd"]) + 2 * QUANTILE_ERROR * np.array(row["mcse_mean"])
            assert np.all(error <= allowed), f"the {key} of {variable}"
