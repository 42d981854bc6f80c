import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from helpers import QUIET, built
from markdown_it import MarkdownIt
from PIL import Image

import pplkit as pk
from pplkit.report.page import Figure

NASTY = "<script>document.title=1</script> $x^$ | *a*"


@pytest.fixture(scope="module")
def comparison():
    with pm.Model(coords={"kind": [NASTY, "a/b"]}) as model:
        pm.Normal("y<b>", pm.Normal("b", dims="kind").sum(), 0.1, observed=[1.0, 1.1])
    return pk.compare(model, ["exact", "advi", "nuts"], **QUIET)


@pytest.fixture(scope="module")
def page(comparison, tmp_path_factory):
    return comparison.report(tmp_path_factory.mktemp("report") / "new folder" / "out.html")


def test_html_is_self_contained_and_leads_with_the_conclusion(page):
    text = page.read_text(encoding="utf-8")
    assert list(page.parent.iterdir()) == [page]
    assert set(re.findall(r'(?:src|href)="(\w+)', text)) == {"data"}
    assert (
        text.index("Here you can trust exact and nuts") < text.index("<table>") < text.index("<img")
    )
    for part in (
        "Trace of",
        "Ranks of",
        "Effective sample size",
        "Pairs of",
        "ELBO",
        "Predictive check",
    ):
        assert part in text


def test_users_text_stays_text(comparison, page, tmp_path):
    markdown = comparison.report(tmp_path / "my report.md").read_text(encoding="utf-8")
    rendered = MarkdownIt().enable("table").render(markdown)
    for text in (page.read_text(encoding="utf-8"), rendered):
        assert "&lt;script&gt;document.title=1&lt;/script&gt; $x^$ | *a*" in text
        assert "<script>" not in text
    assert "<script>" not in comparison._repr_html_() + comparison.fits["advi"]._repr_html_()
    assert (
        rendered.count('src="my%20report_files/')
        == len(list(tmp_path.glob("my report_files/*.png")))
        > 0
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser(page, tmp_path):
    """A copy of the page reports on itself once it has loaded."""
    probe = """<script>addEventListener("load", () => document.body.append(`broken=${
        [...document.images].filter(i => !i.naturalWidth).length} wide=${
        document.documentElement.scrollWidth > innerWidth} ran=${
        document.title == "1"}`))</script>"""
    (tmp_path / "probe.html").write_text(page.read_text(encoding="utf-8") + probe, encoding="utf-8")
    flags = [
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    ]
    flags += [
        f"user-data-dir={tmp_path / 'profile'}",
        "window-size=800,1200",
        f"screenshot={tmp_path / 'shot.png'}",
        "dump-dom",
    ]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "probe.html").as_uri()]
    assert (
        "broken=0 wide=false ran=false"
        in subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    )
    assert np.asarray(Image.open(tmp_path / "shot.png")).std() > 0


@pytest.mark.parametrize("broken", [(Figure, "png"), (Path, "write_bytes")])
def test_a_failure_leaves_the_old_report_alone(broken, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    found = pk.compare(built(lambda: pm.Normal("x"))[0], "exact")
    (tmp_path / "out.md").write_text("old")
    monkeypatch.setattr(*broken, property(fail))
    with pytest.raises(OSError, match="disk full"):
        found.report(tmp_path / "out.md")
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()] == ["old"]


def test_two_hundred_parameters_show_the_worst(tmp_path):
    shapes = np.full(200, 50.0)
    shapes[137] = 1.5
    found = pk.compare(built(lambda: pm.Gamma("x", shapes, 1))[0], ["exact", "laplace"], **QUIET)
    text = found.report(tmp_path / "out.html").read_text(encoding="utf-8")
    assert text.count("<tr>") < 15
    assert "<td>x[137]</td>" in text
    assert "x[137]" in [ax.get_xlabel() for ax in found.plot().axes]


def test_other_suffixes_are_refused(comparison, tmp_path):
    with pytest.raises(pk.InputError, match=r"\.html or \.md"):
        comparison.report(tmp_path / "out.pdf")
