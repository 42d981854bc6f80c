"""Everything pplkit raises or warns of. A message names the variable, the cause and what to try."""

from typing import Any


class PplkitError(Exception):
    """Base class of every pplkit error."""


class InputError(PplkitError, ValueError):
    """An argument makes no sense."""


class DataError(InputError):
    """The data hold NaN or infinity, or no parameter value can produce them."""


class NotApplicableError(PplkitError):
    """The method cannot be used on this model; another may be."""


class DiscreteVariableError(NotApplicableError):
    """The method needs gradients, and the model has a discrete free variable."""


class NotConjugateError(NotApplicableError):
    """A variable has no conditional in closed form."""


class TooLargeError(NotApplicableError):
    """The model is past a stated size limit of the method."""


class NoModeError(NotApplicableError):
    """The log density has no smooth interior maximum."""


class BoundaryModeError(NoModeError):
    """The density is highest at the edge of its support."""


class SaddlePointError(NoModeError):
    """The only stationary point found is not a maximum."""


class SingularHessianError(NoModeError):
    """The log density has no curvature in some direction at its maximum."""


class ImproperPosteriorError(PplkitError):
    """The density does not integrate, so no posterior exists."""


class TimeBudgetError(PplkitError):
    """The time allowed ran out."""


class NoTrustedFitError(PplkitError):
    """No method passed its checks.

    Attributes
    ----------
    best : Fit or None
        The attempt that came closest, if any method ran to the end.
    attempts : tuple of Attempt
        What was tried, and why it was passed over.
    """

    def __init__(self, message: str, best: Any = None, attempts: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.best = best
        self.attempts = attempts


class UntrustedFitWarning(UserWarning):
    """A named method returned a fit that failed a check."""
