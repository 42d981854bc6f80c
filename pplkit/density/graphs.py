"""The symbolic graphs that PyMC gives for a model. They outlive changes to its data."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from pymc.data import MinibatchOp
from pymc.distributions.transforms import CircularTransform, Interval, _default_transform
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.basic import conditional_logp
from pymc.model.transform.basic import remove_minibatched_nodes
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor
from pytensor.tensor.type import TensorType

from pplkit.errors import InputError, NotApplicableError


@dataclass(frozen=True)
class Transform:
    """Graphs between a variable and `free`, its unconstrained stand-in."""

    name: str
    free: Any
    forward: Any
    backward: Any
    log_jacobian: Any
    is_default: bool


def full_data(model: pm.Model) -> pm.Model:
    """The model itself, or a copy that reads all the data if it uses minibatches."""
    owners = (v.owner for v in ancestors([*model.basic_RVs, *model.rvs_to_values.values()]))
    batched = any(owner and isinstance(owner.op, MinibatchOp) for owner in owners)
    return remove_minibatched_nodes(model) if batched else model


class Graphs:
    """Log density terms on the natural scale, transforms and the initial point."""

    def __init__(self, model: pm.Model) -> None:
        if not model.free_RVs:
            raise InputError("The model has no free variables, so there is nothing to infer.")
        self.free = list(model.free_RVs)
        self.observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        self.values = {rv: rv.type(name=rv.name) for rv in (*self.free, *self.observed)}
        self.potentials = list(model.potentials)
        self.deterministics = list(model.deterministics)
        self.data = list(model.data_vars)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                terms = conditional_logp(self.values, warn_rvs=False)
                self.initial = make_initial_point_expression(
                    free_rvs=self.free,
                    rvs_to_transforms=model.rvs_to_transforms,
                    initval_strategies=model.rvs_to_initial_values,
                )
        except (NotImplementedError, RuntimeError) as error:
            raise NotApplicableError(f"PyMC has no log density for this model: {error}") from error
        self.terms = {rv: terms[value] for rv, value in self.values.items()}
        self.transforms = {
            rv: _transform(rv, transform)
            for rv in self.free
            if (transform := model.rvs_to_transforms[rv]) is not None
        }
        used = [*self.terms.values(), *self.observed.values(), *self.potentials]
        self.inputs_of_density = set(ancestors(used))
        everything = list(ancestors([*used, *self.deterministics, *model.basic_RVs, *self.data]))
        lookups = (
            v.owner for v in everything if v.owner and isinstance(v.owner.op, AdvancedSubtensor)
        )
        self.indices = {index for node in lookups for index in node.inputs[1:]}
        self.shared = [
            v
            for v in everything
            if isinstance(v, SharedVariable) and isinstance(v.get_value(borrow=True), np.ndarray)
        ]


def _transform(rv: Any, transform: Any) -> Transform:
    is_default = type(transform) is type(_default_transform(rv.owner.op, rv))
    if isinstance(transform, CircularTransform):  # on the whole line its density repeats for ever
        transform = Interval(-np.pi, np.pi)
    forward = transform.forward(rv, *rv.owner.inputs)
    free = forward.type()
    return Transform(
        type(transform).__name__,
        free,
        forward,
        transform.backward(free, *rv.owner.inputs),
        transform.log_jac_det(free, *rv.owner.inputs),
        is_default,
    )


def without_labels(apply: Any) -> tuple[list[Any], list[Any]]:
    """Inputs and outputs of a graph on plain tensors that does what a `pymc.dims` op does."""
    from pytensor.xtensor.basic import tensor_from_xtensor, xtensor_from_tensor

    def labelled(variable: Any) -> bool:
        return hasattr(variable.type, "dims")

    plain = [TensorType(v.dtype, v.type.shape)() if labelled(v) else v.type() for v in apply.inputs]
    inputs = [
        xtensor_from_tensor(p, v.type.dims) if labelled(v) else p
        for p, v in zip(plain, apply.inputs, strict=True)
    ]
    outputs = [
        tensor_from_xtensor(v) if labelled(v) else v for v in apply.op.make_node(*inputs).outputs
    ]
    return plain, list(rewrite_graph(outputs, include=("lower_xtensor",), clone=False))
