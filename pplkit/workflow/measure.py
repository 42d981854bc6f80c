"""The table of each fit's errors against a reference."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from pplkit.clock import check_time
from pplkit.density.node import Array
from pplkit.methods.run import Run
from pplkit.results.fit import Fit

# Distributions are compared at points spread evenly between these quantiles of the reference.
_KNOTS = np.array([0.001, 0.05, 0.5, 0.95, 0.999])
_POINTS = 20_000


def error_table(
    run: Run,
    wanted: dict[str, Any],
    fits: dict[str, Fit],
    refusals: dict[str, str],
    laws: dict[str, Any],
    thresholds: dict[str, list[float]],
) -> pd.DataFrame:
    total = sum(run.naming.size(name) for name in laws)
    references = {
        name: _Reference.of(law, run.naming.shapes[name], total) for name, law in laws.items()
    }
    frames = []
    for label in wanted:
        check_time()
        if label in refusals:
            frames.append(
                pd.DataFrame(
                    {
                        "method": label,
                        "variable": [""],
                        "trusted": False,
                        "verdict": f"does not apply: {refusals[label]}",
                    }
                )
            )
            continue
        fit = fits[label]
        for name in filter(fit.__contains__, laws):
            columns: dict[str, Any] = {
                "method": label,
                "variable": run.naming.labels(name),
                "trusted": fit.trusted,
                "verdict": fit.verdict,
            }
            columns |= references[name].measure(fit, name, thresholds.get(name, []))
            columns |= {
                "log_evidence": np.nan if fit.log_evidence is None else fit.log_evidence,
                "seconds": np.nan if fit.method == "external" else sum(fit.seconds.values()),
            }
            frames.append(pd.DataFrame(columns))
    table = pd.concat(frames, ignore_index=True)
    always = [
        "mean",
        "sd",
        "mean_error",
        "sd_ratio",
        "q05_error",
        "q95_error",
        "distance",
        "mcse",
        "log_evidence",
        "seconds",
    ]
    first = ["method", "variable", "trusted", "verdict", *always[:6]]
    return table.reindex(
        columns=[*first, *(c for c in table if c not in first + always), *always[6:]]
    )


@dataclass(frozen=True)
class _Reference:
    """One variable's reference, evaluated once for all methods."""

    law: Any
    shape: tuple[int, ...]
    mean: Array
    sd: Array
    knots: Array
    points: Array
    cdf: Array

    @classmethod
    def of(cls, law: Any, shape: tuple[int, ...], total: int) -> "_Reference":
        column = (-1, *[1] * len(shape))
        knots = np.broadcast_to(law.ppf(_KNOTS.reshape(column)), (_KNOTS.size, *shape))
        between = int(np.clip(_POINTS / total / 4, 2, 50))
        points = np.concatenate([np.linspace(a, b, between) for a, b in pairwise(knots)])
        mean, sd = (np.broadcast_to(moment, shape).ravel() for moment in (law.mean(), law.std()))
        return cls(law, shape, mean, sd, knots.reshape(_KNOTS.size, -1), points, law.cdf(points))

    def measure(self, fit: Fit, name: str, thresholds: list[float]) -> dict[str, Array]:
        marginal, has_sd = fit[name], np.isfinite(self.sd)
        flat = marginal.ravel()
        # Where there is no sd, the unit is that of a normal with the same 90% interval.
        unit = np.where(has_sd, self.sd, (self.knots[3] - self.knots[1]) / 3.29)
        constant = unit <= 1e-9 * np.abs(self.mean)
        unit = np.where(constant, 1.0, unit)
        low, high = flat.ppf([[0.05], [0.95]])
        gaps = np.abs(marginal.cdf(self.points) - self.cdf).reshape(len(self.points), -1)
        with np.errstate(invalid="ignore", divide="ignore"):
            out = {
                "mean": flat.mean(),
                "sd": flat.std(),
                "mean_error": np.where(
                    np.isfinite(self.mean), (flat.mean() - self.mean) / unit, np.nan
                ),
                "sd_ratio": np.where(
                    constant, 1 + flat.std(), np.where(has_sd, flat.std() / unit, np.nan)
                ),
                "q05_error": (low - self.knots[1]) / unit,
                "q95_error": (high - self.knots[3]) / unit,
                "distance": np.where(constant, 0, gaps.max(axis=0)),
                "mcse": fit.source.effective_size(name) ** -0.5,
            }
        for x in thresholds:
            right = np.broadcast_to(1 - self.law.cdf(x), self.shape).ravel()
            out[f"P({name} > {x:g})"], out[f"P({name} > {x:g}) error"] = (
                flat.sf(x),
                flat.sf(x) - right,
            )
        return out
