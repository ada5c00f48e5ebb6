"""NumPyro's idioms, on one fitted model with unknown noise in raw units."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, TraceMeanField_ELBO
from scipy import stats
from scipy.special import softmax

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF, ModelError, check, load, save
from numpyro_vkf.reference import kalman_filter, kalman_smoother
from tests.helpers import KEY, assert_close, draw_moments, elbo, fit, local_level, moments, noisy_walk

pytestmark = pytest.mark.xdist_group("guide")

STEPS = 60
X = np.linspace(0, 1, STEPS)
Y = 1000 + noisy_walk(STEPS, 40.0, 100.0)


def model(params, key=None):
    """Its arguments take the names of the guide's own: `params` is a covariate and `key` the data."""
    step_sd = sample("step_sd", dist.HalfNormal(100.0))
    noise_sd = sample("noise_sd", dist.HalfNormal(300.0))

    def step(level, y):
        level = sample("level", dist.Normal(level, step_sd))
        sample("y", dist.Normal(level, noise_sd), obs=y)
        return level, level

    start = sample("start", dist.Normal(1000.0, 500.0))
    _, level = scan(step, start, None if key is None else jnp.asarray(key), length=len(params))
    numpyro.deterministic("doubled", 2 * level)


@pytest.fixture(scope="module")
def fitted():
    return fit(model, X, Y, steps=1000)


def mixture(y, step_sd, noise_sd, weights, solve=kalman_smoother):
    """The exact level, averaged over weighted values of the two scales."""
    exact = solve(
        np.broadcast_to(y[:, None, None], (len(y), len(weights), 1)),
        initial_mean=1000.0,
        initial_covariance=500.0**2,
        transition_matrix=1.0,
        transition_covariance=step_sd[None, :, None, None] ** 2,
        observation_matrix=1.0,
        observation_covariance=noise_sd[None, :, None, None] ** 2,
    )
    mean = exact.mean[..., 0] @ weights
    return Moments(mean, np.sqrt((exact.sd[..., 0] ** 2 + exact.mean[..., 0] ** 2) @ weights - mean**2)), exact


def test_globals_and_path_match_a_grid_over_the_scales(fitted):
    step_sd, noise_sd = (x.ravel() for x in np.meshgrid(np.linspace(0.5, 150, 70), np.linspace(30, 200, 70)))
    log_likelihood = mixture(Y, step_sd, noise_sd, np.zeros(len(step_sd)))[1].log_likelihood
    weights = softmax(log_likelihood + stats.norm(0, 100).logpdf(step_sd) + stats.norm(0, 300).logpdf(noise_sd))
    found = draw_moments(*fitted)
    assert fitted[0].roles == {"step_sd": "global", "noise_sd": "global", "start": "initial", "level": "path"}
    assert_close(found["level"], mixture(Y, step_sd, noise_sd, weights)[0])
    for name, values in {"step_sd": step_sd, "noise_sd": noise_sd}.items():
        mean = weights @ values
        assert_close(found[name], Moments(mean, np.sqrt(weights @ (values - mean) ** 2)), mean=0.15, sd=0.15)
    np.testing.assert_allclose(found["doubled"].mean, 2 * found["level"].mean, rtol=1e-5)


def test_new_data_are_smoothed_and_filtered_under_the_training_globals(fitted):
    guide, params = fitted
    y = -500 + noisy_walk(25, 40.0, 100.0, seed=1)
    draws = guide.sample_posterior(KEY, params, params=X[:25], key=y, sample_shape=(4000,))
    trained = guide.sample_posterior(KEY, params, sample_shape=(4000,))
    assert_close(moments(draws["step_sd"]), moments(trained["step_sd"]), mean=0.07, sd=0.07)
    scales = np.float64(trained["step_sd"]), np.float64(trained["noise_sd"]), np.full(4000, 1 / 4000)
    assert_close(moments(draws["level"]), mixture(y, *scales)[0])
    now = guide.filter(params, X[:25], y)
    assert_close(Moments(now.mean["level"], now.sd["level"]), mixture(y, *scales, kalman_filter)[0])
    assert now.log_predictive.shape == now.mean["doubled"].shape == (25,)


def test_median_and_quantiles(fitted):
    guide, params = fitted
    draws = guide.sample_posterior(KEY, params, sample_shape=(4000,))
    quantiles, median = guide.quantiles(params, [0.05, 0.95]), guide.median(params, X, Y)
    for name, value in draws.items():
        found = np.stack([quantiles[name][0], median[name], quantiles[name][1]])
        assert np.abs((found - np.quantile(value, [0.05, 0.5, 0.95], axis=0)) / value.std(0)).max() < 0.25


def test_params_carry_everything(fitted):
    guide, params = fitted
    expected = guide.sample_posterior(KEY, params, sample_shape=(40, 100))
    assert expected["level"].shape == (40, 100, STEPS)
    copies = [(AutoVKF(model), (X, Y)), (AutoVKF(model), (X, pd.Series(Y))), (pickle.loads(pickle.dumps(guide)), ())]
    for copy, data in [*copies, (guide, (X, None)), (guide, (jnp.asarray(X),))]:
        found = copy.sample_posterior(KEY, jax.device_get(params), *data, sample_shape=(40, 100))
        np.testing.assert_allclose(found["level"], expected["level"], rtol=1e-6)


def test_posterior_predictive(fitted):
    guide, params = fitted
    predicted = Predictive(model, guide=guide, params=params, num_samples=4000)(KEY, X, None)["y"]
    draws = guide.sample_posterior(KEY, params, sample_shape=(4000,))
    level = moments(draws["level"])
    assert_close(moments(predicted), Moments(level.mean, np.sqrt(level.sd**2 + np.mean(draws["noise_sd"] ** 2))))


def test_a_guide_without_data_or_params_raises(fitted):
    guide, params = fitted
    with pytest.raises(ModelError, match="seen no data"):
        AutoVKF(model).median(params)
    with pytest.raises(ModelError, match="seen no data"):
        _ = AutoVKF(model).roles
    with pytest.raises(ModelError, match="No observed site"):
        Predictive(model, guide=AutoVKF(model), params=params, num_samples=2)(KEY, X, None)
    incomplete = {name: value for name, value in params.items() if name != "auto_loc"}
    with pytest.raises(ModelError, match="lack.*auto_loc"):
        guide.sample_posterior(KEY, incomplete)
    with pytest.raises(ModelError, match="lack.*auto_loc"):
        Predictive(model, guide=guide, params=incomplete, num_samples=2)(KEY, X, None)


def test_slips_in_a_call_are_named(fitted, tmp_path):
    guide, params = fitted
    for call, message in [
        (lambda: guide.median((params, None, None)), r"svi.run\(...\).params"),
        (lambda: guide.sample_posterior(params, X, Y), "takes a random key before"),
        (lambda: guide.filter(KEY, params, X, Y), "the others take none"),
        (lambda: guide.quantiles(params, [2.5, 97.5]), "between 0 and 1"),
        (lambda: guide.sample_posterior(KEY, params, sample_shape=500), r"sample_shape=\(500,\)"),
        (lambda: guide.forecast(KEY, params, X, Y, num_observed=50.0), "must be an integer"),
        (lambda: guide.median(params, X[:20], None), "other arguments are not theirs"),
        (lambda: check(guide, KEY, params, model_args=Y), "must be a tuple"),
        (lambda: save(tmp_path / "guide.npz", guide, params) or load(tmp_path / "guide.npz", model), "Pass a guide"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.small
def test_params_are_not_used_on_another_model_or_in_place_of_other_data():
    def optional(y, step_sd=0.3, noise_sd=0.5):
        step_sd = sample("step_sd", dist.LogNormal()) if step_sd is None else step_sd
        noise_sd = sample("noise_sd", dist.LogNormal()) if noise_sd is None else noise_sd
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(step_sd, len(y))), noise_sd), obs=y)

    guide, params = fit(optional, y := noisy_walk(12), None)
    for asked, options in itertools.product((guide, AutoVKF(optional)), ({}, {"noise_sd": None})):
        with pytest.raises(ModelError, match="trained with the global site 'step_sd'"):
            asked.filter(params, y, **options)
    with pytest.raises(ModelError, match="lack.*auto_support_of_noise_sd"):
        Predictive(optional, guide=AutoVKF(optional), params=params, num_samples=2)(KEY, y, noise_sd=None)
    with pytest.raises(ModelError, match="are a column"):
        guide.median(params, y[:, None], None)
    refit = SVI(optional, guide, optax.adam(0.01), TraceMeanField_ELBO()).init
    refit(KEY, y, noise_sd=None)
    with pytest.raises(ModelError, match="trained with the global site 'step_sd'"):
        guide.median(params)
    refit(KEY, y + 1, None)
    with pytest.raises(ModelError, match="fitted again"):
        guide.median(params)
    with pytest.raises(ModelError, match="fitted again"):
        Predictive(optional, guide=guide, params=params, num_samples=2)(KEY, None, None)


def test_resuming_with_a_jitted_stable_update_and_several_particles(fitted):
    guide, params = fitted
    svi = SVI(model, AutoVKF(model), optax.adamw(0.01), TraceMeanField_ELBO(4))
    state = svi.init(KEY, X, Y, init_params=params)
    for name, value in svi.get_params(state).items():
        np.testing.assert_allclose(value, params[name], rtol=1e-6)
    update, losses = jax.jit(svi.stable_update), []
    for _ in range(50):
        state, loss = update(state, X, Y)
        losses.append(loss)
    assert -np.mean(losses) == pytest.approx(elbo(guide, params, X, Y, particles=200), abs=0.1)
    assert update(state, X, Y[::-1] + 3000)[1] > loss + 5  # other data are searched afresh


@pytest.mark.small
def test_numpyros_way_to_forecast():
    def forecasting(y, future=0):
        def step(level, _):
            level = sample("level", dist.Normal(level, 0.3))
            return level, sample("y", dist.Normal(level, 0.5))

        with handlers.condition(data={"y": y}):
            scan(step, 0.0, None, length=len(y) + future)

    y = jnp.asarray(noisy_walk(20))
    guide, params = fit(forecasting, y)
    predictive = Predictive(forecasting, guide=guide, params=params, num_samples=4000, return_sites=["level"])
    exact = local_level(np.append(y, np.full(5, np.nan)), 0.3, 0.5)
    assert_close(moments(predictive(KEY, y, future=5)["level"]), exact)
    for other in (y + 1, jnp.append(y, 10.0)):
        with pytest.raises(ModelError, match="'y' is conditioned on 2"):
            predictive(KEY, other, future=5)


@pytest.mark.small
def test_float64_serves_what_float32_refuses():
    def far_from_zero(y):
        walk = sample("walk", dist.GaussianRandomWalk(0.3, len(y)))
        sample("y", dist.Normal(1e8 + walk, sample("noise", dist.LogNormal(np.log(0.5), 1e-3))), obs=y)

    y = noisy_walk(20)
    with jax.enable_x64():
        guide, params = fit(far_from_zero, 1e8 + y, steps=20)
        draws = guide.sample_posterior(KEY, params, sample_shape=(4000,))["walk"]
    assert draws.dtype == np.float64
    assert_close(moments(draws), local_level(y, 0.3, 0.5))
