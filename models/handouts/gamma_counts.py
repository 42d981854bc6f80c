"""The report for exercise 6."""

import numpy as np
from scipy import special

import pplkit as pk
from pplkit.report.page import Block, Figure, Heading, Page, Prose

from ..data import Array
from ..gamma_counts import DEFAULT, poisson_gamma, poisson_gamma_exact, poisson_gamma_predictive
from .common import QUIET, every_method, printed, table

_SECOND = (4, 5, 2, 7, 7)


def printed_predictive() -> Array:
    """The worked solution's prior predictive at x = 1 to 8, which divides by Γ(1)…Γ(x), not x!."""
    x = np.arange(1, 9)
    right = poisson_gamma_predictive([], alpha=12, beta=4).pmf(x)
    return right * special.factorial(x) / np.cumprod(special.gamma(x))


def _setting(title: str, y: tuple[int, ...], steps: pk.Steps) -> list[Block]:
    rows = [
        (
            "the prior" if seen == 0 else ", ".join(map(str, y[:seen])),
            fit["theta"].describe(),
            fit["theta"].mean(),
            fit["theta"].std(),
            steps.predictive(seen).pmf(5),
            round(fit.log_evidence or 0.0, 12) + 0,
        )
        for seen, fit in steps.fits.items()
    ]
    return [
        Heading(title),
        table(["Counts seen", "θ", "Mean", "sd", "Pr(next = 5)", "Log evidence"], rows, digits=6),
        Figure(
            steps.plot(),
            "The prior and the posterior after each count (left), and the predictive of the next "
            "count (right).",
        ),
    ]


def page() -> Page:
    first, second = (
        pk.stepwise(poisson_gamma(), **QUIET),
        pk.stepwise(poisson_gamma(_SECOND, beta=4), **QUIET),
    )
    slipped, right = printed_predictive(), second.predictive(0).pmf([1, 2, 3])
    return Page(
        "Exercise 6: Poisson counts with a Gamma prior",
        f"Four counts turn the prior {first.fits[0]['theta'].describe()} into the posterior "
        f"{first.fits[4]['theta'].describe()}, and raise the "
        f"probability that the next count is 5 from {first.predictive(0).pmf(5):.4f} to "
        f"{first.predictive(4).pmf(5):.4f}.",
        [
            Heading("The problem"),
            Prose("""
                Counts x are Poisson with rate θ, and θ ~ Gamma(α, β), by shape and rate. Find the
                posterior and the prior and posterior predictives, and plot how each changes as
                the counts come in.
                """),
            Heading("Derivation"),
            Prose("""
                The prior θ^(α − 1) exp(−βθ) times the likelihood θ^(Σx) exp(−nθ) is the kernel of
                Gamma(α + Σx, β + n). So each count adds itself to the shape and 1 to the rate, in
                any order.

                For θ ~ Gamma(a, b), integrating θ out of the Poisson gives

                Pr(x) = Γ(a + x) / (Γ(a) x!) · (b / (b + 1))^a · (1 / (b + 1))^x,

                a negative binomial. The prior's (a, b) give the prior predictive, and the
                posterior's give the posterior predictive. The evidence is the product of the
                predictive probabilities of the counts as they arrived.
                """),
            *_setting("First setting: α = 12, β = 2", DEFAULT, first),
            *_setting("Second setting: α = 12, β = 4", _SECOND, second),
            *printed(
                [
                    (
                        "Setting",
                        "two",
                        "both are above",
                        "the question states the first, and its code and figures use the second",
                    ),
                    (
                        "Prior predictive at x = 1, 2, 3, second setting",
                        ", ".join(f"{p:.3f}" for p in slipped[:3]),
                        ", ".join(f"{p:.3f}" for p in right),
                        "the code divides by Γ(1)Γ(2)…Γ(x), not x!, so its values for x = 1 to 8 "
                        f"sum to {slipped.sum():.2f}",
                    ),
                ]
            ),
            *every_method(pk.compare(poisson_gamma(), reference=poisson_gamma_exact(), **QUIET)),
        ],
    )
