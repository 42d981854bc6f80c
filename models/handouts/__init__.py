"""The exercises' reports: each states its problem, derives the result and answers its questions."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pplkit.errors import InputError
from pplkit.report.page import Block, Page, Prose, checked_path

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

_EXERCISES: dict[str, Callable[..., Page]] = {
    "1-bernoulli-haldane": bernoulli.page,
    "2-poisson-elicited-prior": poisson.page,
    "3-exponential": exponential.page,
    "4-normal-gamma": unknown_precision.page,
    "5-normal-normal": known_variance.page,
    "6-poisson-gamma": gamma_counts.page,
    "7-kernels": kernels.page,
    "8-representations": representations.page,
}


def write(number: int, path: str | os.PathLike[str], **settings: Any) -> Path:
    """Write one exercise's handout, as HTML or, if `path` ends in ".md", as Markdown.

    Parameters
    ----------
    number : int
        From 1 to 8.
    path : str or Path
    **settings
        For 1 to 6, other data as `y`, and other numbers in the prior by its factory's keywords.
    """
    target = checked_path(path)
    return _maker(number, settings)().write(target)


def _maker(number: int, settings: dict[str, Any]) -> Callable[[], Page]:
    if number not in range(1, len(_EXERCISES) + 1):
        raise InputError(f"There is no exercise {number}; they run from 1 to {len(_EXERCISES)}.")
    make = list(_EXERCISES.values())[int(number) - 1]
    known = inspect.signature(make).parameters
    if unknown := [name for name in settings if name not in known]:
        choices = ", ".join(known) or "none"
        raise InputError(f"Exercise {number} has no setting {unknown[0]}; it has {choices}.")
    return partial(make, **settings)


def write_all(folder: Path, numbers: Sequence[int] = (), **settings: Any) -> Iterator[Path]:
    """Write the chosen reports, or all with an index, as Markdown and HTML; yield each path."""
    if settings and len(numbers) != 1:
        raise InputError("Other data or another prior are for one exercise: give its number.")
    makers = {n: _maker(n, settings) for n in numbers or range(1, len(_EXERCISES) + 1)}
    written = {}
    for number, make in makers.items():
        name, page = list(_EXERCISES)[number - 1] + "-variant" * bool(settings), make()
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
