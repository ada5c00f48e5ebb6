"""Per-series scales and coefficients, against a grid over them with the Kalman filter at each point."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import stats
from scipy.special import logsumexp, softmax

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF, InferenceError, ModelError, ObservationLSTM
from numpyro_vkf.reference import kalman_filter, kalman_smoother
from tests import nuts
from tests.helpers import (
    KEY,
    assert_close,
    draw_moments,
    elbo,
    fit,
    moments,
    noisy_walk,
    parse,
    stream,
    untrained,
)

NOISE = 0.5


def own_scales(y):
    with plate("series", y.shape[1]):
        scale = sample("scale", dist.HalfNormal(0.5))
        level = sample("level", dist.GaussianRandomWalk(scale, len(y)))
        sample("y", dist.Normal(level, NOISE).to_event(1), obs=y.T)


def on_a_grid(y, solve, scales):
    """Exact results with an axis for the scale, after time."""
    return solve(
        np.broadcast_to(y[:, None, :, None], (len(y), len(scales), y.shape[1], 1)),
        initial_mean=0.0,
        initial_covariance=0.0,
        transition_matrix=1.0,
        transition_covariance=scales[None, :, None, None, None] ** 2,
        observation_matrix=1.0,
        observation_covariance=NOISE**2,
    )


def mixed(weights, mean, sd=0.0):
    total = np.sum(weights * mean, -2)
    return Moments(total, np.sqrt(np.sum(weights * (mean**2 + sd**2), -2) - total**2))


def panel(steps, series, seed):
    return noisy_walk((steps, series), 0.5 * np.abs(np.random.default_rng(seed + 9).normal(size=series)), NOISE, seed)


@pytest.mark.xdist_group("own scales")
class TestOwnScales:
    scales = np.arange(0.002, 2.5, 0.004)
    log_prior = stats.halfnorm(0, 0.5).logpdf(scales)[:, None] + np.log(0.004)
    y = panel(40, 30, seed=1)

    @pytest.fixture(scope="class")
    @classmethod
    def fitted(cls):
        return fit(own_scales, panel(40, 30, seed=0), steps=500)

    def test_unseen_series_get_their_exact_posterior_and_the_lstm_helps(self, fitted):
        guide, params = fitted
        exact = on_a_grid(self.y, kalman_smoother, self.scales)
        weights, found = softmax(exact.log_likelihood + self.log_prior, 0), draw_moments(guide, params, self.y)
        shapes = {name: x.shape for name, x in params.items() if name not in ("auto_data_mark", "auto_weight_variance")}
        assert shapes == jax.tree.map(np.shape, untrained(guide))  # nothing is per series
        assert guide.roles == {"scale": "series", "level": "path"}
        assert_close(found["scale"], mixed(weights, self.scales[:, None]), mean=0.07, sd=0.07)
        expected = mixed(weights, exact.mean[..., 0], exact.sd[..., 0])
        assert_close(Moments(*(x.T for x in found["level"])), expected, worst=4)
        evidence = logsumexp(exact.log_likelihood + self.log_prior, 0).sum()
        before, after = (evidence - elbo(guide, x, self.y, particles=500) for x in (untrained(guide), params))
        assert -0.1 < after < 0.6 * before

    def test_the_filter_learns_each_scale_as_the_data_arrive(self, fitted):
        exact = on_a_grid(self.y, kalman_filter, self.scales)
        joint = exact.log_predictive.cumsum(0) + self.log_prior
        now = stream(*fitted, [30, 5, 5], self.y)
        expected = mixed(softmax(joint, 1), exact.mean[..., 0], exact.sd[..., 0])
        assert_close(Moments(now.mean["level"], now.sd["level"]), expected, mean=0.02, sd=0.01)
        np.testing.assert_allclose(now.log_predictive.cumsum(0), logsumexp(joint, 1), atol=0.1)

    def test_a_forecast_holds_the_uncertainty_of_the_scale(self, fitted):
        exact = on_a_grid(np.where(np.arange(40)[:, None] < 15, self.y, np.nan), kalman_filter, self.scales)
        ahead = fitted[0].forecast(KEY, fitted[1], self.y, num_observed=15, sample_shape=(4000,))
        expected = mixed(
            softmax(exact.log_likelihood + self.log_prior, 0), exact.mean[15:, ..., 0], exact.sd[15:, ..., 0]
        )
        assert_close(moments(ahead["level"].mT), expected, sd=0.05)


def test_a_filter_under_a_vague_prior_is_right_or_refused():
    def model(y, prior):
        scale = sample("scale", dist.HalfNormal(prior))
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(scale, len(y))), NOISE), obs=y)

    guide, y, scales = AutoVKF(model, local_sites=["scale"]), noisy_walk(100, 1.0), np.arange(0.005, 30, 0.01)
    exact, now = on_a_grid(y[:, None], kalman_filter, scales), guide.filter(untrained(guide), y, jnp.array(30.0))
    weights = softmax(exact.log_predictive.cumsum(0) - 0.5 * (scales[:, None] / 30) ** 2, 1)
    assert_close(Moments(now.mean["level"], now.sd["level"]), mixed(weights, exact.mean[..., 0], exact.sd[..., 0]))
    with pytest.raises(InferenceError, match="prior is too vague"):
        guide.filter(untrained(guide), y, jnp.array(1e6))


def test_a_hierarchy_of_coefficients_and_means_matches_nuts():
    model, args, exact = nuts.load("hierarchy")
    found = draw_moments(*fit(model, *args, steps=300), count=2000)
    assert set(parse(model, *args).linearity.nonlinear_params) == {"memory", "noise"}
    for name in ("centre", "mean", "memory", "noise", "z"):
        assert_close(found[name], exact[name], mean=0.15, sd=0.12)


def test_local_sites_give_a_single_series_its_own_scale():
    def model(y, extra=0):
        scale = sample("scale", dist.HalfNormal(0.5))
        noise = NOISE * jnp.exp(sample("extra", dist.Normal(), sample_shape=(extra,)).sum()) if extra else NOISE
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(scale, len(y))), noise), obs=y)

    guide, y, scales = AutoVKF(model, local_sites=["scale"]), noisy_walk(1000, 1.0), np.linspace(0.8, 1.2, 100)
    weights = softmax(on_a_grid(y[:, None], kalman_filter, scales).log_likelihood - 2 * scales[:, None] ** 2, 0)
    assert_close(
        draw_moments(guide, untrained(guide), y, count=2000)["scale"], mixed(weights, scales[:, None]), 0.08, 0.05
    )
    with pytest.raises(ModelError, match="at most 3 numbers a series"):
        AutoVKF(model, local_sites=["scale", "extra"]).filter(untrained(guide), y, extra=3)
    with pytest.raises(ModelError, match="ObservationLSTM cannot see"):
        AutoVKF(model, local_sites=["scale"], encoder=ObservationLSTM(lambda y: y[:, None])).median({}, y)
