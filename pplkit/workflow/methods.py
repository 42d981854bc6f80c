"""The methods by name, for the work that runs several of them."""

from collections.abc import Callable

from pplkit.errors import InputError
from pplkit.methods.advi import run_advi
from pplkit.methods.cavi import run_cavi
from pplkit.methods.exact import run_exact
from pplkit.methods.gibbs import run_gibbs
from pplkit.methods.laplace import run_laplace
from pplkit.methods.nuts import run_nuts
from pplkit.methods.run import Run
from pplkit.results.fit import Fit
from pplkit.workflow.fit import run_fit

METHODS: dict[str, Callable[[Run], Fit]] = {
    "exact": run_exact,
    "laplace": lambda run: run_laplace(run, "unconstrained"),
    "laplace_natural": lambda run: run_laplace(run, "natural"),
    "advi": lambda run: run_advi(run, "meanfield"),
    "advi_fullrank": lambda run: run_advi(run, "fullrank"),
    "cavi": run_cavi,
    "gibbs": run_gibbs,
    "nuts": run_nuts,
}


def method_named(name: object) -> Callable[[Run], Fit]:
    """One of `METHODS`, or "fit". A function such as `pk.advi` stands for its name."""
    known = METHODS | {"fit": run_fit}
    key = getattr(name, "__name__", name)
    if not isinstance(key, str) or key not in known:
        raise InputError(f"There is no method {name!r}. Choose from: {', '.join(known)}.")
    return known[key]
