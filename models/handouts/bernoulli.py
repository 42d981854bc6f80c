"""The report for exercise 1."""

import numpy as np

import pplkit as pk
from pplkit.report import figures
from pplkit.report.page import Figure, Heading, Page, Prose

from ..bernoulli import bernoulli_haldane, bernoulli_haldane_exact, bernoulli_logit
from .common import QUIET, every_method, peak_of, table

_CASES = [
    (10, 1),
    (10, 2),
    (10, 3),
    (10, 5),
    (30, 3),
    (30, 9),
    (30, 15),
    (100, 3),
    (100, 30),
    (100, 50),
    (1000, 30),
    (1000, 300),
]


def scales(n: int, s: int) -> tuple[float, float, float]:
    """Each normal approximation's distance from the posterior, and the mass outside (0, 1).

    The first and last are for the probability scale, and NaN where it has no mode.
    """
    y = np.arange(n) < s
    found = pk.compare(
        bernoulli_haldane(y), ["laplace_natural", "laplace"], bernoulli_haldane_exact(y), **QUIET
    )
    natural = found.fits.get("laplace_natural")
    outside = natural.gaussian.mass_outside if natural and natural.gaussian else np.nan
    return found.worst.distance["laplace_natural"], found.worst.distance["laplace"], outside


def _scales_figure() -> Figure:
    figure, (left, right) = figures.panels(2)
    sizes = [10, 20, 50, 100, 300, 1000]
    for colour, share in zip(figures.COLOURS, (0.2, 0.5), strict=False):
        natural, logit, outside = np.array([scales(n, round(share * n)) for n in sizes]).T
        left.loglog(
            sizes, natural, "o--", color=colour, label=f"probability scale, s = {share:g} n"
        )
        left.loglog(sizes, logit, "s-", color=colour, label=f"logit scale, s = {share:g} n")
        right.semilogx(sizes, 100 * outside, "o--", color=colour)
    left.set(xlabel="trials n", ylabel="distance from the posterior")
    right.set(xlabel="trials n", ylabel="mass outside (0, 1), %")
    figures.legend(figure, columns=2)
    return Figure(
        figure,
        "The two approximations as the data grow. On the logit scale no mass is ever outside (0, "
        "1).",
    )


def page() -> Page:
    exact = bernoulli_haldane_exact()
    comparison = pk.compare(bernoulli_haldane(), reference=exact, **QUIET)
    natural, logit = comparison.fits["laplace_natural"], comparison.fits["laplace"]
    assert natural.gaussian
    outside, distance = natural.gaussian.mass_outside, comparison.worst.distance
    both = {
        "Haldane prior on θ": comparison.fits["exact"],
        "flat prior on β": pk.exact(bernoulli_logit(), **QUIET),
    }
    cases = {case: scales(*case) for case in _CASES}
    wins = sum(not a <= b for a, b, _ in cases.values())
    return Page(
        "Exercise 1: Bernoulli trials with the Haldane prior",
        "The logit scale suits a normal approximation better: for 3 successes in 10 its cdf is "
        f"within {distance['laplace']:.3f} "
        f"of the posterior's, against {distance['laplace_natural']:.3f} on the probability scale, "
        f"which also puts {outside:.1%} of its mass outside (0, 1).",
        [
            Heading("The problem"),
            Prose("""
                We see s successes in n trials, here 3 in 10. The prior for the probability θ is
                Haldane's, ∝ 1 / (θ(1 − θ)), which is improper. Find the normal approximation to the
                posterior of θ, and that of β = log(θ / (1 − θ)). Which scale suits it better?
                """),
            Heading("Derivation"),
            Prose("""
                The posterior is ∝ θ^(s − 1) (1 − θ)^(n − s − 1), which is Beta(s, n − s). It
                integrates only if 0 < s < n. A normal approximation has the mode as its mean and
                the observed information J, minus the second derivative of the log density, as its
                precision.

                - **For θ**, the slope (s − 1)/θ − (n − s − 1)/(1 − θ) is zero at (s − 1)/(n − 2),
                  where J = (n − 2)²/(s − 1) + (n − 2)²/(n − s − 1).
                - **For β**, the Jacobian dθ/dβ = θ(1 − θ) cancels the prior, so the prior on β is
                  flat and the log density is sβ − n log(1 + exp β). Its mode is log(s/(n − s)),
                  where J = s(n − s)/n.
                """),
            table(
                ["Scale", "Mode, by hand", "Mode, computed", "J, by hand", "J, computed"],
                [
                    (name, peak.mode, peak_of(fit)[0], peak.information, peak_of(fit)[1])
                    for name, peak, fit in (
                        ("probability θ", exact.peaks["natural"], natural),
                        ("logit β", exact.peaks["unconstrained"], logit),
                    )
                ],
            ),
            Heading("The Haldane prior is flat on the logit"),
            Prose(
                "Integrating the two models numerically gives one posterior for θ, and it is "
                "Beta(3, 7)."
            ),
            table(
                ["Model", "Mean", "sd", "Pr(θ < 0.5)", "Log evidence"],
                [
                    (
                        name,
                        fit["theta"].mean(),
                        fit["theta"].std(),
                        fit["theta"].cdf(0.5),
                        fit.log_evidence,
                    )
                    for name, fit in both.items()
                ]
                + [
                    (
                        "Beta(3, 7)",
                        exact["theta"].mean(),
                        exact["theta"].std(),
                        exact["theta"].cdf(0.5),
                        exact.log_evidence,
                    )
                ],
                digits=6,
            ),
            Heading("Which scale suits a normal approximation?"),
            Prose(f"""
                The distance is the greatest gap between the approximation's cdf and the
                posterior's, which does not depend on the scale. The logit scale is closer in
                {wins} of these {len(cases)} cases. Its lead is greatest when successes are few,
                since the posterior of θ is then skewed and pressed against 0. With s = 1 or s = n
                − 1 the density of θ is highest at the boundary, so there is no approximation on
                that scale at all, while β still has an interior mode.
                """),
            table(
                [
                    "n",
                    "s",
                    "Distance, probability scale",
                    "Distance, logit scale",
                    "Mass outside (0, 1), probability scale",
                ],
                [
                    (
                        n,
                        s,
                        "no mode" if np.isnan(a) else f"{a:.4f}",
                        f"{b:.4f}",
                        "no mode" if np.isnan(a) else f"{out:.2%}",
                    )
                    for (n, s), (a, b, out) in cases.items()
                ],
            ),
            _scales_figure(),
            *every_method(comparison),
        ],
    )
