import sys

import pytest
import xarray as xr

from pplkit.cli import main

SOURCE = """import pymc as pm

def coin():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[0, 0, 0])
    return model

def flat():
    with pm.Model() as model:
        pm.Flat("x")
    return model

def broken():
    return 1 / 0

def number():
    return 1
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "single.py").write_text("from mine import coin\nmodel = coin()\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_fit_prints_the_summary_and_saves_netcdf(capsys):
    assert main(["fit", "single.py", "-o", "out/p.nc", "--draws", "50", "--seed", "1"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("trusted")
    assert "p ~ Beta(1, 4)" in out
    assert xr.load_datatree("out/p.nc")["posterior"]["p"].shape == (1, 50)


def test_report_and_explain(capsys, tmp_path):
    assert main(["report", "mine.py:coin", "-o", "out.html", "--methods", "exact", "laplace"]) == 0
    assert "<table>" in (tmp_path / "out.html").read_text(encoding="utf-8")
    assert main(["explain", "pplkit.models:normal_gamma"]) == 0
    assert "Normal-Gamma" in capsys.readouterr().out


def test_an_untrusted_fit_has_its_own_exit_code(capsys):
    assert main(["fit", "mine.py:coin", "--method", "laplace"]) == 3
    assert capsys.readouterr().out.startswith("not reliable")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("fit mine.py:flat", 1, "does not exist"),
        ("fit missing.py", 2, "no file missing.py"),
        ("fit mine.py", 2, "one of: coin, flat"),
        ("fit mine.py:other", 2, "has no other"),
        ("fit mine.py:broken", 2, "line 14: ZeroDivisionError"),
        ("fit mine.py:number", 2, "not a pm.Model"),
        ("report mine.py:coin -o out.pdf", 2, ".html or .md"),
        ("exercises 9", 2, "no exercise 9"),
    ],
)
def test_errors_take_one_line(arguments, code, cause, capsys):
    assert main(arguments.split()) == code
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_help_and_usage(capsys):
    for arguments, code in ((["--help"], 0), (["fit"], 2)):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        assert caught.value.code == code
    assert "exit codes" in capsys.readouterr().out
