"""How much a posterior owes to its prior, by ArviZ's power scaling."""

import warnings
from collections.abc import Mapping

import arviz_base
import numpy as np
import pandas as pd
from arviz_stats import psense

from pplkit.graph.node import const
from pplkit.numerics.arrays import Array
from pplkit.results.draws import Draws
from pplkit.workflow.extend import untied

# Past this a posterior is called sensitive, as in the paper.
THRESHOLD = 0.05


def sensitivity(draws: Draws, elements: Mapping[str, Array]) -> pd.DataFrame:
    """Of each labelled column of draws, to the "prior" and to the "likelihood".

    Only the priors with fixed parameters are scaled: the others are the model's own structure.

    References
    ----------
    Kallioinen et al. (2024). Detecting and diagnosing prior and likelihood sensitivity with
    power-scaling.
    """
    density, rng = draws.density, np.random.default_rng(0)
    is_free = density.graphs.free.__contains__
    parts = {
        "log_prior": [t for t in density.terms if is_free(t.rv) and len(t.total.sources) <= 1],
        "log_likelihood": [t for t in density.terms if not is_free(t.rv)],
    }
    groups = {"posterior": {"x": np.column_stack(list(elements.values()))[None]}}
    for group, terms in parts.items():
        (total,) = draws.evaluate([sum((term.total for term in terms), const(0))], 1)
        groups[group] = {"all": untied(total[None], rng)}
    tree = arviz_base.from_dict(groups, sample_dims=["chain", "draw"])
    with warnings.catch_warnings(action="ignore"):
        found = {group: psense(tree, group=group)["x"].values for group in ("prior", "likelihood")}
    return pd.DataFrame(found, list(elements))
