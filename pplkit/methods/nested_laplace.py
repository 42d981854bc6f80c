"""Laplace's method for a model's normal effects, nested in an integral over its other variables."""

from functools import cache, cached_property

import numpy as np
import pymc as pm
from scipy import special, stats

from pplkit.density.model import Density
from pplkit.errors import NotApplicableError, TooLargeError
from pplkit.geometry.peak import climb_from, find_peak, require_mode
from pplkit.geometry.tails import count_moments
from pplkit.graph.evaluators.program import Program, kernel_is_due
from pplkit.methods.approximation import (
    approximate_evidence,
    by_name_only,
    coordinate_labels,
    error_checks,
    sample_size,
)
from pplkit.methods.run import Names, Run, Seed, named_method
from pplkit.numerics.arrays import Array, affordable, weighted_moments
from pplkit.numerics.laws import Law, Mixed, Named
from pplkit.numerics.normal import Normal, even_points
from pplkit.numerics.skewed import Skewed
from pplkit.numerics.stratified import resampled
from pplkit.results.draws import Draws
from pplkit.results.fit import Fit, Gaussian
from pplkit.structure.effects import coefficients, gaussian_effects
from pplkit.structure.links import LinkError
from pplkit.structure.nested import Expansion, Marginalised, expansion_of

# The most coordinates outside the block.
MAX_SCALES = 30
# The work to spend on each Newton step at all the points of the rule. It has at least this many
# points, and at most this many, for each coordinate.
_WORK, _POINTS = 1e8, (64, 256)
# Its shape is fitted this many times, each on this share of the points.
_ROUNDS, _PILOT = 2, 4
# Its tails are those of a Student t with these degrees of freedom, and this many more for each
# coordinate.
_DOF, _DOF_EACH = 3, 1
# A point with less than this share of the mean weight is dropped.
_NEGLIGIBLE = 1e-6
# Newton's method takes over from a climb of at most this many iterations, to this slope.
_CLIMB = 30, 1e-3
# The step, in sds of the scales, that shows how they move the effects' mode.
_STEP = 1e-3
# The work in a call, past which draws at one point share its factorisation.
_CALL_WORK = 1e6
# Longer quantities are summarised from draws.
_MAX_ANALYTIC = 200_000


def nested_laplace(
    model: pm.Model | None = None,
    *,
    random_seed: Seed = None,
    progressbar: bool = True,
    draws: int | None = None,
    var_names: Names = None,
) -> Fit:
    """Integrate out the normal effects by Laplace's method, and the rest numerically, as INLA does.

    The effects are all variables whose prior is normal given the others, centred or not. Given
    the others they are taken to be normal, with their mean corrected for skew. That is exact for a
    normal likelihood, and biased for binary data in small clusters.

    Parameters
    ----------
    model : pm.Model, optional
        By default, that of the enclosing `with` block.
    random_seed, progressbar, draws, var_names
        As for `laplace`.

    Returns
    -------
    Fit
        With its estimate of the evidence and its measured error. `gaussian` has the mode of the
        scales, the effects' mode there, and their standard errors as TMB reports them.

    Raises
    ------
    NotApplicableError
        If there are no such effects, or the likelihood's curvature in them cannot be read.
    NoModeError, DiscreteVariableError, ImproperPosteriorError, TooLargeError

    References
    ----------
    Rue, Martino and Chopin (2009). Approximate Bayesian inference for latent Gaussian models by
    using integrated nested Laplace approximations.
    """
    run = Run.of(model, random_seed, draws, var_names)
    return named_method("nested_laplace", progressbar, run_nested_laplace, run)


def describe(density: Density) -> str:
    effects = _expansion(density).effects
    others = ", ".join(v.name for v in density.variables if v not in effects)
    rest = f"; a numerical integral over {others}" * bool(others)
    return f"Laplace's method for {', '.join(v.name for v in effects)}{rest}."


def _expansion(density: Density) -> Expansion:
    density.require_continuous("nested_laplace")
    if not (effects := gaussian_effects(density) or coefficients(density)):
        raise NotApplicableError(
            "nested_laplace needs effects with a normal prior, and there are none. Use pk.laplace."
        )
    target = density.target
    if (count := (scales := ~target.mask(effects)).sum()) > MAX_SCALES:
        raise TooLargeError(
            f"{target.names(scales)} are not normal effects, and {count:,} coordinates are past "
            f"the limit of {MAX_SCALES} for nested_laplace. Use pk.fit."
        )
    try:
        return expansion_of(density, tuple(effects))
    except LinkError as error:
        raise NotApplicableError(
            f"nested_laplace needs the curvature in {target.names(~scales)}, which involves "
            f"{error}. Use pk.fit."
        ) from error


@kernel_is_due()
def run_nested_laplace(run: Run) -> Fit:
    density, target = run.density, Marginalised(_expansion(run.density))
    run.clock.lap("compile")
    count_moments(density)
    run.clock.lap("check")
    mode = _mode(target)
    rule, seed = _Rule(target, mode, run.rng), run.seed()
    gaussian = _gaussian(run, rule, mode)

    dim = target.expansion.basis.dim

    def draws(z: Array, rng: np.random.Generator) -> Draws:
        return Draws.at(density, rule.draw(z, rng))

    def sample() -> Draws:
        rng = np.random.default_rng(seed)
        return draws(even_points(sample_size(run), dim, rng), rng)

    posterior = run.posterior(
        None,
        lambda count, rng: draws(rng.standard_normal((count, dim)), rng),
        make_sample=cache(sample),
        make_law=by_name_only(density, cache(rule.law)),
    )
    run.clock.lap("run")
    own = Normal(weighted_moments(rule.means, rule.weights)[0], gaussian.sd)
    posterior, checks, mass = error_checks(run, posterior, own, lambda _: "use pk.fit")
    evidence = approximate_evidence(rule.log_mass, "the nested Laplace approximation", mass)
    return run.finish("nested_laplace", posterior, checks, evidence, gaussian)


def _mode(target: Marginalised) -> Normal:
    if np.isinf(target.at(target.start)):
        raise NotApplicableError(
            f"{target.joint.names(target.inner)} have no smooth mode given the other variables' "
            "starting values. Use pk.fit."
        )
    if not target.dim:
        return Normal(target.start, np.empty((0, 0)))
    frame = Normal(target.start, np.ones(target.dim))
    near = climb_from(target, target.start[None], frame, *_CLIMB)  # as each Hessian is dear
    start = near.points[0] if near.converged[0] else target.start
    require_mode(target, peak := find_peak(target, start))
    return peak.normal


class _Rule:
    """Evenly spread points of the scales, with their `weights` and the effects' `means` at each."""

    def __init__(self, target: Marginalised, mode: Normal, rng: np.random.Generator) -> None:
        self.target, self.expansion, self._rng = target, target.expansion, rng
        least, most = (n * target.dim for n in _POINTS)
        count = 2 ** int(np.ceil(np.log2(max(affordable(_WORK, target.work, least, most), 1))))
        law = Skewed.like(mode)
        for _ in range(_ROUNDS if target.dim else 0):
            modes, ratios = self._weighed(law, count // _PILOT)
            rows = resampled(special.softmax(ratios), count, rng)
            law = law.fitted(modes[rows][:, ~target.inner])
        modes, ratios = self._weighed(law, count)
        self.log_mass = float(special.logsumexp(ratios) - np.log(count))
        kept = ratios > self.log_mass + np.log(_NEGLIGIBLE)
        self.modes, self.weights = modes[kept], special.softmax(ratios[kept])
        self.means = self.modes.copy()
        self.means[:, target.inner] += self.expansion.shift(*target.joint.split(self.modes))[0]

    def _weighed(self, law: Skewed, count: int) -> tuple[Array, Array]:
        """The modes at quantiles of a skewed Student t, and the logs of their ratios to it."""
        dim = self.target.dim
        tails = stats.t(_DOF + _DOF_EACH * dim)
        if dim == 1:
            z = tails.ppf((np.arange(count)[:, None] + 0.5) / count)
        else:
            z = tails.ppf(special.ndtr(even_points(count, dim, self._rng)))
        scales, log_jacobian = law.at(z)
        modes = self.target.modes(scales)
        log_volume = log_jacobian + law.log_volume - tails.logpdf(z).sum(axis=1)
        return modes, self.target.at_modes(modes) + log_volume

    def offsets(self, mode: Array, z: Array) -> Array:
        """Of all coordinates, about one mode or one for each row of `z`."""
        out = np.zeros((len(z), self.target.inner.size))
        out[:, self.target.inner] = self.expansion.offsets(*self.target.joint.split(mode), z)[0]
        return out

    def draw(self, z: Array, rng: np.random.Generator) -> Array:
        rows = resampled(self.weights, len(z), rng)
        if len(z) * self.target.work < _CALL_WORK * len(self.weights):
            return self.means[rows] + self.offsets(self.modes[rows], z)
        points = self.means[rows]
        for row in np.unique(rows):
            points[rows == row] += self.offsets(self.modes[[row]], z[rows == row])
        return points

    @cached_property
    def _variances(self) -> dict[str, Array]:
        """Of all that is affine in the effects at once, as they share one selected inverse."""
        quantities, joint = self.expansion.density.quantities, self.target.joint
        short = (name for name, value in quantities.items() if 0 < value.size <= _MAX_ANALYTIC)
        nodes = {name: node for name in short if (node := self.expansion.spread_of(name))}
        program = Program(joint.inputs, [(x, quantities[name].size) for name, x in nodes.items()])
        found = program(*joint.split(self.modes), rows=len(self.modes))
        return dict(zip(nodes, found, strict=True))

    def law(self, name: str) -> Law | None:
        """A mixture of normals, for whatever is affine in the effects."""
        if name not in self._variances:
            return None
        density = self.expansion.density
        mean = Draws.at(density, self.means).get(name)
        sd = np.sqrt(self._variances[name])
        if len(mean) == 1:
            return Named(stats.norm, loc=mean, scale=sd)
        return Mixed(stats.norm, self.weights, loc=mean, scale=sd)


def _gaussian(run: Run, rule: _Rule, mode: Normal) -> Gaussian:
    """The effects' spread at the mode, and that which the scales pass on to them."""
    target, expansion = rule.target, rule.expansion
    steps = _STEP * mode.full_root.T
    modes = target.modes(mode.mean + np.vstack([np.zeros(target.dim), steps, -steps]))
    passed = np.subtract(*np.split(modes[1:], 2)) / (2 * _STEP)
    variance, inputs = (passed**2).sum(axis=0), expansion.basis.inputs
    own = [(expansion.variance(expansion.basis.link(x, x.size)), x.size) for x in inputs]
    found = Program(target.joint.inputs, own)(*target.joint.split(modes[:1]))
    variance[target.inner] += np.hstack(found)[0]

    def whole() -> Normal:
        root = np.vstack([passed, rule.offsets(modes[:1], np.eye(expansion.basis.dim))])
        return Normal(modes[0], root.T)

    normal = Normal(modes[0], np.sqrt(variance))
    return Gaussian(coordinate_labels(run), "unconstrained", normal, _whole=cache(whole))
