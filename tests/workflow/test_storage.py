import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import arviz as az
import distributed
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import QUIET, correlated, eight_schools, logistic
from scipy import stats

import pplkit as pk

STORED = Path(__file__).parents[1] / "stored"


def two_arms(prior=1, seen=(200, 130)):
    with pm.Model(coords={"arm": ["A", "B"]}) as model:
        p = pm.Beta("p", prior, 1, dims="arm")
        pm.Deterministic("gap", p[0] - p[1])
        pm.Binomial("y", 1000, p, observed=list(seen), dims="arm")
    return model


@pytest.mark.filterwarnings("ignore::pplkit.UntrustedFitWarning")
@pytest.mark.parametrize(
    ("method", "make"),
    [(pk.fit, two_arms), (pk.fit, logistic), (pk.nuts, eight_schools), (pk.advi, correlated)],
)
def test_a_fit_comes_back_as_it_was(method, make, tmp_path):
    fit = method(make(), **QUIET)
    path = fit.save(tmp_path / "new folder" / "fit.nc")
    assert az.from_netcdf(path).attrs["pplkit_verdict"] == fit.verdict
    for again in (pk.load(path, make()), pickle.loads(pickle.dumps(fit))):
        assert (again.method, again.verdict) == (fit.method, fit.verdict)
        assert (again.evidence, again.attempts) == (fit.evidence, fit.attempts)
        pd.testing.assert_frame_equal(again.summary().iloc[:, :2], fit.summary().iloc[:, :2])
        assert again.idata["posterior"].to_dataset().equals(fit.idata["posterior"].to_dataset())


def test_a_file_of_the_first_format_opens_whole():
    fit, stored = (
        pk.load(STORED / "format-1.nc", two_arms()),
        az.from_netcdf(STORED / "format-1.nc"),
    )
    assert (fit.trusted, fit.method) == (True, "exact")
    assert fit.log_evidence == pytest.approx(-2 * np.log(1001))
    np.testing.assert_array_equal(fit.idata["posterior"]["gap"], stored["posterior"]["gap"])
    right = stats.beta(131, 871)
    assert fit["p"]["B"].mean() == pytest.approx(right.mean(), abs=4 * right.std() / 4000**0.5)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (partial(two_arms, seen=(200, 131)), "data y differ"),
        (partial(two_arms, prior=2), "log density of p has changed"),
    ],
)
def test_another_model_is_noticed(other, cause, tmp_path):
    path = pk.fit(two_arms(), **QUIET).save(tmp_path / "fit.nc")
    with pytest.raises(pk.InputError, match=cause):
        pk.load(path, other())


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    (path := tmp_path / "fit.nc").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(OSError, match="disk full"):
        pk.fit(two_arms(), **QUIET).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


DAYS = pd.date_range("2024-03-30", periods=2, tz="Europe/Paris")


@pytest.mark.parametrize(
    "labels",
    [
        DAYS,
        DAYS.date,
        DAYS.tz_localize(None),
        pd.period_range("2024-01", periods=2, freq="M"),
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
        pd.cut([1, 5], 2).categories,
    ],
    ids=["zoned", "dates", "times", "periods", "pairs", "intervals"],
)
def test_coords_as_pandas_makes_them(labels, tmp_path):
    with pm.Model(coords={"g": labels}):
        pm.Normal("b", [0, 7], dims="g")
        again = pk.load(pk.fit(**QUIET).save(tmp_path / "fit.nc"))
    assert again["b"][labels[1]].mean() == pytest.approx(7)
    assert list(again["b"].summary().index) == list(labels)


def test_errors_pickle_with_what_they_carry():
    best = pk.fit(two_arms(), **QUIET)
    error = pickle.loads(pickle.dumps(pk.NoTrustedFitError("none", best, best.attempts)))
    assert (str(error), error.attempts, error.best.method) == ("none", best.attempts, "exact")
    kinds = [kind for name in pk.__all__ if name.endswith("Error") and (kind := getattr(pk, name))]
    for kind in kinds:
        assert repr(pickle.loads(pickle.dumps(kind("why")))) == repr(kind("why"))


def test_models_go_to_other_processes_and_fits_come_back():
    models, fit = [two_arms(prior) for prior in (1, 5)], partial(pk.fit, **QUIET)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fits = list(pool.map(fit, models))
    with distributed.Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        fits += client.get_executor().map(fit, models)
    assert [x["p"]["A"].describe() for x in fits] == ["Beta(201, 801)", "Beta(205, 801)"] * 2
