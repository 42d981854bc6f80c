"""The linear predictors of a Bambi model at new rows of data."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pplkit.density.bambi import BACKENDS, name_of
from pplkit.density.model import Density
from pplkit.density.predictions import drawn
from pplkit.density.variable import family_of
from pplkit.errors import DataError, InputError, NotApplicableError, PplkitError
from pplkit.graph.lowering.tensor import Tensor, broadcast, tensor
from pplkit.graph.node import Node, const
from pplkit.graph.ops import elementwise as fn
from pplkit.graph.ops.draws import standard_normal
from pplkit.graph.ops.linear import fold, linear
from pplkit.graph.ops.moves import concat, gather


def at_new_rows(
    model: pm.Model, density: Density, rv: Any, data: Any, new_levels: bool
) -> tuple[dict[Any, Tensor], int]:
    """Each predictor's variable with its new value, and the number of rows."""
    if model not in BACKENDS:
        raise InputError("An unpickled fit has lost its formula. Save it, and use pk.load.")
    try:
        rows = pd.DataFrame(data)
        found = {
            output: Tensor(_predictor(model, density, part, rows, new_levels), (len(rows),))
            for part, output in BACKENDS[model]
        }
        if rv in density.observed and family_of(rv).endswith("Binomial"):
            found |= _trials(model, rv, rows)
    except PplkitError:
        raise
    except (KeyError, ValueError, TypeError) as error:
        raise DataError(f"The formula cannot be applied to the new rows: {error!r}.") from error
    return found, len(rows)


def _trials(model: pm.Model, rv: Any, rows: pd.DataFrame) -> dict[Any, Tensor]:
    """Bambi builds them into the model as a constant."""
    trials = BACKENDS[model][0][0].spec.response_term.evaluate_new_data(rows)[:, 1]
    return {rv.owner.op.dist_params(rv.owner)[0]: tensor(trials)}


def _predictor(model: pm.Model, density: Density, part: Any, rows: Any, new_levels: bool) -> Node:
    if part.hsgp_terms or part.spec.response_term.coords:
        raise NotApplicableError(
            "A Bambi model with an hsgp term or a response of several columns is predicted by its "
            "own method: model.predict(fit.idata, data=...)."
        )
    quantities, node = density.quantities, const(0)
    if part.intercept_term:
        node = quantities[name_of(part.intercept_term)].node
    for term in part.offset_terms.values():
        node = node + _columns(term.term, rows)[:, 0]
    for term in part.common_terms.values():
        node = node + linear(_columns(term.term, rows), quantities[name_of(term)].node)
    for term in part.group_specific_terms.values():
        columns = _columns(term.term.expr, rows)
        groups, effects = _effects(model, density, term, rows, new_levels)
        ids = groups[:, None] * columns.shape[1] + np.arange(columns.shape[1])
        products = gather(effects, ids) * columns.ravel()
        node = node + fold(fn.add, products, np.arange(ids.size).reshape(ids.shape))
    return node


def _columns(term: Any, rows: pd.DataFrame) -> Any:
    columns = np.asarray(term.eval_new_data(rows), float).reshape(len(rows), -1)
    if not np.isfinite(columns).all():
        raise DataError(f"The new {term.name} holds NaN or infinity.")
    return columns


def _effects(
    model: pm.Model, density: Density, term: Any, rows: pd.DataFrame, new_levels: bool
) -> tuple[Any, Node]:
    """Each row's group, and the effects of the fitted groups and then of any new ones."""
    name, factor = name_of(term), term.term.factor
    labels = rows[[part.name for part in factor.components]].astype(str).agg(":".join, axis=1)
    fitted, levels = density.quantities[name], pd.Index(term.groups)
    unseen = pd.Index(labels.unique()).difference(levels)
    if unseen.empty:
        return levels.get_indexer(labels), fitted.node
    if not new_levels:
        raise DataError(
            f"{factor.name} {unseen[0]!r} was not fitted. Pass new_levels=True to draw new groups."
        )
    shape = (len(unseen), *fitted.shape[1:])
    size = int(np.prod(shape))
    if model[name] in model.free_RVs:
        fresh = drawn(density.lower, model[name], shape, np.arange(size))
    else:
        fresh = broadcast(density.quantities[f"{name}_sigma"], shape) * standard_normal(size)
    if fresh is None:
        raise NotApplicableError(f"New groups cannot be drawn from the prior of {name}.")
    effects = concat([(fitted.node, fitted.size), (fresh, size)])
    return levels.append(unseen).get_indexer(labels), effects
