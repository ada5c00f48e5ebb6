"""Draws share the fits at the globals' median where a refit would hardly change them, and only there."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import stats
from scipy.special import softmax

from benchmarks.grid import Moments
from numpyro_vkf.reference import kalman_smoother
from tests.helpers import KEY, assert_close, draw_moments, fit, noisy_walk, posterior_of

pytestmark = pytest.mark.small


def with_spread(params, sd, centre):
    """With one global, whose log is normal."""
    return params | {"auto_loc": np.log([centre], dtype="f"), "auto_scale_tril": np.full((1, 1), sd, "f")}


def stored_for(guide, params, y):
    return replace(posterior_of(guide, params, y), is_new_data=True).proposal[0].stored


def test_new_counts_share_one_gaussian_unless_the_globals_are_vague():
    def model(y):
        scale = sample("scale", dist.HalfNormal(1.0))
        with plate("series", y.shape[1]):
            z = sample("z", dist.GaussianRandomWalk(scale, len(y)))
            sample("y", dist.Poisson(jnp.exp(z)).to_event(1), obs=y.T)

    training, unseen = (np.random.default_rng(0).poisson(np.exp(noisy_walk((20, 3), 0.2, 0, x))) for x in (0, 1))
    guide, params = fit(model, training)
    assert stored_for(guide, with_spread(params, 0.8, 0.2), unseen).gaussian is None
    params = with_spread(params, 0.05, 0.2)
    assert stored_for(guide, params, unseen).gaussian is not None

    each = []
    for noise in (-1, 1):
        scale, grid = 0.2 * np.exp(0.05 * noise), np.linspace(-4, 4, 400)
        move, seen = stats.norm.pdf(grid, grid[:, None], scale), stats.poisson.pmf(unseen[..., None], np.exp(grid))
        forward, backward = [stats.norm.pdf(grid, 0, scale) * seen[0]], [np.ones_like(seen[0])]
        for t in range(1, 20):
            forward.append(forward[-1] @ move * seen[t])
            backward.insert(0, (backward[0] * seen[-t]) @ move.T)
        each.append((joint := np.multiply(forward, backward)) / joint.sum(-1, keepdims=True))
    mean, square = (np.mean(each, 0).swapaxes(0, 1) @ grid**power for power in (1, 2))
    assert_close(draw_moments(guide, params, unseen)["z"], Moments(mean, np.sqrt(square - mean**2)))


def test_each_series_scale_follows_the_globals_without_a_refit():
    def model(y):
        typical = sample("typical", dist.HalfNormal(1.0))
        with plate("series", y.shape[1]):
            z = sample("z", dist.GaussianRandomWalk(sample("scale", dist.LogNormal(jnp.log(typical), 0.3)), len(y)))
            sample("y", dist.Normal(z, 0.5).to_event(1), obs=y.T)

    guide, params = fit(model, noisy_walk((30, 4)))
    params, y, logs = with_spread(params, 0.25, 0.3), noisy_walk((30, 4), seed=1), np.linspace(-4, 1, 300)
    assert stored_for(guide, params, y).response is not None
    system = {"initial_mean": 0.0, "initial_covariance": 0.0, "transition_matrix": 1.0, "observation_matrix": 1.0}
    noise = {"transition_covariance": np.exp(2 * logs)[None, :, None, None, None], "observation_covariance": 0.25}
    likelihood = kalman_smoother(np.repeat(y[:, None, :, None], 300, 1), **system, **noise).log_likelihood
    draws = guide.sample_posterior(KEY, params, y, sample_shape=(4000,))
    weights = softmax(likelihood + stats.norm.logpdf(logs[:, None], np.log(draws["typical"])[:, None, None], 0.3), 1)
    mean, square = (np.einsum("dgs,g->ds", weights, logs**power) for power in (1, 2))
    residuals = (np.log(draws["scale"]) - mean) / np.sqrt(square - mean**2)
    assert np.abs(residuals.mean(0)).max() < 0.06 and np.abs(residuals.std(0) - 1).max() < 0.05
    assert abs(np.corrcoef(residuals.mean(1), np.log(draws["typical"]))[0, 1]) < 0.06
