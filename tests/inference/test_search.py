"""Nonlinear dynamics end in the right mode, or in an error."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive, init_to_value

from numpyro_vkf import InferenceError
from tests.helpers import assert_close, draw_moments, fit, noisy_walk, nuts_moments


def simulate(model, *args, seed=0, **fixed):
    draws = Predictive(numpyro.handlers.condition(model, fixed), num_samples=1)(jax.random.key(seed), *args)
    return {name: value[0] for name, value in draws.items()}


def assert_covers(found, truth):
    """In a wrong mode the truth is tens of sds away."""
    assert np.sqrt(np.mean(((found.mean - truth) / found.sd) ** 2, 0)).max() < 1.6


def lorenz_flow(state):
    x, y, z = state
    return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def lorenz(y, steps=300):
    def step(state, y):
        state = sample(
            "state", dist.Normal(state + 0.02 * lorenz_flow(state + 0.01 * lorenz_flow(state)), 0.1).to_event(1)
        )
        sample("y", dist.Normal(state[0], 2.0), obs=y)
        return state, None

    scan(step, sample("start", dist.Normal(jnp.array([0.0, 0.0, 25.0]), 8.0).to_event(1)), y, length=steps)


def test_lorenz_63_seen_through_one_coordinate():
    truth = simulate(lorenz, None)
    guide, params = fit(lorenz, truth["y"])
    exact = nuts_moments(lorenz, truth["y"], draws=1000, init_strategy=init_to_value(values=truth), max_tree_depth=9)
    assert_close(draw_moments(guide, params)["state"], exact["state"], mean=0.15, sd=0.05)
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
    guide, params = fit(pendulum, truth["y"])
    assert_covers(draw_moments(guide, params, count=500)["angle"], truth["angle"])


def test_nonlinear_dynamics_driven_by_innovations():
    def model(y):
        def step(z, y):
            z = numpyro.deterministic("z", z + 0.3 * jnp.sin(z) - 0.1 * z + 0.3 * sample("noise", dist.Normal()))
            sample("y", dist.Normal(jnp.exp(z / 3), 0.2), obs=y)
            return z, None

        scan(step, 2.0, y, length=60)

    y = simulate(model, None)["y"]
    guide, params = fit(model, y, steps=200)
    assert_close(draw_moments(guide, params)["z"], nuts_moments(model, y)["z"], mean=0.07, sd=0.05)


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
