import signal
import subprocess
import sys
import time

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import QUIET, built, correlated, eight_schools, logistic
from pymc.model.transform.optimization import freeze_model
from scipy import stats

import pplkit as pk


def test_the_cheapest_route_answers_and_says_what_it_passed_over():
    fit = pk.fit(logistic(), **QUIET)
    assert [attempt.method for attempt in fit.attempts] == ["exact", "importance"]
    assert "4 dimensions" in fit.attempts[0].outcome
    pk.testing.assert_matches(fit, pk.nuts(logistic(), **QUIET))
    assert fit.idata["posterior"].sizes["draw"] == 4000


def many_modes():
    return built(
        lambda: pm.Normal(
            "y", pm.Normal("x", 0.3, 2, shape=12) ** 2, 0.1, observed=np.full(12, 3.0)
        )
    )[0]


def test_with_no_trusted_route_the_best_attempt_is_attached():
    with pytest.raises(pk.NoTrustedFitError, match="more kept turning up") as caught:
        pk.fit(many_modes(), **QUIET)
    assert not caught.value.best.trusted
    assert len(caught.value.attempts) == 4


def test_time_budget():
    with pytest.raises(pk.NoTrustedFitError, match="time budget"):
        pk.fit(many_modes(), time_budget=1e-6, **QUIET)
    with pytest.raises(pk.InputError, match="time_budget"):
        pk.fit(many_modes(), time_budget=-1)


_INTERRUPTED = """
import threading, pymc as pm, pplkit as pk, sys
with pm.Model():
    pm.Logistic("y", pm.Logistic("x", shape=3).sum(), observed=[i / 250 for i in range(-500, 500)])
    method = getattr(pk, sys.argv[1])
    method(draws=100)
    print("ready", flush=True)
    try:
        method(tune=4 * 10**6, draws=10, chains=1)
    except KeyboardInterrupt:
        print("threads", sum(not t.daemon for t in threading.enumerate()))
"""


@pytest.mark.parametrize("method", ["gibbs", "nuts"])
def test_ctrl_c_ends_a_fit_that_would_take_hours(method):
    command = [sys.executable, "-W", "ignore", "-c", _INTERRUPTED, method]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "threads 1\n"
        finally:
            child.kill()


def draws_of(scale=1.0, shift=0.0, chains=4):
    cov = np.linalg.inv(np.eye(2) + 100)
    b = np.random.default_rng(0).multivariate_normal(
        cov @ [100, 100] + shift, scale**2 * cov, (chains, 2000)
    )
    return az.from_dict({"posterior": {"b": b}})


def test_check_trusts_right_draws_and_measures_wrong_ones(tmp_path):
    draws_of().to_netcdf(tmp_path / "draws.nc")
    assert pk.check(correlated(), tmp_path / "draws.nc", **QUIET).trusted
    assert (
        "2.0 times too small"
        in pk.check(correlated(), draws_of(scale=0.5, chains=1), **QUIET).verdict
    )
    assert "sd too high" in pk.check(correlated(), draws_of(shift=0.3), **QUIET).verdict


def test_check_on_pymcs_own_results():
    model = correlated()
    stock = pm.fit(300, model=model, compile_kwargs={"mode": "FAST_COMPILE"}, **QUIET)
    assert not pk.check(model, stock, **QUIET).trusted
    sampled = pm.sample(3000, model=model, chains=4, **QUIET)
    verdict = pk.check(model, sampled, **QUIET)
    assert verdict.trusted
    assert verdict.checks["divergences"].passed


def test_check_uses_quartiles_where_there_is_no_variance():
    model, _ = built(lambda: pm.Cauchy("x", 0, 1))
    draws = np.random.default_rng(0).standard_cauchy((1, 20_000))
    assert pk.check(model, az.from_dict({"posterior": {"x": draws}}), **QUIET).trusted
    assert not pk.check(model, az.from_dict({"posterior": {"x": draws / 2}}), **QUIET).trusted


def test_check_names_what_is_wrong_with_its_input(tmp_path):
    (tmp_path / "text.nc").write_text("not netCDF")
    wrong_shape = az.from_dict({"posterior": {"b": np.zeros((1, 50, 3))}})
    for model, idata, cause in [
        (eight_schools(), draws_of(), "no draws of mu"),
        (correlated(), wrong_shape, r"b has shape \(2,\)"),
        (correlated(), tmp_path / "text.nc", "cannot be read"),
        (correlated(), {"b": 1}, "DataTree"),
    ]:
        with pytest.raises(pk.InputError, match=cause):
            pk.check(model, idata)


def test_check_refuses_draws_of_a_posterior_that_does_not_exist():
    model, _ = built(lambda: pm.Normal("y", pm.Flat("b", shape=2).sum(), observed=1))
    with pytest.raises(pk.ImproperPosteriorError, match="b"):
        pk.check(model, draws_of())


def test_explain(capsys):
    found = pk.explain(eight_schools())
    assert capsys.readouterr().out == f"{found}\n"
    assert list(found.variables.conditional) == ["Normal", "none", "Normal"]
    assert found.methods.how["exact"] == "Closed form for theta, mu; quadrature over tau."
    assert list(found.methods.index[~found.methods.applies]) == ["cavi"]
    assert "HalfCauchy" in found._repr_html_()


def test_few_draws_thin_a_sampler_and_do_not_cost_the_verdict():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=30)
        pm.Potential("sticky", pm.math.eq(z[1:], z[:-1]))
    fit = pk.fit(model, draws=20, **QUIET)
    assert fit.method == "gibbs"
    assert fit.idata["posterior"]["z"].shape == (4, 20, 30)
    assert np.abs(fit["z"].mean() - 0.5).max() < 0.05


@pytest.mark.parametrize(("factor", "trusted"), [(2, True), (50, False), (-2, False)])
def test_check_reads_the_deterministics_that_it_is_given(factor, trusted):
    with pm.Model() as model:
        pm.Deterministic("d", 2 * pm.Normal("b"))
    b, dims = np.random.default_rng(0).normal(size=(1, 4000)), ("chain", "draw")
    fit = pk.check(model, xr.Dataset({"b": (dims, b), "d": (dims, factor * b)}), **QUIET)
    assert fit.trusted == trusted
    assert fit["d"].std() == pytest.approx(abs(factor) * b.std())


def test_frozen_models_and_minibatches_with_initial_values():
    y = np.random.default_rng(0).normal(size=600)
    with pm.Model() as model:
        rows = pm.Minibatch(y, batch_size=20)
        pm.Normal("y", pm.Normal("mu", initval=1.0), observed=rows, total_size=600)
    assert pk.fit(model, **QUIET)["mu"].std() == pytest.approx(601**-0.5)
    assert model.rvs_to_initial_values[model["mu"]] == 1
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=y)
    assert pk.fit(freeze_model(model), **QUIET)["mu"].std() == pytest.approx(601**-0.5)


def test_draws_labelled_true_and_false_are_read_by_label():
    with pm.Model(coords={"treated": [False, True]}) as model:
        pm.Normal("y", pm.Normal("b", 0, 10, dims="treated"), observed=[0, 8])
    turned = pk.fit(model, **QUIET).idata["posterior"].to_dataset().isel(treated=[1, 0])
    assert pk.check(model, turned, **QUIET).trusted


def test_fmax_and_fmin_pass_over_nan():
    with pm.Model():
        pm.Normal("x")
        x = pk.fit(**QUIET)["x"]
    undefined = np.sqrt(-1 - x**2)
    for function in (np.fmax, np.fmin):
        assert function(x, undefined).std() == pytest.approx(1, rel=0.05)
        assert function(undefined, x).std() == pytest.approx(1, rel=0.05)
    assert np.fmax(x, 0).mean() == pytest.approx(stats.norm.pdf(0), abs=0.03)


def test_compare_keeps_every_fit_that_it_is_given():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[1, 3, 2])
    scales = "natural", "unconstrained", "unconstrained"
    fits = [pk.laplace(model, scale=scale, **QUIET) for scale in scales]
    found = pk.compare(model, fits, **QUIET).fits
    assert list(found) == ["laplace_natural", "laplace", "laplace (2)"]
