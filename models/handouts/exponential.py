"""The report for exercise 3."""

import numpy as np
from scipy import stats

import pplkit as pk
from pplkit.report import figures
from pplkit.report.page import Figure, Heading, Page, Prose

from ..exponential import exponential_normal, exponential_normal_exact, log_kernel_integral
from .common import QUIET, every_method, peak_of, printed, table


def printed_information() -> float:
    """The worked solution's J, which it evaluates at the mode rounded to two decimals."""
    return 10 / round(exponential_normal_exact().peaks["natural"].mode, 2) ** 2 + 40


def page() -> Page:
    form = exponential_normal_exact()
    comparison = pk.compare(exponential_normal(), reference=form, **QUIET)
    exact, normal = comparison.fits["exact"], comparison.fits["laplace_natural"]
    (mode, information), peak, log_integral = (
        peak_of(normal),
        form.peaks["natural"],
        log_kernel_integral(10, 20, 5),
    )
    prior = stats.truncnorm(-0.25 * 40**0.5, np.inf, 0.25, 40**-0.5)
    figure, (ax,) = figures.panels(1)
    x = np.linspace(0, 1.1, 400)
    ax.fill_between(x, exact["lam"].pdf(x), color="0.85", label="true posterior")
    ax.plot(x, normal["lam"].pdf(x), color=figures.COLOURS[0], label="normal approximation")
    ax.plot(x, prior.pdf(x), "--", color="0.4", label="prior")
    ax.set(xlabel="λ", ylabel="density", ylim=(0, None))
    figures.legend(figure)
    return Page(
        "Exercise 3: exponential times with a normal-shaped prior",
        f"The posterior is close to Normal({mode:.4f}, variance 1/{information:.2f}), though its "
        f"slight skew puts the true mean, {exact['lam'].mean():.4f}, a little higher.",
        [
            Heading("The problem"),
            Prose("""
                Ten waiting times with mean 0.5 are exponential with rate λ. The prior is
                ∝ exp(−20(λ − 0.25)²) on λ > 0. Find the posterior's kernel, its normalising
                constant and its normal approximation, and plot that over the true density.
                """),
            Heading("Derivation"),
            Prose(f"""
                The likelihood is λ¹⁰ exp(−5λ) and the prior is ∝ exp(−20λ² + 10λ), so the kernel
                is λ¹⁰ exp(−20λ² + 5λ). Its log has slope 10/λ − 40λ + 5, so the mode is the
                positive root of 40λ² − 5λ − 10 = 0, and J = 10/λ² + 40.

                The kernel's integral is Γ(11) 40^(−11/2) exp(z²/4) D₋₁₁(z), where D is the
                parabolic cylinder function and z = −5/√40. That is exp({log_integral:.8f}), so
                the normalising constant is {np.exp(-log_integral):,.1f}. The evidence also
                carries the constant of the prior, a normal truncated at zero.
                """),
            table(
                ["Quantity", "By hand", "Computed"],
                [
                    ("Mode", peak.mode, mode),
                    ("J", peak.information, information),
                    ("Mean", form["lam"].mean(), exact["lam"].mean()),
                    ("sd", form["lam"].std(), exact["lam"].std()),
                    ("Log evidence", form.log_evidence, exact.log_evidence),
                ],
                digits=9,
            ),
            Figure(
                figure,
                "The normal approximation over the true density. Their cdfs differ by at most "
                f"{comparison.worst.distance['laplace_natural']:.3f}.",
            ),
            Prose("""
                The data alone point to λ = 2, and the prior to about 0.25. The posterior is a
                compromise that fits neither, as the predictive check below shows.
                """),
            *printed(
                [
                    ("Mode", "0.57", f"{mode:.4f}", "rounding"),
                    (
                        "J",
                        "70.78",
                        f"{information:.2f}",
                        "J was evaluated at the rounded mode, which gives "
                        f"{printed_information():.2f}",
                    ),
                ]
            ),
            *every_method(comparison),
        ],
    )
