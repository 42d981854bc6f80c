"""Newton's method on the exact Hessian, and a diagnosis of where it ends."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import linalg

from pplkit.clock import check_time
from pplkit.density.climb import climb
from pplkit.density.node import Array
from pplkit.density.target import Target
from pplkit.errors import (
    BoundaryModeError,
    NoModeError,
    SaddlePointError,
    SingularHessianError,
)

# A "boundary" is the edge of a transformed variable's support; a "wall" is any other drop to zero.
# A "slab" is wide, low mass about another peak.
type Ending = Literal["mode", "boundary", "wall", "runaway", "saddle", "singular", "kink", "slab"]

# Past this many coordinates L-BFGS does the climbing, as each Newton step costs a factorisation.
MAX_NEWTON = 300
# An eigenvalue of the Hessian, scaled to a unit diagonal, is rounding error below this.
_SINGULAR = 1e-13
# A transformed coordinate that has moved this far is at the edge of its support.
RUNAWAY = 15.0
_ITERATIONS = 200


@dataclass(frozen=True)
class Peak:
    """Where a climb ended.

    `precision` is minus the Hessian, as a matrix or only its diagonal. At a kink or an edge it is
    read from the density's width instead. `direction` points at the trouble, if there is any.
    """

    point: Array
    logp: float
    ending: Ending
    precision: Array
    direction: Array | None = None

    @property
    def is_mode(self) -> bool:
        return self.ending == "mode"

    @cached_property
    def root(self) -> Array:
        """R with covariance R R'; the sds if the precision is diagonal."""
        if self.precision.ndim == 1:
            return self.precision**-0.5
        lower = np.linalg.cholesky(self.precision)
        return linalg.solve_triangular(lower, np.eye(len(lower)), lower=True).T

    @cached_property
    def sd(self) -> Array:
        return self.root if self.root.ndim == 1 else np.linalg.norm(self.root, axis=1)

    @cached_property
    def log_mass(self) -> float:
        """Laplace's estimate of the mass about this peak."""
        widths = self.root if self.root.ndim == 1 else np.diag(self.root)
        return float(self.logp + np.log(widths * np.sqrt(2 * np.pi)).sum())

    def distance(self, points: Array) -> Array:
        """Squared, in sds."""
        offsets = points - self.point
        scaled = offsets * self.precision if self.root.ndim == 1 else offsets @ self.precision
        return np.einsum("ij,ij->i", scaled, offsets)


def stretch(root: Array, z: Array) -> Array:
    """Rows of standardised coordinates as offsets, for a full or a diagonal `root`."""
    return z * root if root.ndim == 1 else z @ root.T


def shrink(root: Array, slopes: Array) -> Array:
    """Rows of gradients, carried to the standardised coordinates."""
    return slopes * root if root.ndim == 1 else slopes @ root


def first_peak(target: Target) -> Peak:
    """The peak above the target's start."""
    if "peak" not in target.memo:
        target.memo["peak"] = find_peak(target, target.start)
    return target.memo["peak"]


def escaped(target: Target, peak: Peak) -> Array:
    """The transformed coordinates that ran off to the edge of their support, as in a funnel."""
    if peak.ending != "boundary" or peak.direction is None:
        return np.zeros(target.dim, bool)
    return target.transformed & involved(peak.direction)


def typical(target: Target) -> Peak:
    """A point and scale to start from: the first peak, but with escaping variables held back."""
    if "typical" not in target.memo:
        peak = first_peak(target)
        held = [target.variables[i] for i in np.unique(target.owner[escaped(target, peak)])]
        if held:
            point, precision, free = target.start.copy(), np.ones(target.dim), ~target.mask(held)
            if free.any():
                inner = typical(target.holding(held, point))
                point[free], precision[free] = inner.point, inner.sd**-2.0
            peak = Peak(
                point, float(target.logp(point[None])[0]), "boundary", precision, peak.direction
            )
        target.memo["typical"] = peak
    return target.memo["typical"]


def find_peak(target: Target, start: Array, dense: bool = False) -> Peak:
    """Climb from `start`. A large target gets a full Hessian only if `dense`."""
    if target.dim <= MAX_NEWTON:
        return newton(target, start)
    point, converged = start, False
    for _ in range(6):
        curvature = np.abs(np.nan_to_num(target.diagonal_precision(point), posinf=0, neginf=0))
        sd, centre = np.where(curvature > 0, curvature, 1.0) ** -0.5, point

        def objective(z: Array, sd: Array = sd, centre: Array = centre) -> tuple[Array, Array]:
            values, slopes = target.logp_and_gradient(centre + sd * z)
            return values, slopes * sd

        result = climb(objective, np.zeros((1, target.dim)), iterations=100)
        point, converged = centre + sd * result.points[0], bool(result.converged[0])
        gone = target.transformed & (np.abs(point - start) > RUNAWAY)
        if (converged and len(result.history) < 30) or len(result.history) == 1:
            break
    if dense and (converged or not gone.any()):
        return newton(target, point)
    ending: Ending = "mode" if converged else "boundary" if gone.any() else "kink"
    direction = None if converged else np.where(gone | ~gone.any(), point - start, 0.0)
    return Peak(point, float(result.values[0]), ending, sd**-2.0, direction)


@np.errstate(all="ignore")
def newton(target: Target, start: Array, moving: Array | None = None) -> Peak:
    """Damped Newton steps on the coordinates marked `moving`, or on all.

    Steps are worked out on the Hessian scaled to a unit diagonal, so the units do not matter.
    """
    axes = np.eye(target.dim) if moving is None else np.eye(target.dim)[moving]
    point, saddle = start, None
    previous, step = np.inf, np.zeros(len(axes))
    for _ in range(_ITERATIONS):
        check_time()
        values, slopes = target.logp_and_gradient(point[None])
        value, slope = float(target.logp(point[None])[0]), axes @ slopes[0]
        precision = target.curvature(point[None], axes)[
            :, slice(None) if moving is None else moving
        ]
        if not (np.isfinite(values[0]) and np.isfinite(precision).all()):
            break
        precision = (precision + precision.T) / 2
        roots, vectors = _principal_axes(precision)
        along = vectors.T @ slope
        sizes = np.maximum(np.abs(roots), _SINGULAR)
        step, decrement = vectors @ (along / sizes), float(along**2 @ (1 / sizes))
        if decrement < 1e-6 and roots[0] < -1e-8:
            saddle = step = vectors[:, 0] / np.sqrt(sizes[0])
        elif decrement < 1e-6:
            # Gains this small are lost in the rounding of the value, so go by the slope alone.
            if decrement < 1e-24 or decrement > 0.9 * previous or roots[0] < _SINGULAR:
                doubt = _probe(
                    target, point, value, roots, (vectors / np.sqrt(sizes)).T[:MAX_NEWTON] @ axes
                )
                if doubt is None:
                    return Peak(point, value, "mode", precision)
                return _failure(target, start, point, value, *doubt, axes)
            if np.isfinite(target.logp((point + step @ axes)[None])[0]):
                point, previous = point + step @ axes, decrement
                continue
        better = _best_along(target, point, value, step @ axes)
        if better is None:
            break
        point = better
    ending: Ending = "kink" if saddle is None else "saddle"
    return _failure(target, start, point, value, ending, step @ axes, axes)


def _principal_axes(precision: Array) -> tuple[Array, Array]:
    """Curvatures in rising order, and directions that diagonalise the matrix with them."""
    diagonal = np.abs(np.diag(precision))
    scale = np.where(diagonal > 1e-290, diagonal, 1.0) ** -0.5
    scaled = np.clip(precision * scale * scale[:, None], -1e100, 1e100)
    if len(scaled) > MAX_NEWTON:  # Cholesky's axes cost a tenth, and serve if nothing is wrong
        lower, failed = linalg.lapack.dpotrf(scaled, lower=True)
        if (
            not failed
            and np.linalg.norm(inverse := linalg.lapack.dtrtri(lower, lower=True)[0]) < 1e5
        ):
            return np.ones(len(scaled)), inverse.T * scale[:, None]
    roots, vectors = np.linalg.eigh(scaled)
    return roots, vectors * scale[:, None]


def _best_along(target: Target, point: Array, value: float, step: Array) -> Array | None:
    longest = np.abs(step[target.transformed]).max(initial=0)
    step = step * min(1, 8 / longest) if longest else step  # the log scale makes 8 a long way
    short = 4.0 ** -np.arange(1, 41)
    for lengths in (np.array([0.5, 1, 2, 4]), short[:4], short[4:]):
        trials = point + lengths[:, None] * step
        found = target.logp(trials)
        if found.max() > value + 1e-15 * abs(value):
            return trials[np.argmax(found)]
    return None


def _probe(
    target: Target, point: Array, value: float, roots: Array, directions: Array
) -> tuple[Ending, Array] | None:
    """Check that the density falls as the Hessian says, a hundredth of an sd away."""
    if roots[0] < _SINGULAR:
        return "singular", directions[0]
    reach = max(0.01, 1e-6 * np.sqrt(abs(value)))
    drops = value - target.logp(point + reach * np.vstack([directions, -directions]))
    ratios = drops.reshape(2, -1) / (reach**2 / 2)
    if ratios.min() < 0.1:
        side, worst = np.unravel_index(np.argmin(ratios), ratios.shape)
        flat = ratios[1 - side, worst] < 0.1
        return "singular" if flat else "runaway", (1 - 2 * side) * directions[worst]
    if ratios.min(axis=0).max() > 1e3:  # as at the top of exp(-x**4)
        return "singular", directions[np.argmax(ratios.min(axis=0))]
    return None


def _failure(
    target: Target,
    start: Array,
    point: Array,
    value: float,
    ending: Ending,
    direction: Array,
    axes: Array,
) -> Peak:
    direction = np.nan_to_num(direction, posinf=1e300, neginf=-1e300)
    gone = target.transformed & (np.abs(point - start) > RUNAWAY)
    if ending == "runaway" and (target.transformed & involved(direction)).any():
        ending = "boundary"
    elif gone.any():
        ending, direction = "boundary", np.where(gone, point - start, 0.0)
    elif ending == "kink":
        tiny = 1e-7 * (np.abs(point) + 1e-7) * np.sign(direction) * axes[:MAX_NEWTON]
        blocked = np.isinf(target.logp(point + tiny))
        if blocked.any():
            ending, direction = "wall", np.sign(direction) * axes[:MAX_NEWTON][blocked].sum(0)
        elif np.abs(point - start).max() > 1e12:
            ending, direction = "runaway", point - start
    return Peak(point, value, ending, widths(target, point, axes) ** -2.0, direction)


def widths(target: Target, point: Array, axes: Array) -> Array:
    """How far along each axis the log density stays within 1/2 of its value, on the longer side."""
    if len(axes) > MAX_NEWTON:
        return np.ones(len(axes))
    value = target.logp(point[None])[0]
    low, high = np.full((2, len(axes)), -30.0), np.full((2, len(axes)), 30.0)
    for _ in range(8):
        middle = (low + high) / 2
        trials = point + (np.exp(middle) * [[1], [-1]])[..., None] * axes
        within = target.logp(trials.reshape(-1, target.dim)).reshape(2, -1) > value - 0.5
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    return np.exp(high.max(axis=0))


def involved(direction: Array) -> Array:
    return np.abs(direction) >= 1e-7 * np.abs(direction).max()


def require_mode(target: Target, peak: Peak) -> None:
    """Raise the error that says why `peak` is no mode, if it is not."""
    if peak.direction is None:
        return
    names = ", ".join(target.names(involved(peak.direction)))
    other = "Use pk.fit, which needs no mode"
    if peak.ending in ("boundary", "wall"):
        raise BoundaryModeError(
            f"The density is highest at the boundary of the support of {names}, so there is no "
            f"interior mode on this scale. {other}, or try the other scale."
        )
    if peak.ending == "singular":
        raise SingularHessianError(
            f"The Hessian is singular in a direction that involves {names}: the model may not "
            "identify them. Give them proper priors or remove one."
        )
    if peak.ending == "saddle":
        raise SaddlePointError(
            f"The start is a saddle point in {names}, and no maximum lies beyond it. Check the "
            "model, or give them proper priors."
        )
    if peak.ending == "runaway":
        raise NoModeError(
            f"There is no mode: the density keeps rising as {names} goes to infinity. Give it a "
            "proper prior."
        )
    raise NoModeError(f"The density has no smooth maximum in {names}; it may have a kink. {other}.")
