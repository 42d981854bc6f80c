"""Run every example in the manual."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from pplkit.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MY_MODEL = "from pplkit.models import poisson_gamma as make_model\nmodel = make_model()\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    text, names = page.read_text(encoding="utf-8"), {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for code in re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL):
        exec(code, names)
        printed = capsys.readouterr().out
        for promised in re.findall(r"^print\(.*\)  # (.*)$", code, flags=re.MULTILINE):
            assert promised.removesuffix("...") in printed
    (tmp_path / "my_model.py").write_text(MY_MODEL)
    for command in re.findall(
        r"^pplkit ((?:fit|explain|report|exercises) .*)$", text, flags=re.MULTILINE
    ):
        assert main(shlex.split(command)) == 0
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
