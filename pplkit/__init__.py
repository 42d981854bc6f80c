"""The posterior of any PyMC model, exact where possible, and how wrong each approximation is."""

from pplkit import testing
from pplkit.errors import (
    BoundaryModeError,
    DataError,
    DiscreteVariableError,
    ImproperPosteriorError,
    InputError,
    NoModeError,
    NotApplicableError,
    NotConjugateError,
    NoTrustedFitError,
    PplkitError,
    SaddlePointError,
    SingularHessianError,
    TimeBudgetError,
    TooLargeError,
    UntrustedFitWarning,
)
from pplkit.methods.advi import advi
from pplkit.methods.cavi import cavi
from pplkit.methods.exact import exact
from pplkit.methods.gibbs import gibbs
from pplkit.methods.laplace import find_map, laplace
from pplkit.methods.nuts import nuts
from pplkit.results.checks import Check
from pplkit.results.fit import Evidence, Fit, Gaussian
from pplkit.results.marginal import Marginal
from pplkit.workflow.calibrate import Calibration, calibrate
from pplkit.workflow.check import check
from pplkit.workflow.compare import Comparison, compare
from pplkit.workflow.elicit import elicit
from pplkit.workflow.evidence import BayesFactor, bayes_factor, evidence
from pplkit.workflow.explain import Explanation, explain
from pplkit.workflow.fit import fit
from pplkit.workflow.predict import extend, predictive, prior_predictive
from pplkit.workflow.stepwise import Steps, stepwise

__all__ = [
    "BayesFactor",
    "BoundaryModeError",
    "Calibration",
    "Check",
    "Comparison",
    "DataError",
    "DiscreteVariableError",
    "Evidence",
    "Explanation",
    "Fit",
    "Gaussian",
    "ImproperPosteriorError",
    "InputError",
    "Marginal",
    "NoModeError",
    "NoTrustedFitError",
    "NotApplicableError",
    "NotConjugateError",
    "PplkitError",
    "SaddlePointError",
    "SingularHessianError",
    "Steps",
    "TimeBudgetError",
    "TooLargeError",
    "UntrustedFitWarning",
    "advi",
    "bayes_factor",
    "calibrate",
    "cavi",
    "check",
    "compare",
    "elicit",
    "evidence",
    "exact",
    "explain",
    "extend",
    "find_map",
    "fit",
    "gibbs",
    "laplace",
    "nuts",
    "predictive",
    "prior_predictive",
    "stepwise",
    "testing",
]
