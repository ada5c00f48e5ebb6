"""Nonlinear dynamics end in the right mode, or in an error."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan

from numpyro_vkf import InferenceError
from tests import nuts
from tests.helpers import assert_close, draw_moments, fit, noisy_walk, simulate, unfitted


def assert_covers(found, truth):
    """In a wrong mode the truth is tens of sds away."""
    assert np.sqrt(np.mean(((found.mean - truth) / found.sd) ** 2, 0)).max() < 1.6


def test_lorenz_63_seen_through_one_coordinate():
    lorenz, args, exact = nuts.load("lorenz")
    guide, params = unfitted(lorenz)
    assert_close(draw_moments(guide, params, *args)["state"], exact["state"], mean=0.15, sd=0.05)
    for seed in (1, 2):
        truth = simulate(lorenz, None, seed=seed)
        assert_covers(draw_moments(guide, params, truth["y"])["state"], truth["state"])


def pendulum(y, steps=300, series=10):
    def step(state, y):
        angle, velocity = state
        with plate("series", series):
            velocity = sample("velocity", dist.Normal(velocity - 0.025 * 9.81 * jnp.sin(angle), 0.05))
            angle = numpyro.deterministic("angle", angle + 0.025 * velocity)
            sample("y", dist.Normal(jnp.sin(angle), 0.15), obs=y)
        return (angle, velocity), None

    with plate("series", series):
        start = sample("angle0", dist.Normal(0.0, 1.5)), sample("velocity0", dist.Normal(0.0, 1.0))
    scan(step, start, y, length=steps)


def test_wide_pendulums_seen_through_their_sine():
    truth = simulate(pendulum, None, angle0=jnp.linspace(1.8, 2.6, 10) * (-1) ** jnp.arange(10))
    assert_covers(draw_moments(*unfitted(pendulum), truth["y"], count=500)["angle"], truth["angle"])


def test_nonlinear_dynamics_driven_by_innovations():
    model, args, exact = nuts.load("innovations")
    assert_close(draw_moments(*fit(model, *args, steps=200))["z"], exact["z"], mean=0.07, sd=0.05)


def test_modes_of_equal_weight_are_an_error():
    def model(y):
        def step(z, y):
            z = sample("z", dist.Normal(z, 0.05))
            sample("y", dist.Normal(z**2, 0.3), obs=y)
            return z, None

        scan(step, sample("start", dist.Normal(0.0, 2.0)), y)

    with pytest.raises(InferenceError, match="'z'.*several modes"):
        fit(model, np.full(30, 4.0))


def test_a_state_whose_scale_is_a_poorly_known_state_is_an_error():
    def model(y):
        log_scale = sample("log_scale", dist.GaussianRandomWalk(0.15, len(y)))

        def step(level, inputs):
            level = sample("level", dist.Normal(level, 0.3 * jnp.exp(inputs[0])))
            sample("y", dist.Normal(level, 1.0), obs=inputs[1])
            return level, None

        scan(step, 0.0, (log_scale, y))

    with pytest.raises(InferenceError, match="noise scale of latent site 'level'.*NUTS"):
        fit(model, noisy_walk(100, 0.3, 1.0))
