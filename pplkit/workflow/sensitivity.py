"""How much a posterior owes to its prior, by ArviZ's power scaling."""

import warnings
from collections.abc import Mapping

import arviz_base
import numpy as np
import pandas as pd
from arviz_stats import psense

from pplkit.density.distribution import distribution_of, family_of, parameters_of
from pplkit.density.model import Density, Term
from pplkit.graph.node import Node, Range, ancestry, const
from pplkit.numerics.arrays import Array
from pplkit.results.draws import Draws
from pplkit.workflow.extend import untied

# Past this a posterior is called sensitive, as in the paper.
THRESHOLD = 0.05


def sensitivity(draws: Draws, elements: Mapping[str, Array]) -> pd.DataFrame:
    """Of each labelled column of draws, to the "prior" and to the "likelihood".

    Only priors whose spread is fixed are scaled. The others are the model's own structure, whether
    they are written centred or as standardised effects times a scale.

    References
    ----------
    Kallioinen et al. (2024). Detecting and diagnosing prior and likelihood sensitivity with
    power-scaling.
    """
    density, rng = draws.density, np.random.default_rng(0)
    is_free = density.graphs.free.__contains__
    parts = {
        "log_prior": [t for t in density.terms if is_free(t.rv) and _has_fixed_spread(density, t)],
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


def _has_fixed_spread(density: Density, prior: Term) -> bool:
    if len(prior.total.sources) > 1:  # N(mu, 2) is mu plus a prior that is fixed.
        if family_of(prior.rv) != "Normal":
            return False
        _, sd = parameters_of(distribution_of(prior.rv))
        return density.lower(sd).node.constant
    own = density.quantities[prior.name].node if prior.name in density.quantities else const(0)
    products = (node for node in ancestry([density.logp], through=[own]) if node.op.bilinear)
    return own.size == 1 or not any(_scales(own, node) for node in products)


def _scales(effects: Node, product: Node) -> bool:
    """Whether a product is of the effects and an unknown sd, or an unknown matrix of them."""
    for reader, factor in (product.args, product.args[::-1]):
        if reader.sources == {effects} and factor.sources and effects not in factor.sources:
            unknowns = (x for x in ancestry([factor]) if x.sources)
            return factor.range > Range.ANY or any(x.range >= Range.POSITIVE for x in unknowns)
    return False
