"""What the graph proves about a model, and which methods follow from it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd
import pymc as pm

from pplkit.density.model import Density, density_of, resolve
from pplkit.density.target import MAX_DENSE
from pplkit.density.variable import Variable
from pplkit.errors import NotApplicableError
from pplkit.methods.exact import plan
from pplkit.structure.analysis import structure_of
from pplkit.structure.labels import enumerated
from pplkit.structure.meanfield import meanfield_of


@dataclass(frozen=True, repr=False)
class Explanation:
    """What was found in a model.

    Attributes
    ----------
    variables : DataFrame
        For each free variable: its prior, its conditional family or "none", and why.
    methods : DataFrame
        For each method: whether it applies, and how or why not.
    """

    variables: pd.DataFrame
    methods: pd.DataFrame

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
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            return self.variables.to_html() + self.methods.to_html()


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
    density = density_of(resolve(model))
    _ = density.start
    names = pd.Index([v.name for v in density.variables], name="variable")
    variables = pd.DataFrame(
        [_variable(density, v) for v in density.variables], names, ["prior", "conditional", "why"]
    )
    ways: dict[str, Callable[[Density], str]] = {
        "exact": _exact,
        "laplace": _laplace,
        "advi": lambda d: _smooth(d, "advi"),
        "cavi": _cavi,
        "gibbs": _gibbs,
        "nuts": lambda d: _smooth(d, "nuts"),
    }
    rows = []
    for way in ways.values():
        try:
            rows.append((True, way(density)))
        except NotApplicableError as error:
            rows.append((False, str(error)))
    found = Explanation(
        variables, pd.DataFrame(rows, pd.Index(list(ways), name="method"), ["applies", "how"])
    )
    if not hasattr(sys, "ps1") if show is None else show:
        print(found)
    return found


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


def _joined(variables: list[Variable]) -> str:
    return ", ".join(v.name for v in variables)


def _exact(density: Density) -> str:
    collapsed = plan(density)
    if collapsed.scale_family:
        return f"Closed form: Normal-{collapsed.scale_family.name}."
    parts = {
        "closed form for": list(collapsed.owner),
        "quadrature over": [v for v in collapsed.rest if not v.discrete],
        "summation over": density.discrete,
    }
    text = "; ".join(f"{how} {_joined(variables)}" for how, variables in parts.items() if variables)
    return f"{text[0].upper()}{text[1:]}."


def _smooth(density: Density, method: str) -> str:
    density.require_continuous(method)
    return "Every variable is continuous."


def _laplace(density: Density) -> str:
    _smooth(density, "laplace")
    if density.target.dim > MAX_DENSE:
        raise NotApplicableError(
            f"{density.target.dim:,} coordinates are past its limit of {MAX_DENSE:,}."
        )
    return "Every variable is continuous; it also needs an interior mode."


def _cavi(density: Density) -> str:
    meanfield_of(structure_of(density))
    return "Every conditional is conjugate."


def _gibbs(density: Density) -> str:
    sliced = [v for v in density.variables if _variable(density, v)[1] == "none"]
    return (
        f"Slice steps for {_joined(sliced)}."
        if sliced
        else "Every variable is drawn from its conditional."
    )
