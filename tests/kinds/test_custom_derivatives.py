"""`odeint`, `custom_vjp` and `jax.checkpoint` in a step give the posterior of the same model written plainly."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro import deterministic, sample
from numpyro.contrib.control_flow import scan

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF
from numpyro_vkf.reference import kalman_filter, kalman_smoother
from tests.exact import over_a_grid
from tests.helpers import KEY, assert_close, draw_moments, fit, moments, noisy_walk, unfitted, untrained

pytestmark = pytest.mark.small

Y = noisy_walk(15)


@jax.custom_vjp
def decayed(z, rate):
    return z * jnp.exp(-rate)


decayed.defvjp(
    lambda z, rate: (decayed(z, rate), (z, rate)),
    lambda saved, g: (g * jnp.exp(-saved[1]), -jnp.sum(g * decayed(*saved))),
)


def solved(z, rate):
    return odeint(lambda z, _, rate: -rate * z, z, jnp.array([0.0, 1.0]), rate, rtol=1e-6, atol=1e-6)[1]


def chain(move, rate=0.2):
    def model(y):
        own = sample("rate", dist.LogNormal(-1.0, 0.5)) if rate is None else rate

        def step(z, y):
            z = sample("z", dist.Normal(move(z, own), 0.3))
            sample("y", dist.Normal(z, 0.5), obs=y)
            return z, None

        scan(step, 1.0, y)

    return model


def exact(solve, rate=0.2, observation=1.0):
    system = {"initial_mean": 1.0, "initial_covariance": 0.0, "transition_covariance": 0.09}
    return solve(
        Y[:, None],
        transition_matrix=np.exp(-rate),
        observation_matrix=observation,
        observation_covariance=0.25,
        **system,
    )


@pytest.mark.parametrize(
    "move", [solved, decayed, jax.checkpoint(lambda z, rate: z * jnp.exp(-rate))], ids=["odeint", "vjp", "checkpoint"]
)
def test_in_the_transition(move):
    guide, params = unfitted(chain(move))
    assert_close(draw_moments(guide, params, Y)["z"], exact(kalman_smoother))
    now = guide.filter(params, Y)
    assert_close(Moments(now.mean["z"], now.sd["z"]), exact(kalman_filter), 2e-3, 2e-3)


def test_on_a_whole_path_and_around_a_whole_step():
    def model(y):
        steps = sample("steps", dist.Normal(0.0, 0.3), sample_shape=(len(y),))
        z = jax.lax.scan(jax.checkpoint(lambda z, step: (z := np.exp(-0.2) * z + step, z)), 1.0, steps)[1]
        sample("y", dist.Normal(decayed(deterministic("z", z), 0.5), 0.5), obs=y)

    assert_close(draw_moments(*unfitted(model), Y)["z"], exact(kalman_smoother, observation=np.exp(-0.5)))


def test_a_solver_that_is_mapped_over_the_steps():
    def model(y):
        z = scan(lambda z, _: (sample("z", dist.Normal(np.exp(-0.2) * z, 0.3)),) * 2, 1.0, y)[1]
        sample("y", dist.Normal(jax.vmap(solved, (0, None))(z, 0.5), 0.5), obs=y)

    now = (guide := AutoVKF(model)).filter(untrained(guide), Y)
    assert_close(Moments(now.mean["z"], now.sd["z"]), exact(kalman_filter, observation=np.exp(-0.5)), 2e-3, 2e-3)


def test_a_global_inside_the_function():
    grid = np.linspace(0.01, 3, 300)
    log_joint = [exact(kalman_filter, x).log_likelihood + dist.LogNormal(-1.0, 0.5).log_prob(x) for x in grid]
    weights = jax.nn.softmax(np.array(log_joint))
    found = draw_moments(*fit(chain(decayed, None), Y, steps=500), Y)["rate"]
    assert_close(found, Moments(mean := weights @ grid, np.sqrt(weights @ (grid - mean) ** 2)), 0.12, 0.1)


def test_an_ode_with_an_unknown_rate_and_no_chain():
    def model(times, y):
        rate = sample("rate", dist.LogNormal(-1.0, 0.5))
        sample("y", dist.Normal(odeint(lambda z, _: -rate * z, 3.0, times, rtol=1e-6, atol=1e-6), 0.3), obs=y)

    times = np.linspace(0, 6, 16)
    y = 3 * np.exp(-0.4 * times) + noisy_walk(16, 0.0, 0.3)
    guide, params = fit(model, times[:12], y[:12], steps=500)
    ahead = guide.forecast(KEY, params, times, y, num_observed=12, sample_shape=(4000,))
    assert_close(
        moments(ahead["rate"]), over_a_grid(model, "rate", np.linspace(0.1, 1, 200), times[:12], y[:12]), 0.1, 0.1
    )
    noise = ahead["y"] - 3 * np.exp(-ahead["rate"][:, None] * times[12:])
    assert_close(moments(noise), Moments(np.zeros(4), np.full(4, 0.3)))
