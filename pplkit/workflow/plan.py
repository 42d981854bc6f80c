"""The routes that `fit` takes for a model, in the order that its structure suggests."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pplkit.density.model import Density
from pplkit.geometry.bulk import has_wall
from pplkit.methods.nuts import run_nuts
from pplkit.methods.registry import METHODS, Method
from pplkit.structure.analysis import structure_of
from pplkit.structure.recentre import Recentred
from pplkit.structure.reduced import reduced_of

# In a hierarchy with more coordinates than this, chains are done sooner than importance weights.
_FEW_ENOUGH_TO_WEIGH = 24
# Slice steps, one coordinate at a time, suit this share of a model but not its main body.
_SLICED_SHARE = 1 / 3
# The tuning draws and target acceptance of each try at NUTS.
_NUTS_SETTINGS = (500, 0.85), (1000, 0.95), (2000, 0.99)
# If recentring makes a gradient this many times dearer, NUTS first tries without it.
_DEARER = 2


@dataclass(frozen=True)
class Route:
    """`is_retry` marks the route before it with smaller steps, which only some failures need."""

    name: str
    method: Method
    is_retry: bool = False


def later_routes(density: Density) -> list[Route]:
    """For a model that `exact` has no answer for."""
    reduced = reduced_of(density)
    weighs = not reduced.is_hierarchy or reduced.target.dim <= _FEW_ENOUGH_TO_WEIGH
    first = [_named("importance")] * weighs
    if density.discrete:
        return [*first, _named("gibbs")]
    if isinstance(reduced.target, Recentred):
        first.append(_named("split"))
        if reduced.target.work > _DEARER * density.target.work:
            first.append(Route("nuts (as written)", _nuts(as_written=True)))
    nuts = [
        Route(f"nuts (target_accept={accept})", _nuts(tune=tune, target_accept=accept), i > 0)
        for i, (tune, accept) in enumerate(_NUTS_SETTINGS)
    ]
    sliced = sum(v.free.size for v in structure_of(density).reasons)
    conjugate = sliced <= max(1, _SLICED_SHARE * density.target.dim) and not reduced.is_hierarchy
    if conjugate or has_wall(density):
        return [*first, _named("gibbs"), *nuts]
    return [*first, *nuts, _named("gibbs")]


def _named(name: str) -> Route:
    return Route(name, METHODS[name])


def _nuts(**options: Any) -> Method:
    return replace(METHODS["nuts"], work=partial(run_nuts, **options))
