"""The report for exercise 5."""

import numpy as np
from scipy import stats

import pplkit as pk
from pplkit.report import figures
from pplkit.report.page import Figure, Heading, Page, Prose

from ..known_variance import normal_normal, normal_normal_exact
from .common import QUIET, every_method, table


def _slices(fits: dict[int, pk.Fit]) -> Figure:
    figure, (left, right) = figures.panels(2, 3.4)
    theta, x = np.linspace(-4, 8, 300), np.linspace(-6, 12, 300)
    log_joint = stats.norm.logpdf(theta) + stats.norm.logpdf(x[:, None], theta)
    contours = left.contour(
        theta,
        x,
        log_joint / np.log(10),
        [-16, -12, -8, -4, -2],
        colors="0.6",
        linewidths=0.8,
        linestyles="-",
    )
    left.clabel(contours, fmt=lambda level: f"1e{level:.0f}", fontsize=8)
    left.plot(x / 2, x, ":", color="black", label="posterior mean, x/2")
    right.plot(theta, stats.norm.pdf(theta), "--", color="0.4", label="prior")
    for colour, (seen, fit) in zip(figures.COLOURS, fits.items(), strict=False):
        left.axhline(seen, color=colour)
        right.plot(theta, fit["theta"].pdf(theta), color=colour, label=f"x = {seen}")
    left.set(xlabel="θ", ylabel="x", title="Joint density")
    right.set(xlabel="θ", ylabel="density", title="Its slices, normalised", ylim=(0, None))
    figures.legend(figure)
    return Figure(
        figure,
        "Observing x picks a horizontal slice of the joint density. Scaled to integrate to 1, it "
        "is the posterior.",
    )


def page() -> Page:
    fits = {x: pk.exact(normal_normal(x), **QUIET) for x in (5, 10)}
    return Page(
        "Exercise 5: a normal mean with known variance",
        "The posterior lies halfway between the prior and the observation: its mean is "
        f"{fits[5]['theta'].mean():g} for x = 5 and "
        f"{fits[10]['theta'].mean():g} for x = 10, with variance {fits[5]['theta'].var():g} in "
        "both cases.",
        [
            Heading("The problem"),
            Prose("""
                The prior is θ ~ Normal(0, 1), and we see one x ~ Normal(θ, 1). Find the posterior,
                and plot it for x = 5 and x = 10 as slices of the joint density.
                """),
            Heading("Derivation"),
            Prose("""
                The joint density is ∝ exp(−θ²/2 − (x − θ)²/2). Completing the square in θ gives
                exp(−(θ − x/2)²) exp(−x²/4). The first factor is the posterior, Normal(x/2,
                variance 1/2), and the second is the evidence, x ~ Normal(0, variance 2).
                """),
            table(
                [
                    "x",
                    "Posterior mean",
                    "Posterior variance",
                    "Log evidence",
                    "Log evidence, by hand",
                ],
                [
                    (
                        x,
                        fit["theta"].mean(),
                        fit["theta"].var(),
                        fit.log_evidence,
                        normal_normal_exact(x).log_evidence,
                    )
                    for x, fit in fits.items()
                ],
            ),
            _slices(fits),
            Prose(f"""
                The posterior is no wider for x = 10, although that value is {10 / 2**0.5:.1f} sds
                from what the model expects. Only the evidence, and the predictive check below,
                show a conflict between the prior and the data.
                """),
            *every_method(pk.compare(normal_normal(), reference=normal_normal_exact(), **QUIET)),
        ],
    )
