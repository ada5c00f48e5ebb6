"""Panels: which axes are series, what belongs to one series, and gaps."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF
from numpyro_vkf.reference import kalman_filter
from numpyro_vkf.variational.family import sampler, standard_noise
from numpyro_vkf.variational.weighting import incremental_log_weights
from tests import nuts
from tests.forms import NOISE, PANELS, STEP, with_intercepts
from tests.helpers import (
    KEY,
    assert_close,
    draw_moments,
    elbo,
    fit,
    local_level,
    moments,
    noisy_walk,
    posterior_of,
    unfitted,
    untrained,
)


@pytest.mark.parametrize("model", PANELS)
@pytest.mark.small
def test_series_are_told_from_time_when_both_have_one_size(model):
    y = noisy_walk((140, 140))  # read as one joint state, this would be past the limit
    guide, params = unfitted(model)
    assert elbo(guide, params, y) == pytest.approx(local_level(y, STEP, NOISE).log_likelihood.sum(), rel=1e-5)


@pytest.mark.small
def test_a_plate_whose_members_are_tied_is_one_joint_state():
    def model(y):
        def step(parts, y):
            with plate("parts", 4):
                parts = sample("part", dist.Normal(parts, STEP / 2))
            sample("y", dist.Normal(parts.sum(), NOISE), obs=y)
            return parts, None

        scan(step, jnp.zeros(4), y)

    y = noisy_walk(20)
    guide, params = unfitted(model)
    assert elbo(guide, params, y) == pytest.approx(local_level(y, STEP, NOISE).log_likelihood, abs=1e-3)


@pytest.mark.small
def test_intercepts_are_inferred_and_filtered_for_new_series():
    guide, params = fit(with_intercepts, noisy_walk((20, 3)))
    assert guide.roles == {"intercept": "series", "level": "path"}
    y = 3 + noisy_walk((15, 5), seed=1)
    exact = kalman_filter(
        y[..., None],
        initial_mean=[1.0, 0.0],
        initial_covariance=np.diag([4.0, 0.0]),
        transition_matrix=1.0,
        transition_covariance=np.diag([0.0, STEP**2]),
        observation_matrix=[[1.0, 1.0]],
        observation_covariance=NOISE**2,
    )
    assert elbo(guide, params, y) == pytest.approx(exact.log_likelihood.sum(), abs=1e-3)
    now = guide.filter(params, y)
    assert_close(Moments(now.mean["level"], now.sd["level"]), Moments(exact.mean[..., 1], exact.sd[..., 1]), 1e-3, 1e-3)
    np.testing.assert_allclose(now.log_predictive, exact.log_predictive, atol=1e-3)


@pytest.mark.small
def test_local_sites_are_inferred_afresh_without_a_plate():
    def model(y):
        start = sample("start", dist.Normal(1.0, 2.0))
        sample("y", dist.Normal(start + sample("walk", dist.GaussianRandomWalk(STEP, len(y))), NOISE), obs=y)

    guide, params = fit(model, noisy_walk(20), guide_options={"local_sites": ["start"]})
    y = 4 + noisy_walk(20, seed=1)
    assert guide.roles == {"start": "series", "walk": "path"}
    assert elbo(guide, params, y) == pytest.approx(local_level(y, STEP, NOISE, 1.0, 2.0).log_likelihood, abs=1e-3)


def gappy(y, seen, how):
    def step(level, inputs):
        y, seen = inputs
        with plate("series", len(y)):
            level = sample("level", dist.Normal(level, STEP))
            if how == "method":
                sample("y", dist.Normal(level, NOISE).mask(seen), obs=y)
            elif how == "handler":
                with handlers.mask(mask=seen):
                    sample("y", dist.Normal(level, NOISE), obs=y)
            else:
                sample("y", dist.Normal(level, NOISE), obs=y, obs_mask=seen)
        return level, None

    scan(step, jnp.zeros(y.shape[1]), (y, seen))


@pytest.mark.parametrize("how", ["method", "handler", "obs_mask"])
@pytest.mark.small
def test_gaps_anywhere_and_any_filler(how):
    y, seen = noisy_walk((20, 4)), np.ones((20, 4), bool)
    seen[:5, 0] = seen[8:12, 1] = seen[15:, 2] = seen[:, 3] = False
    with_nan, with_junk = np.where(seen, y, np.nan), np.where(seen, y, 1e9)
    exact = local_level(with_nan, STEP, NOISE)
    guide, params = fit(gappy, with_nan, seen, how)
    assert elbo(guide, params, with_nan, seen, how) == pytest.approx(exact.log_likelihood.sum(), abs=1e-3)
    draws = [
        guide.sample_posterior(KEY, params, data, seen, how, sample_shape=(4000,)) for data in (with_nan, with_junk)
    ]
    np.testing.assert_array_equal(draws[0]["level"], draws[1]["level"])
    if how == "obs_mask":
        imputed = draw_moments(guide, params)["y"]
        expected = Moments(exact.mean[~seen], np.hypot(exact.sd[~seen], NOISE))
        assert_close(Moments(imputed.mean[~seen], imputed.sd[~seen]), expected)


@pytest.mark.small
def test_a_mask_around_the_scan_may_pad_the_end():
    def model(y, seen):
        def step(level, y):
            level = sample("level", dist.Normal(level, STEP))
            sample("y", dist.Normal(level, NOISE), obs=y)
            return level, None

        with handlers.mask(mask=seen):
            scan(step, 0.0, y)

    y, seen = noisy_walk(20), np.arange(20) < 14
    guide, params = fit(model, y, seen)
    assert elbo(guide, params, y, seen) == pytest.approx(local_level(y[:14], STEP, NOISE).log_likelihood, abs=1e-3)


def test_a_per_series_level_of_volatility_matches_nuts():
    model, args, exact = nuts.load("volatility_levels")
    found = draw_moments(*unfitted(model), *args)
    for name in ("level", "walk"):
        assert_close(found[name], exact[name], mean=0.12, sd=0.06)


def test_a_padded_series_gets_the_posterior_that_it_gets_alone():
    """With heavy-tailed steps, a Gaussian fitted to the padding would narrow the last observed steps."""

    def model(y, seen):
        def step(level, inputs):
            with plate("series", len(level)):
                level = sample("level", dist.StudentT(3.0, level, STEP))
                sample("y", dist.Normal(level, 2.0).mask(inputs[1]), obs=inputs[0])
            return level, None

        scan(step, jnp.zeros(y.shape[1]), (y, seen))

    y, guide = noisy_walk((30, 2)), AutoVKF(model)
    seen = np.arange(30)[:, None] < np.array([10, 0])
    params = untrained(guide)
    params["auto_lstm_output"] = 0.3 * np.random.default_rng(0).normal(size=params["auto_lstm_output"].shape)
    params["auto_lstm_input"] = params["auto_lstm_input"] + 0.3
    alone, padded = (y[:10, :1], seen[:10, :1]), (np.where(seen, y, np.nan), seen)
    draws = guide.sample_posterior(KEY, params, *padded, sample_shape=(20_000,))["level"]
    expected = draw_moments(guide, params, *alone, count=20_000)["level"]
    assert_close(moments(draws[:, :10, :1]), expected, mean=0.025, sd=0.015)
    assert stats.kstest(np.diff(draws[:1000, 9:], axis=1).ravel(), stats.t(3, 0, STEP).cdf).pvalue > 0.01
    twice = [np.tile(x, 2) for x in alone]  # a lone series is resampled in training, which gives a tighter bound
    assert elbo(guide, params, *padded, particles=4000) == pytest.approx(
        elbo(guide, params, *twice, particles=4000) / 2, abs=0.15
    )


def with_a_profile(y, period, likelihood=lambda mean: dist.Normal(mean, NOISE)):
    with plate("series", y.shape[1]):
        profile = sample("profile", dist.Normal(0.0, 2.0).expand([period]).to_event(1))
        level = sample("level", dist.GaussianRandomWalk(STEP, len(y)))
        sample("y", likelihood(level + profile[:, np.arange(len(y)) % period]).to_event(1), obs=y.T)


@pytest.mark.small
def test_a_profile_that_is_longer_than_a_state_may_be_is_exact():
    y, period = noisy_walk((200, 2)), 140
    design = np.hstack([2 * np.eye(period)[np.arange(200) % period], STEP * np.tri(200)])
    covariance = design @ design.T + NOISE**2 * np.eye(200)
    gain = np.linalg.solve(covariance, 2 * design[:, :period]).T
    exact = Moments((gain @ y).T, np.tile(np.sqrt(4 - np.diag(gain @ design[:, :period]) * 2), (2, 1)))
    guide, params = unfitted(with_a_profile)
    assert_close(draw_moments(guide, params, y, period)["profile"], exact, worst=4)
    evidence = stats.multivariate_normal(cov=covariance).logpdf(y.T).sum()
    assert elbo(guide, params, y, period) == pytest.approx(evidence, abs=0.02)


@pytest.mark.small
def test_with_a_profile_each_step_is_weighed_by_its_own_error_alone():
    """Under a likelihood that is all but Gaussian, that leaves nothing to vary."""
    guide, params = unfitted(with_a_profile)
    posterior = posterior_of(guide, params, noisy_walk((40, 2)), 7, lambda mean: dist.StudentT(1e3, mean, NOISE))
    q, draw = posterior.q, sampler(posterior.q, posterior.approximation())
    weigh = jax.jit(jax.vmap(lambda key: incremental_log_weights(q, draw(standard_noise(q, key)), False)))
    assert q.ssm.num_static == 7 and weigh(jax.random.split(KEY, 16)).std(0).max() < 0.02
