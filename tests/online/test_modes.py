"""Filters whose state has several modes, against a grid and a particle filter."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy.special import softmax
from scipy.stats import norm

from benchmarks.grid import Moments, grid_posterior
from numpyro_vkf import InferenceError
from tests.helpers import assert_close, stream, unfitted


def ranging(sensor, ranges, start_sd=3.0, step_sd=0.1):
    def step(previous, inputs):
        z = sample("z", dist.Normal(previous, step_sd))
        sample("ranges", dist.Normal(jnp.hypot(z - inputs[0], 1.0), 0.3), obs=inputs[1])
        return z, None

    scan(step, sample("z0", dist.Normal(-0.5, start_sd)), (sensor, ranges))


SENSOR = 0.2 * np.maximum(np.arange(24) - 9, 0)  # while it stands still, the target may be on either side
RANGES = np.hypot(-4 - SENSOR, 1.0) + 0.3 * np.random.default_rng(0).normal(size=24)


def test_two_modes_are_held_until_the_data_choose_and_update_goes_on_with_them():
    grid = np.linspace(-14, 14, 1401)
    log_likelihood = norm.logpdf(RANGES[:, None], np.hypot(grid - SENSOR[:, None], 1.0), 0.3)
    exact = grid_posterior(grid, lambda z: norm.logpdf(z, -0.5, 3), lambda a, b: norm.logpdf(b, a, 0.1), log_likelihood)
    assert exact.filtered.sd[7] > 3 and exact.filtered.sd[-1] < 0.2
    now = stream(*unfitted(ranging), [8, 8, 8], SENSOR, RANGES)
    assert_close(Moments(now.mean["z"], now.sd["z"]), exact.filtered, mean=0.02, sd=0.03, worst=5)
    assert now.log_predictive.sum() == pytest.approx(exact.log_evidence, abs=0.1)
    assert now.quantiles["z"][0.05][7] < -3 and now.quantiles["z"][0.95][7] > 3


def test_modes_that_arise_later_are_refused():
    guide, params = unfitted(ranging)
    sensor, path = SENSOR - 0.45, -0.5 - np.minimum(0.5 * np.arange(24), 3.5)  # the target leaves from under the sensor
    with pytest.raises(InferenceError, match="several modes"):
        guide.filter(params, sensor, np.hypot(path - sensor, 1.0), start_sd=0.01, step_sd=0.4)


def test_mirror_images_in_a_plane():
    sensors = np.array([[-2.0, 0.0], [2.0, 0.0]])

    def model(ranges):
        def step(previous, ranges):
            z = sample("z", dist.Normal(previous, 0.05).to_event(1))
            sample("ranges", dist.Normal(jnp.linalg.norm(z - sensors, axis=-1), 0.4).to_event(1), obs=ranges)
            return z, None

        scan(step, sample("z0", dist.Normal(jnp.array([0.0, 0.3]), 2.0).to_event(1)), ranges)

    random = np.random.default_rng(0)
    ranges = np.linalg.norm([0.5, 3.0] - sensors, axis=-1) + 0.4 * random.normal(size=(5, 2))
    z = [0.0, 0.3] + 2 * random.normal(size=(400_000, 2)) + np.cumsum(0.05 * random.normal(size=(5, 400_000, 2)), 0)
    each = norm.logpdf(ranges[:, None], np.linalg.norm(z[:, :, None] - sensors, axis=-1), 0.4).sum(-1)
    weights = softmax(each.cumsum(0), 1)[..., None]
    mean = np.sum(weights * z, 1)
    guide, params = unfitted(model)
    now = guide.filter(params, ranges)
    exact = Moments(mean, np.sqrt(np.sum(weights * z**2, 1) - mean**2))
    assert_close(Moments(now.mean["z"], now.sd["z"]), exact, mean=0.06, sd=0.06)
