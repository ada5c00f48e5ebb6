"""Every way of writing a linear-Gaussian model gives its exact posterior.

The gap between the ELBO and the log evidence is the KL divergence to the posterior, so one equality checks the whole
joint distribution.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan

from benchmarks.grid import Moments
from numpyro_vkf.reference import kalman_filter, kalman_smoother
from tests import forms
from tests.forms import NOISE, SLOPE, STEP, STEPS, TREND, Y
from tests.helpers import assert_close, draw_moments, elbo, fit, local_level, parse, unfitted

pytestmark = pytest.mark.small


@pytest.mark.parametrize("model", forms.LOCAL_LEVELS)
def test_local_level(model):
    guide, params = unfitted(model)
    exact = local_level(Y, STEP, NOISE, solve=kalman_filter)
    assert elbo(guide, params, Y) == pytest.approx(exact.log_likelihood, abs=1e-3)
    assert "global" not in parse(model, Y).roles.values()
    if model in (forms.conditioned_from_outside, forms.innovations_summed, forms.first_step_given_apart):
        now = guide.filter(params, Y)
        assert_close(Moments(now.mean["level"], now.sd["level"]), exact, mean=1e-3, sd=1e-3)
        np.testing.assert_allclose(now.log_predictive, exact.log_predictive, atol=1e-4)


@pytest.mark.parametrize("model", forms.LOCAL_LINEAR_TRENDS)
def test_local_linear_trend(model):
    exact = kalman_smoother(
        Y[:, None],
        initial_mean=np.zeros(2),
        initial_covariance=0.0,
        transition_matrix=TREND,
        transition_covariance=np.diag([STEP, SLOPE]) ** 2,
        observation_matrix=[[1.0, 0.0]],
        observation_covariance=NOISE**2,
    )
    guide, params = unfitted(model)
    assert elbo(guide, params, Y) == pytest.approx(exact.log_likelihood, abs=1e-3)
    assert_close(draw_moments(guide, params, Y)["level"], Moments(exact.mean[:, 0], exact.sd[:, 0]))


def test_lags_time_gaps_and_a_matrix_of_observations():
    random = np.random.default_rng(0)
    gaps, y, loadings = random.uniform(0.5, 2, STEPS), random.normal(size=(STEPS, 3)), np.array([1.0, 0.5, -2.0])

    def model(gaps, y):
        def step(lags, inputs):
            z = sample("z", dist.Normal(0.9 * lags[0] - 0.3 * lags[1], STEP * jnp.sqrt(inputs[0])))
            with plate("sensors", 3):
                sample("y", dist.Normal(loadings * z, NOISE), obs=inputs[1])
            return jnp.stack([z, lags[0]]), None

        scan(step, sample("start", dist.Normal(), sample_shape=(2,)), (gaps, y))

    exact = kalman_smoother(
        y,
        initial_mean=np.zeros(2),
        initial_covariance=1.0,
        transition_matrix=[[0.9, -0.3], [1.0, 0.0]],
        transition_covariance=gaps[:, None, None] * np.diag([STEP**2, 0]),
        observation_matrix=np.outer(loadings, [1, 0]),
        observation_covariance=NOISE**2,
    )
    guide, params = fit(model, gaps, y)
    assert guide.roles == {"start": "initial", "z": "path"}
    assert elbo(guide, params, gaps, y) == pytest.approx(exact.log_likelihood, abs=1e-3)


def test_a_positive_state_is_gaussian_in_logs():
    def model(y):
        def step(size, y):
            size = sample("size", dist.LogNormal(jnp.log(size), STEP))
            sample("y", dist.LogNormal(jnp.log(size), NOISE), obs=y)
            return size, None

        scan(step, 1.0, y)

    guide, params = unfitted(model)
    assert elbo(guide, params, np.exp(Y)) == pytest.approx(
        local_level(Y, STEP, NOISE).log_likelihood - Y.sum(), abs=1e-2
    )


@pytest.mark.quick
def test_ragged_observations_follow_their_index_even_under_jit():
    def model(step_of, y):
        level = sample("level", dist.GaussianRandomWalk(STEP, STEPS))
        sample("y", dist.Normal(level[step_of], NOISE), obs=y)

    guide, params = fit(model, np.arange(STEPS), Y)
    step_of = np.random.default_rng(0).integers(STEPS, size=STEPS)
    table = np.where(np.arange(STEPS)[:, None] == step_of, Y, np.nan)
    exact = kalman_smoother(
        table,
        initial_mean=0.0,
        initial_covariance=0.0,
        transition_matrix=1.0,
        transition_covariance=STEP**2,
        observation_matrix=np.ones((STEPS, 1)),
        observation_covariance=NOISE**2,
    )
    loss = jax.jit(lambda *data: numpyro.infer.Trace_ELBO().loss(jax.random.key(0), params, model, guide, *data))
    assert -loss(step_of, Y) == pytest.approx(exact.log_likelihood, abs=1e-3)


def test_a_forecast_inside_the_model_follows_new_data():
    def model(y):
        def step(level, _):
            level = sample("ahead", dist.Normal(level, STEP))
            return level, sample("y_ahead", dist.Normal(level, NOISE))

        level = sample("level", dist.GaussianRandomWalk(STEP, len(y)))
        sample("y", dist.Normal(level, NOISE), obs=y)
        scan(step, level[-1], None, length=STEPS + 5)

    guide, params = fit(model, Y)
    exact = local_level(np.append(5 - Y, np.full(STEPS + 5, np.nan)), STEP, NOISE)
    assert_close(draw_moments(guide, params, 5 - Y)["ahead"], Moments(exact.mean[STEPS:], exact.sd[STEPS:]))


def test_a_prior_masked_with_false_is_flat():
    def model(y):
        offset = sample("offset", dist.Normal().mask(False))
        sample("y", dist.Normal(offset + sample("walk", dist.GaussianRandomWalk(STEP, len(y))), NOISE), obs=y)

    exact = local_level(np.append(np.nan, 50 + Y), STEP, NOISE, initial_sd=1e4)
    assert float(fit(model, 50 + Y)[1]["auto_loc"][0]) == pytest.approx(exact.mean[0, 0], abs=0.02)


def test_the_form_that_is_advised_for_a_partly_observed_vector():
    def model(y):
        level = sample("level", dist.GaussianRandomWalk(STEP, len(y)))
        sample("y", dist.Normal(level[:, None], NOISE).mask(jnp.isfinite(y)).to_event(1), obs=y)

    y = np.where(np.arange(STEPS)[:, None] % 2 == np.arange(2), Y[:, None], np.nan)
    assert elbo(*unfitted(model), y) == pytest.approx(local_level(Y, STEP, NOISE).log_likelihood, abs=1e-3)


def test_a_link_that_is_flat_where_the_search_starts():
    def model(y):
        def step(level, y):
            level = sample("level", dist.Normal(level, STEP))
            sample("y", dist.Normal(jnp.maximum(level, 0.1), NOISE), obs=y)
            return level, None

        scan(step, sample("start", dist.Normal(0.0, 10.0)), y)

    assert_close(draw_moments(*fit(model, 8 + Y))["level"], local_level(8 + Y, STEP, NOISE, initial_sd=10.0))
