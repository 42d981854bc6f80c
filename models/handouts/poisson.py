"""The report for exercise 2."""

import numpy as np
from scipy import stats

import pplkit as pk
from pplkit.report.page import Heading, Page, Prose

from ..closed_form import positive_root
from ..poisson import (
    poisson_lognormal,
    poisson_lognormal_exact,
    poisson_normal,
    poisson_normal_exact,
)
from .common import QUIET, every_method, peak_of, printed, table


def printed_values() -> dict[str, float]:
    """The worked solution's numbers, each computed by repeating its slip."""
    precision = 2 * 2.63
    mode = np.floor(100 * positive_root(precision, 100 - 2 * precision, 165)) / 100
    peak = poisson_lognormal_exact().peaks["unconstrained"]
    rounded = poisson_lognormal_exact(upper=2 * np.exp(0.03**0.5 * stats.norm.isf(0.01)))
    return {
        "mode": mode,
        "tail": stats.norm.sf(2, mode, 63.78**-0.5),
        "J of log": 100 * np.exp(round(rounded.peaks["unconstrained"].mode, 4)) + 1 / 0.03,
        "tail of log": stats.norm.sf(np.log(2), peak.mode, peak.information**-0.5) / 2,
    }


def page() -> Page:
    normal = pk.elicit("Normal", mean=2, above=3, probability=0.01)
    lognormal = pk.elicit("LogNormal", median=2, above=3, probability=0.01)
    forms = poisson_normal_exact(), poisson_lognormal_exact()
    a, b = (
        pk.compare(model, reference=form, tails={"lam": 2}, **QUIET)
        for model, form in zip((poisson_normal(), poisson_lognormal()), forms, strict=True)
    )
    (mode_a, j_a), (_, j_b) = (peak_of(c.fits["laplace"]) for c in (a, b))
    rough_a, rough_b = (c.fits["laplace"]["lam"].sf(2) for c in (a, b))
    right_a, right_b = (c.fits["exact"]["lam"].sf(2) for c in (a, b))
    slips = printed_values()

    def column(c: pk.Comparison) -> list[float | None]:
        exact = c.fits["exact"]
        return [
            *peak_of(c.fits["laplace"]),
            c.fits["laplace"]["lam"].sf(2),
            exact["lam"].sf(2),
            exact["lam"].mean(),
            exact["lam"].std(),
            exact.log_evidence,
        ]

    quantities = [
        "Mode",
        "J",
        "Pr(λ > 2), normal approximation",
        "Pr(λ > 2), exact",
        "Mean of λ",
        "sd of λ",
        "Log evidence",
    ]
    return Page(
        "Exercise 2: Poisson counts with an elicited prior",
        f"Pr(λ > 2) is {right_a:.4f} under the normal prior and {right_b:.4f} under the "
        "log-normal one; the normal approximations give "
        f"{rough_a:.4f} and {rough_b:.4f}, so the choice of approximation matters more here than "
        "the choice of prior.",
        [
            Heading("The problem"),
            Prose("""
                Counts of 0, 1, 2, 3, 4 and 5 were seen 18, 32, 27, 15, 6 and 2 times, so n = 100
                and Σy = 165. They are Poisson with rate λ. We believe that λ is about 2, and that
                it exceeds 3 with probability 0.01. Find the normal approximation to the
                posterior, and Pr(λ > 2), if (a) λ is normal, or (b) θ = log λ is normal.
                """),
            Heading("Derivation"),
            Prose(f"""
                A standard normal exceeds z = {stats.norm.isf(0.01):.4f} with probability 0.01,
                which fixes each prior's scale.

                - **(a)** σ = (3 − 2)/z, so σ² = {normal.sigma**2:.6f}. The log posterior is 165
                  log λ − 100λ − (λ − 2)²/2σ². Its mode is the positive root of λ²/σ² + (100 −
                  2/σ²)λ − 165 = 0, and J = 165/λ² + 1/σ². This prior gives λ ≤ 0 a mass of
                  {stats.norm.cdf(0, 2, normal.sigma):.1e}, which the likelihood rules out.
                - **(b)** ψ = (log 3 − log 2)/z, so ψ² = {lognormal.sigma**2:.7f}. The log
                  posterior is 165θ − 100 exp θ − (θ − log 2)²/2ψ². Newton's method finds its
                  mode, and J = 100 exp θ + 1/ψ². Then Pr(λ > 2) = Pr(θ > log 2), with no
                  Jacobian: a probability does not change with the scale.
                """),
            Heading("Answers"),
            table(
                ["Quantity", "(a), on λ", "(b), on θ"],
                zip(quantities, column(a), column(b), strict=True),
            ),
            Prose(f"""
                The approximation in (a) is {1 - rough_a / right_a:.0%} too low in this tail,
                because the posterior of λ is skewed to the right. That in (b) is
                {rough_b / right_b - 1:.0%} too high, because the posterior of θ is skewed to the
                left. Both are good for the mean and the sd; it is small tail probabilities that
                need the exact answer.
                """),
            *printed(
                [
                    (
                        "(a) mode",
                        "1.67",
                        f"{mode_a:.3f}",
                        f"1/(2σ²) was taken as 2.63, not {0.5 / normal.sigma**2:.3f}, and the "
                        f"mode cut to {slips['mode']:.2f}",
                    ),
                    ("(a) J", "63.78", f"{j_a:.2f}", "the same wrong 1/(2σ²)"),
                    (
                        "(a) Pr(λ > 2)",
                        "0.0042",
                        f"{rough_a:.5f}",
                        f"Normal(1.67, variance 1/63.78) gives {slips['tail']:.4f}",
                    ),
                    (
                        "(b) J",
                        "203.71",
                        f"{j_b:.2f}",
                        "ψ² was rounded to 0.03, which with the mode to four decimals gives "
                        f"{slips['J of log']:.2f}",
                    ),
                    (
                        "(b) Pr(λ > 2)",
                        "0.0055",
                        f"{rough_b:.5f}",
                        f"half the right value is {slips['tail of log']:.4f}, as if the density's "
                        "factor 1/λ had been applied to the probability",
                    ),
                ]
            ),
            *every_method(a, "(a) Every method against the closed form"),
            *every_method(b, "(b) Every method against the closed form"),
        ],
    )
