"""The exercises' reports: each states its problem, derives the result and answers its questions."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pplkit.errors import InputError
from pplkit.report.page import Block, Page, Prose

from . import (
    bernoulli,
    exponential,
    gamma_counts,
    kernels,
    known_variance,
    poisson,
    representations,
    unknown_precision,
)

_EXERCISES = {
    "1-bernoulli-haldane": bernoulli.page,
    "2-poisson-elicited-prior": poisson.page,
    "3-exponential": exponential.page,
    "4-normal-gamma": unknown_precision.page,
    "5-normal-normal": known_variance.page,
    "6-poisson-gamma": gamma_counts.page,
    "7-kernels": kernels.page,
    "8-representations": representations.page,
}


def write_all(folder: Path, numbers: Sequence[int] = ()) -> Iterator[Path]:
    """Write the chosen reports, or all with an index, as Markdown and HTML; yield each path."""
    if unknown := [number for number in numbers if not 1 <= number <= len(_EXERCISES)]:
        raise InputError(
            f"There is no exercise {unknown[0]}; they run from 1 to {len(_EXERCISES)}."
        )
    written = {}
    for number, (name, make) in enumerate(_EXERCISES.items(), 1):
        if number in numbers or not numbers:
            page = make()
            written[name] = page.title, page.lead
            page.write(folder / f"{name}.html")
            yield page.write(folder / f"{name}.md")
    if not numbers:
        lead = (
            "Eight exercises in Bayesian computation, each worked by hand and checked by "
            "computation."
        )
        for index, suffix in (("index.html", "html"), ("README.md", "md")):
            links: list[Block] = [
                Prose(f"[{title}]({name}.{suffix}). {result}")
                for name, (title, result) in written.items()
            ]
            links.append(
                Prose("`make report` writes these pages again, with HTML copies to hand out.")
            )
            yield Page("Exercise reports", lead, links).write(folder / index)
