from . import testing
from .checks.verdict import Check
from .errors import (
    BoundaryModeError,
    DataError,
    DiscreteVariableError,
    ImproperPosteriorError,
    InputError,
    ModelError,
    NoModeError,
    NotApplicableError,
    NotConjugateError,
    PplkitError,
    SaddlePointError,
    SingularHessianError,
    TimeBudgetError,
    TooLargeError,
    UntrustedFitWarning,
)
from .methods.advi import advi
from .methods.cavi import cavi
from .methods.exact import exact
from .methods.gibbs import gibbs
from .methods.laplace import find_map, laplace
from .methods.nested_laplace import nested_laplace
from .methods.nuts import nuts
from .results.fit import Evidence, Fit, Gaussian, NoTrustedFitError
from .results.marginal import Marginal
from .workflow.calibrate import Calibration, calibrate
from .workflow.check import check
from .workflow.compare import Comparison, compare
from .workflow.elicit import elicit
from .workflow.evidence import BayesFactor, bayes_factor, evidence
from .workflow.explain import Explanation, explain
from .workflow.extend import extend
from .workflow.fit import fit
from .workflow.forecast import forecast
from .workflow.predict import predictive, prior_predictive
from .workflow.probability import Probability, probability
from .workflow.stepwise import Steps, stepwise
from .workflow.storage import load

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
    "ModelError",
    "NoModeError",
    "NoTrustedFitError",
    "NotApplicableError",
    "NotConjugateError",
    "PplkitError",
    "Probability",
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
    "forecast",
    "gibbs",
    "laplace",
    "load",
    "nested_laplace",
    "nuts",
    "predictive",
    "prior_predictive",
    "probability",
    "stepwise",
    "testing",
]
