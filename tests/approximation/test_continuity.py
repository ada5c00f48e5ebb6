"""A threshold is served where the model stays continuous within its posterior, and refused where it jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan

from benchmarks.grid import grid_posterior
from numpyro_vkf import ModelError
from tests.helpers import KEY, assert_close, draw_moments, fit, noisy_walk, unfitted

pytestmark = pytest.mark.small

Y = 1 + noisy_walk(20)


def model_with(link=lambda z: z, carry=lambda z: z):
    def model(y):
        def step(previous, y):
            z = sample("z", dist.Normal(previous, 0.3))
            sample("y", dist.Normal(link(z), 0.5), obs=y)
            return carry(z), None

        scan(step, sample("start", dist.Normal()), y)

    return model


@pytest.mark.parametrize(
    "link",
    [lambda z: jnp.where(z > 1, z, 0.7 * z + 0.3), lambda z: z + (z > 30), lambda z: jnp.where(z == 0, 1e-6, z)],
    ids=["a kink", "a jump far away", "no slope where the search would start"],
)
def test_a_continuous_posterior_matches_the_grid(link):
    grid = np.linspace(-6, 8, 701)
    exact = grid_posterior(
        grid,
        lambda z: np.asarray(dist.Normal().log_prob(z)),
        lambda before, after: np.asarray(dist.Normal(before, 0.3).log_prob(after)),
        np.asarray(dist.Normal(link(grid), 0.5).log_prob(Y[:, None])),
    )
    assert_close(draw_moments(*unfitted(model_with(link)), Y)["z"], exact.smoothed, mean=0.07, sd=0.08)


JUMPS = {
    "a step": (model_with(lambda z: z + 0.2 * (z > 1)), "density of site 'y'"),
    "a floor": (model_with(jnp.floor), "density of site 'y'"),
    "a stopped gradient": (model_with(jax.lax.stop_gradient), "density of site 'y'"),
    "a reset": (model_with(carry=lambda z: jnp.where(z > 1, 0.8, z)), "state that one step hands"),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_is_refused_by_the_smoother_and_the_filter(name):
    model, message = JUMPS[name]
    guide, params = unfitted(model)
    for call in (lambda: guide.sample_posterior(KEY, params, Y), lambda: guide.filter(params, Y)):
        with pytest.raises(ModelError, match=f"{message}.* jumps.*sigmoid"):
            call()


@pytest.mark.quick
def test_a_change_point_is_refused():
    def model(y):
        shift = 2.0 * (jnp.arange(len(y)) > sample("change", dist.Uniform(0, len(y))))
        sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(0.3, len(y))) + shift, 0.5), obs=y)

    with pytest.raises(ModelError, match="site 'y' jumps"):
        fit(model, Y)
