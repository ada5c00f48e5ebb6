import warnings

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import log_likelihood

from numpyro_vkf import AutoVKF, ModelError, PoorFitWarning, check, to_arviz
from tests.diagnostics.models import Y, exact_level, fitted_level, level
from tests.helpers import KEY, fit, noisy_walk, untrained

pytestmark = pytest.mark.xdist_group("diagnostics")
plt.switch_backend("agg")


def model(y, seen):
    with plate("effects", 6):
        effects = sample("effect", dist.Normal())
    with plate("shops", 6):
        walk = sample("walk", dist.GaussianRandomWalk(0.3, 6))
    level = numpyro.deterministic("level", walk.T + effects.mean())
    noise = numpyro.param("noise", 3.0, constraint=dist.constraints.positive)
    sample("y", dist.Normal(level, noise).mask(seen), obs=y)


def run_arviz(tree, other, tmp_path):
    """With default arguments."""
    assert np.isfinite(az.summary(tree)["mean"].astype(float)).all()
    assert set(az.compare({"one": tree, "other": other}).index) == {"one", "other"}
    az.plot_forest(tree)
    (getattr(az, "plot_ppc_dist", None) or az.plot_ppc)(tree)
    az.loo_pit(tree, y="y") if az.__version__.startswith("0.") else az.loo_pit(tree)
    plt.close("all")
    tree.to_netcdf(str(tmp_path / "fit.nc"))
    for group in ("posterior", "posterior_predictive", "log_likelihood", "observed_data", "sample_stats"):
        for name, saved in az.from_netcdf(str(tmp_path / "fit.nc"))[group].data_vars.items():
            np.testing.assert_array_equal(saved, tree[group][name])
    return az.loo(tree, pointwise=True)


@pytest.mark.small
def test_axes_are_named_by_what_they_are_and_gaps_are_left_out(tmp_path):
    seen, dates = jnp.eye(6) == 0, pd.date_range("2020-01-01", periods=6, name="date")
    guide, params = fit(model, y := np.where(seen, noisy_walk((6, 6)), np.nan), seen)
    tree = to_arviz(guide, KEY, params, model_args=(y, seen), num_draws=230, coords={"time": dates})
    posterior, observed, pointwise = tree["posterior"], tree["observed_data"]["y"], tree["log_likelihood"]["y"]
    assert posterior["walk"].dims == ("chain", "draw", "shops", "time")
    assert posterior["level"].dims == tree["predictions"]["y"].dims == ("chain", "draw", "time", "shops")
    assert posterior["effect"].dims == ("chain", "draw", "effects")
    assert tree["sample_stats"]["series_log_weight"].dims == ("chain", "draw", "shops")
    assert observed.dims == pointwise.dims[2:] == tree["posterior_predictive"]["y"].dims[2:]
    np.testing.assert_allclose(observed, y[seen], rtol=1e-6)
    np.testing.assert_array_equal(tree["posterior_predictive"]["y"], tree["predictions"]["y"].values[..., seen])

    assert (noise := float(params["noise"])) < 1  # the learned value, which is the one to use
    expected = dist.Normal(posterior["level"].values[..., seen], params["noise"]).log_prob(y[seen])
    np.testing.assert_allclose(pointwise, expected, atol=1e-4)
    assert (pointwise["time"].values == dates.values[np.nonzero(seen)[0]]).all()
    assert float((tree["predictions"]["y"] - posterior["level"]).std()) == pytest.approx(noise, 0.03)

    renamed = to_arviz(guide, jax.random.key(1), params, num_draws=230, dims={"effect": ["weekday"]})
    assert renamed["posterior"]["effect"].dims == ("chain", "draw", "weekday")
    other = to_arviz(guide, jax.random.key(1), params, num_draws=230, coords={"time": dates})
    assert run_arviz(tree, other, tmp_path).pareto_k.size == 30
    with pytest.raises(ValueError, match="6 labels for 'date'.*'time': 6"):
        to_arviz(guide, KEY, params, num_draws=10, coords={"date": dates})
    with pytest.raises(ValueError, match="a name for each axis of 'effect'"):
        to_arviz(guide, KEY, params, num_draws=10, dims={"effect": "w"})


@pytest.mark.quick
def test_weights_and_log_likelihood_are_the_models_own(tmp_path):
    guide, params = fitted_level()
    with warnings.catch_warnings():
        warnings.simplefilter("error", PoorFitWarning)
        tree, other = (to_arviz(guide, jax.random.key(seed), params, model_args=(Y,)) for seed in (0, 1))
    draws = {name: x.values[0] for name, x in tree["posterior"].data_vars.items()}
    np.testing.assert_allclose(tree["log_likelihood"]["y"][0], log_likelihood(level, draws, Y)["y"], atol=1e-4)
    log_weights = tree["sample_stats"]["log_weight"].values.astype(float)
    assert np.log(np.exp(log_weights).mean()) == pytest.approx(exact_level(Y)[0], abs=0.02)
    assert tree["posterior"].sizes["chain"] == 1 and az.summary(tree)["r_hat"].astype(float).isna().all()
    assert run_arviz(tree, other, tmp_path).pareto_k.dims == ("time",)


@pytest.mark.small
def test_scopes_vector_observations_and_obs_mask_with_no_globals():
    def model(y, counts, seen):
        def step(previous, inputs):
            z = sample("z", dist.Normal(previous, 0.3))
            with numpyro.handlers.scope(prefix="sensor"):
                sample("y", dist.MultivariateNormal(z * jnp.ones(2), 0.2 + jnp.eye(2)), obs=inputs[0])
            sample("count", dist.NegativeBinomial2(jnp.exp(z), 5.0), obs=inputs[1], obs_mask=inputs[2])
            return z, None

        scan(step, 0.0, (y, counts, seen))

    data, guide = (noisy_walk((12, 2), 0.1, 1.0), np.arange(12) % 3, np.arange(12) % 4 > 0), AutoVKF(model)
    tree = to_arviz(guide, KEY, untrained(guide), model_args=data, num_draws=200)
    pointwise, z = tree["log_likelihood"], tree["posterior"]["z"].values
    expected = dist.MultivariateNormal(z[..., None] * np.ones(2), 0.2 + np.eye(2)).log_prob(data[0])
    np.testing.assert_allclose(pointwise["sensor.y"], expected, atol=1e-4)
    assert pointwise["sensor.y"].dims[2:] == tree["posterior"]["count"].dims[2:] == ("time",)
    assert list(pointwise["count_observed_time"].values) == list(np.flatnonzero(data[2]))
    ranks = check(guide, KEY, untrained(guide), model_args=data, num_draws=200).prediction_ranks
    assert ranks["sensor/y"].shape == (12, 2) and (np.isfinite(ranks["count_observed"]) == data[2]).all()


def test_poor_weights_warn():
    guide, params = fitted_level()
    with pytest.warns(PoorFitWarning, match="globals are too uneven.*still falling"):
        to_arviz(guide, KEY, params | {"auto_loc": params["auto_loc"] + 1.5}, num_draws=20)


def test_too_many_numbers_are_refused_at_once():
    guide, params = fitted_level()
    with pytest.raises(ModelError, match="fewer draws, or pass some of the series"):
        to_arviz(guide, KEY, params, num_draws=10**8)
