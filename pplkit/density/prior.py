"""What the priors are like, and draws from them to start searches and chains."""

import numpy as np
from pytensor.tensor.random.op import RandomVariable

from pplkit.density.model import Density
from pplkit.density.node import Array
from pplkit.density.simulate import simulate
from pplkit.density.variable import Variable
from pplkit.errors import NotApplicableError

_IMPROPER = ("Flat", "HalfFlat", "ICAR")
# Priors with every moment, whatever their parameters.
_LIGHT = (
    *("Normal", "HalfNormal", "TruncatedNormal", "LogNormal", "MvNormal", "ZeroSumNormal"),
    *("Exponential", "Gamma", "Weibull", "Laplace", "Logistic", "Wishart"),
    *("Beta", "Uniform", "Dirichlet", "Kumaraswamy", "Triangular"),
)


def improper(density: Density) -> list[Variable]:
    """The variables whose prior has no finite mass."""
    return [v for v in density.variables if v.family in _IMPROPER]


def unguarded(density: Density) -> list[Variable]:
    """The variables whose prior may not integrate: improper, custom or under a Potential."""
    touched = {x for term in density.terms if term.rv is None for x in term.rows.node.sources}
    return [
        v
        for v in density.variables
        if v.family in _IMPROPER or v.family.startswith("CustomDist") or v.node in touched
    ]


def may_be_heavy(variable: Variable) -> bool:
    return variable.family not in _LIGHT


def prior_points(density: Density, count: int, rng: np.random.Generator) -> Array:
    """Free coordinates drawn from the prior, or spread about the start where that is not simple."""
    target = density.target
    spread = target.start + rng.uniform(-2, 2, (count, target.dim))
    for v in density.discrete:
        spread[:, target.slices[v]] = density.start[v]
    values = density.natural(spread)
    for i, v in enumerate(density.variables):
        if not isinstance(v.rv.owner.op, RandomVariable) or v.family in _IMPROPER:
            continue
        try:
            values[i] = simulate(density, v.rv, v.shape, values, rng)
        except ValueError:  # its parents were drawn where this prior is undefined
            continue
        if v.transform == "Ordered":
            values[i] = np.sort(values[i].reshape(count, *v.shape)).reshape(count, -1)
    points = density.free(values)
    return np.where(np.isfinite(points), points, spread)


def cut_by_transform(density: Density) -> list[Variable]:
    """The variables given a transform that may leave out part of their prior, as ordering does."""
    return [
        v
        for v in density.variables
        if v.transform and not density.graphs.transforms[v.rv].is_default
    ]


def prior_draws(density: Density, count: int, rng: np.random.Generator) -> list[Array]:
    """Natural values drawn in the model's order. Raises where that would not be the prior."""
    obstacles = [f"the improper prior of {v.name}" for v in improper(density)]
    obstacles += [f"the Potential {term.name}" for term in density.terms if term.rv is None]
    obstacles += [f"the {v.transform} transform of {v.name}" for v in cut_by_transform(density)]
    if obstacles:
        raise NotApplicableError(
            f"The prior cannot be simulated, because of {obstacles[0]}. State it with proper "
            "distributions alone."
        )
    values = [np.zeros((count, v.size)) for v in density.variables]
    for i, v in enumerate(density.variables):
        values[i] = simulate(density, v.rv, v.shape, values, rng)
    return values
