"""The report for exercise 4."""

from time import perf_counter
from typing import Any

import pymc as pm

import pplkit as pk
from pplkit.report.page import Heading, Page, Prose

from ..unknown_precision import default_data, normal_gamma, normal_gamma_cavi, normal_gamma_exact
from .common import QUIET, every_method, table


def _stock_advi(model: pm.Model) -> tuple[Any, dict[str, float]]:
    """`pm.fit` with its defaults. It has compiled by the time it first calls back."""
    marks = [perf_counter()]
    approximation = pm.fit(
        model=model, callbacks=[lambda *_: marks.append(perf_counter())], **QUIET
    )
    return approximation, {"compile": marks[1] - marks[0], "run": marks[-1] - marks[1]}


def page() -> Page:
    y, form, hand = default_data(), normal_gamma_exact(), normal_gamma_cavi()
    model = normal_gamma()
    gibbs = pk.gibbs(normal_gamma(), draws=2500, **QUIET)
    stock, stock_seconds = _stock_advi(model)
    methods = {
        "exact": "exact",
        "laplace": "laplace",
        "laplace_natural": "laplace_natural",
        "cavi": "cavi",
        "gibbs": gibbs,
        "advi": "advi",
        "advi_fullrank": "advi_fullrank",
        "pm.fit": stock,
        "nuts": "nuts",
    }
    comparison = pk.compare(model, methods, form, **QUIET)
    fits = comparison.fits
    q_mu, q_tau = fits["cavi"]["mu"].parameters, fits["cavi"]["tau"].parameters
    assert q_mu and q_tau and fits["cavi"].elbo is not None
    rows = comparison.table.set_index(["method", "variable"])
    seconds = {name: fit.seconds for name, fit in fits.items()} | {"pm.fit": stock_seconds}
    names = {
        "cavi": "coordinate ascent",
        "gibbs": "Gibbs, 10,000 draws",
        "advi": "ADVI",
        "pm.fit": "stock pm.fit",
        "nuts": "NUTS",
    }
    narrow = 1 - rows.sd_ratio["cavi", "mu"]
    return Page(
        "Exercise 4: a normal sample with unknown mean and precision",
        f"Coordinate ascent gets both means exactly and makes the sd of μ {narrow:.1%} too small; "
        "10,000 Gibbs draws have no bias but a "
        f"Monte Carlo error of {rows.mcse['gibbs', 'mu']:.2f} sd, and take "
        f"{seconds['gibbs']['run'] / seconds['cavi']['run']:.0f} times as long.",
        [
            Heading("The problem"),
            Prose(f"""
                The data are n = 100 draws from Normal(μ, precision τ), with Σy = {y.sum():.4f}
                and Σy² = {y @ y:.4f}. The prior is μ | τ ~ Normal(0, precision τ) and τ ~
                Gamma(1, 1), by shape and rate. Derive mean-field variational inference and a
                Gibbs sampler, and compare them for bias and for speed.
                """),
            Heading("Derivation"),
            Prose(f"""
                The log joint density is ((n + 1)/2) log τ − τ(1 + (Σ(y − μ)² + μ²)/2) and a
                constant. Write ω = Σy/(n + 1) and α = 1 + (n + 1)/2.

                - **Gibbs.** Read it as a function of one variable at a time: τ | μ ~ Gamma(α, 1
                  + (Σ(y − μ)² + μ²)/2) and μ | τ ~ Normal(ω, precision (n + 1)τ).
                - **Coordinate ascent.** Replace the other variable by its expectation: q(μ) =
                  Normal(ω, precision ψ) with ψ = (n + 1)α/β, and q(τ) = Gamma(α, β) with β = 1 +
                  (Σy² − 2ωΣy + (n + 1)(1/ψ + ω²))/2. Repeat until they settle.
                - **Exactly.** Integrating out μ leaves τ ~ {fits["exact"]["tau"].describe()},
                  and then μ ~ {fits["exact"]["mu"].describe()}, by degrees of freedom, location
                  and scale.

                pplkit derives the same updates from the model's graph, and reaches the same point.
                """),
            table(
                ["Quantity", "By hand", "Derived from the graph"],
                [
                    ("ω", hand.omega, q_mu["mu"]),
                    ("ψ", hand.psi, q_mu["sigma"] ** -2),
                    ("α", hand.alpha, q_tau["alpha"]),
                    ("β", hand.beta, q_tau["beta"]),
                    ("ELBO", hand.elbo[-1], fits["cavi"].elbo[-1]),
                    ("Log evidence", form.log_evidence, fits["exact"].log_evidence),
                ],
                digits=10,
            ),
            Heading("Bias and speed"),
            Prose("""
                Errors of the means are in posterior sds. Mean-field inference treats μ and τ as
                independent, so it misses the extra spread that uncertainty in τ gives μ. That
                bias stays however long it runs, whereas a sampler's error is noise that shrinks
                with more draws. Stock `pm.fit` takes 10,000 small random steps and stops wherever
                they end.
                """),
            table(
                [
                    "Method",
                    "μ: mean error",
                    "μ: sd ratio",
                    "τ: mean error",
                    "τ: sd ratio",
                    "Compile, ms",
                    "Run, ms",
                ],
                [
                    (
                        title,
                        *(
                            f"{round(rows[column][name, variable], 4) + 0:.4f}"
                            for variable in ("mu", "tau")
                            for column in ("mean_error", "sd_ratio")
                        ),
                        f"{1000 * seconds[name]['compile']:,.0f}",
                        f"{1000 * seconds[name]['run']:,.2f}",
                    )
                    for name, title in names.items()
                ],
            ),
            Prose(
                "Compiling is building the model's functions. The times leave out the checks, "
                "and vary from run to run."
            ),
            *every_method(comparison, diagnostics=True),
        ],
    )
