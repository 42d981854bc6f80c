"""Labelled arrays combine with marginals by label, and results keep their labels."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from helpers import QUIET

import pplkit as pk

MEANS = pd.DataFrame([[1.0, 2], [3, 5], [8, 13]], ["Ohio", "Utah", "Iowa"], ["young", "old"])


@pytest.fixture(scope="module")
def table():
    with pm.Model(coords={"state": MEANS.index, "age": MEANS.columns}):
        pm.Normal("x", MEANS.to_numpy(), 1, dims=("state", "age"))
        return pk.fit(**QUIET)["x"]


def means(marginal):
    found = marginal.summary()["mean"]
    return found.unstack() if len(marginal.shape) > 1 else found


@pytest.mark.parametrize("dtype", [float, "Int64", "int64[pyarrow]"])
def test_a_series_goes_by_its_labels(table, dtype):
    weights = pd.Series({"Iowa": 100, "Ohio": 1, "Utah": 10}, dtype=dtype)
    right = {"Ohio": 2, "Utah": 50, "Iowa": 1300}
    for found in (
        table[:, "old"] * weights,
        weights * table[:, "old"],
        (table * weights)[:, "old"],
    ):
        assert means(found).to_dict() == pytest.approx(right)
    assert (table[:, "old"] @ weights).mean() == pytest.approx(1352)
    assert means(np.dot(weights, table)).to_dict() == pytest.approx({"young": 831, "old": 1352})


def test_a_poststratified_estimate_is_labelled_by_state(table):
    shares = pd.DataFrame(
        {"old": [0.5, 0.25, 0], "young": [0.5, 0.75, 1]}, ["Iowa", "Utah", "Ohio"]
    )
    named = shares.rename_axis(index="state", columns="age")
    for weights in (shares, shares.T, xr.DataArray(named).T):
        found = (table * weights).sum(axis=1)
        assert found.axes[0].name == "state"
        assert means(found).to_dict() == pytest.approx({"Ohio": 1, "Utah": 3.5, "Iowa": 10.5})
    regions = pd.DataFrame({"Utah": [0, 1], "Iowa": [1, 0], "Ohio": [1, 0]}, ["east", "west"])
    assert means(table[:, "young"] @ regions.T).to_dict() == pytest.approx({"east": 9, "west": 3})


@pytest.mark.parametrize(
    ("function", "dims"),
    [
        (lambda x: x["Ohio"] + x[:, "old"][:, None], ["state", "age"]),
        (lambda x: np.where(x > 0, x, 0)[..., "old"], ["state"]),
        (lambda x: np.mean(x, axis=0), ["age"]),
        (lambda x: np.max(x, -1), ["state"]),
        (lambda x: np.cumsum(x, axis=1), ["state", "age"]),
        (lambda x: x @ np.ones(2), ["state"]),
        (lambda x: np.dot(np.ones(3), x), ["age"]),
    ],
)
def test_results_keep_their_dims(table, function, dims):
    found = function(table)
    assert [axis.name for axis in found.axes] == dims
    assert all(list(x) == list(table.axes[x.name == "age"]) for x in found.axes)


def test_positions_are_used_where_there_are_no_labels(table):
    np.testing.assert_allclose((table[:, "old"] * pd.Series([1, 0, 2])).mean(), [2, 0, 26])
    scaled = table["Ohio", "old"] * pd.Series({"low": 1, "high": 3})
    assert means(scaled).to_dict() == pytest.approx({"low": 2, "high": 6})


def test_other_labels_are_refused(table):
    with pytest.raises(pk.InputError, match=r"lacks \['Utah'\] and it has \['Texas'\] too"):
        table[:, "old"] * pd.Series({"Iowa": 1, "Ohio": 1, "Texas": 1})
