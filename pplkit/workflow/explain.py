"""What the graph proves about a model, and which methods follow from it."""

import sys
from dataclasses import dataclass

import pandas as pd
import pymc as pm

from pplkit.density.agreement import with_start
from pplkit.density.model import Density, density_of, resolve
from pplkit.density.variable import Variable
from pplkit.errors import NotApplicableError
from pplkit.methods.registry import METHODS
from pplkit.structure.analysis import structure_of
from pplkit.structure.labels import enumerated
from pplkit.structure.recentre import Recentred
from pplkit.structure.reduced import reduced_of
from pplkit.workflow.plan import first_routes, later_routes


@dataclass(frozen=True, repr=False)
class Explanation:
    """What was found in a model.

    Attributes
    ----------
    variables : DataFrame
        For each free variable: its prior, its conditional family or "none", and why.
    methods : DataFrame
        For each method: whether it applies, and how or why not.
    block : str
        The effects that are jointly normal given the rest, and what is done with them.
    plan : tuple of str
        The routes that `fit` would try, in order.
    """

    variables: pd.DataFrame
    methods: pd.DataFrame
    block: str
    plan: tuple[str, ...]

    def _notes(self) -> dict[str, str]:
        return {"Gaussian block": self.block, "Plan of pk.fit": ", then ".join(self.plan)}

    def __repr__(self) -> str:
        lines = ["Conditionals"]
        lines += [
            f"  {name} ~ {row.prior}: {row.conditional} ({row.why})"
            for name, row in self.variables.iterrows()
        ]
        lines.append("Methods")
        lines += [
            f"  {name}: {'yes' if row.applies else 'no'}. {row.how}"
            for name, row in self.methods.iterrows()
        ]
        lines += [f"{title}\n  {text}" for title, text in self._notes().items()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            notes = pd.Series(self._notes()).to_frame().to_html(header=False)
            return self.variables.to_html() + self.methods.to_html() + notes


def explain(model: pm.Model | None = None, *, show: bool | None = None) -> Explanation:
    """Say which conditionals are conjugate, why the others are not, and which methods apply.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    show : bool, optional
        Whether to print. By default it does in a script, and leaves it to a notebook or prompt.

    Returns
    -------
    Explanation
    """
    density = with_start(density_of(resolve(model)))
    names = pd.Index([v.name for v in density.variables], name="variable")
    variables = pd.DataFrame(
        [_variable(density, v) for v in density.variables], names, ["prior", "conditional", "why"]
    )
    ways = {name: method.describe for name, method in METHODS.items() if method.describe}
    rows = []
    for way in ways.values():
        try:
            rows.append((True, way(density)))
        except NotApplicableError as error:
            rows.append((False, str(error)))
    methods = pd.DataFrame(rows, pd.Index(list(ways), name="method"), ["applies", "how"])
    routes = first_routes(density) * bool(methods.applies["exact"]) + later_routes(density)
    plan = tuple(route.name for route in routes if not route.retry_below)
    found = Explanation(variables, methods, _block(density), plan)
    if not hasattr(sys, "ps1") if show is None else show:
        print(found)
    return found


def _block(density: Density) -> str:
    reduced = reduced_of(density)
    target = reduced.target
    if isinstance(target, Recentred):
        effects, how = target.effects, "recentred"
    else:
        blocks = reduced.collapsed.blocks if reduced.collapsed else []
        effects, how = [v for block in blocks for v in block.variables], "integrated out"
    if not effects:
        return "none"
    others = ", ".join(v.name for v in density.variables if v not in effects)
    names, size = ", ".join(v.name for v in effects), sum(v.free.size for v in effects)
    return f"{names} ({size:,} in all), {how}" + f" given {others}" * bool(others)


def _variable(density: Density, v: Variable) -> tuple[str, str, str]:
    structure = structure_of(density)
    if v in structure.conditionals:
        links = structure.links[v]
        return (
            v.family,
            structure.conditionals[v].name,
            f"it is {' and '.join(links)}" if links else "it has no children",
        )
    if v.discrete and (sets := enumerated(density, v)):
        return v.family, "Categorical", f"its {sets[0].values.size} values are enumerated"
    return v.family, "none", structure.reasons[v]
