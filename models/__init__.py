"""The course exercises: PyMC model factories, each with its closed form.

A factory takes the data as `y` and the prior's numbers as keywords. ``NAME_exact`` takes the same
arguments and returns the posterior worked out in NumPy and SciPy, without PyMC or pplkit.
"""

from . import kernels, representations
from .bernoulli import (
    bernoulli_haldane,
    bernoulli_haldane_exact,
    bernoulli_logit,
    bernoulli_logit_exact,
)
from .closed_form import ClosedForm
from .exponential import exponential_normal, exponential_normal_exact
from .gamma_counts import poisson_gamma, poisson_gamma_exact, poisson_gamma_predictive
from .known_variance import normal_normal, normal_normal_exact
from .poisson import (
    poisson_lognormal,
    poisson_lognormal_exact,
    poisson_normal,
    poisson_normal_exact,
)
from .unknown_precision import (
    normal_gamma,
    normal_gamma_cavi,
    normal_gamma_exact,
    normal_gamma_gibbs,
)

__all__ = [
    "ClosedForm",
    "bernoulli_haldane",
    "bernoulli_haldane_exact",
    "bernoulli_logit",
    "bernoulli_logit_exact",
    "exponential_normal",
    "exponential_normal_exact",
    "kernels",
    "normal_gamma",
    "normal_gamma_cavi",
    "normal_gamma_exact",
    "normal_gamma_gibbs",
    "normal_normal",
    "normal_normal_exact",
    "poisson_gamma",
    "poisson_gamma_exact",
    "poisson_gamma_predictive",
    "poisson_lognormal",
    "poisson_lognormal_exact",
    "poisson_normal",
    "poisson_normal_exact",
    "representations",
]
