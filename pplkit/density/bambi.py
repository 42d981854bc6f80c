"""A Bambi model as a PyMC one that answers in Bambi's own names and scale.

Bambi centres the predictors, so what its PyMC model calls the intercept is that of centred ones.
In our copy that variable is renamed, and the intercept is a Deterministic.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pplkit.numerics.arrays import Array

_CENTRED, _OFFSET = "_centered", "_offset"
# Our copy of each PyMC model that Bambi built, and Bambi's own objects for each copy.
_COPIES: WeakKeyDictionary[pm.Model, pm.Model] = WeakKeyDictionary()
BACKENDS: WeakKeyDictionary[pm.Model, Any] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Intercept:
    """It is the centred one, less the predictors' `means` times the coefficients of `terms`."""

    name: str
    terms: list[str]
    means: Array


def is_bambi(model: Any) -> bool:
    """Whether it is a Bambi model, or our copy of one."""
    return hasattr(model, "bambi_intercepts") or type(model).__module__ == "bambi.models"


def hidden(model: pm.Model) -> set[str]:
    """What Bambi leaves out of its results."""
    if not is_bambi(model):
        return set()
    helpers = {rv.name for rv in model.free_RVs if rv.name.endswith((_CENTRED, _OFFSET))}
    return helpers | {x.name for x in model.deterministics if "__obs__" in _dims(model, x.name)}


def _dims(model: pm.Model, name: str) -> tuple[str, ...]:
    return tuple(model.named_vars_to_dims.get(name, ()))


def from_bambi(spec: Any) -> pm.Model:
    """It builds `spec` if that has not been done, as Bambi's own `fit` would."""
    if not spec.built:
        spec.build()
    if spec.backend.model not in _COPIES:
        backend = type(spec.backend)()
        backend.build(spec)
        model = backend.model
        parts = backend.distributional_components.values()
        centred = (part for part in parts if part.design_matrix_without_intercept is not None)
        model.bambi_intercepts = [_uncentred(model, part) for part in centred]
        model.bambi_description = str(spec).partition("------")[0].rstrip()
        BACKENDS[model] = [(part.component, part.output) for part in parts]
        _COPIES[spec.backend.model] = model
    return _COPIES[spec.backend.model]


def name_of(term: Any) -> str:
    return term.alias or term.name


def _uncentred(model: pm.Model, part: Any) -> _Intercept:
    terms = [name_of(term) for term in part.component.common_terms.values()]
    means = part.design_matrix_without_intercept.mean(axis=0)
    name = name_of(part.component.intercept_term)
    centred, dims = model.named_vars.pop(name), model.named_vars_to_dims.pop(name, None)
    value = model.rvs_to_values[centred]
    centred.name, value.name = name + _CENTRED, value.name.replace(name, name + _CENTRED, 1)
    model.named_vars[centred.name] = centred
    if dims:
        model.named_vars_to_dims[centred.name] = dims
    rows = [model[term].reshape((-1, *centred.shape)) for term in terms]
    pm.Deterministic(name, centred - pt.dot(means, pt.concatenate(rows)), model, dims or None)
    return _Intercept(name, terms, means)


def with_helpers(model: pm.Model, posterior: Any) -> Any:
    """Bambi's draws as a Dataset, with the free variables that it leaves out or moves."""
    if not is_bambi(model):
        return posterior
    posterior = posterior.copy()
    for each in model.bambi_intercepts:
        if each.name + _CENTRED not in posterior and {each.name, *each.terms} <= set(posterior):
            own = posterior[each.name]
            columns = [posterior[term].transpose(*own.dims, ...).values for term in each.terms]
            coefficients = np.concatenate([x.reshape(*own.shape, -1) for x in columns], axis=-1)
            posterior[each.name + _CENTRED] = own + coefficients @ each.means
    for name in (rv.name for rv in model.free_RVs if rv.name.endswith(_OFFSET)):
        effect = name.removesuffix(_OFFSET)
        if name not in posterior and {effect, f"{effect}_sigma"} <= set(posterior):
            posterior[name] = posterior[effect] / posterior[f"{effect}_sigma"]
    return posterior
