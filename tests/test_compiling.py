import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import optax
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO

from numpyro_vkf import AutoVKF
from tests.helpers import KEY, counting_compilations, noisy_walk

pytestmark = pytest.mark.small


def model(y):
    step_sd = sample("step_sd", dist.LogNormal(-1.0, 1.0))

    def step(previous, y):
        with plate("series", len(y)):
            z = sample("z", dist.Normal(previous, step_sd))
            sample("y", dist.Normal(z, 0.5), obs=y)
        return z, None

    scan(step, jnp.zeros(y.shape[1]), y)


def test_new_data_of_the_same_shape_compile_nothing_and_larger_data_no_more_code():
    svi = SVI(model, guide := AutoVKF(model), optax.adam(0.01), Trace_ELBO())
    params = svi.get_params(state := svi.init(KEY, noisy_walk((30, 20))))
    for seed in (1, 2):
        with counting_compilations() as events:
            guide.sample_posterior(KEY, params, y := noisy_walk((30, 20), seed=seed), sample_shape=(10,))
            guide.filter(params, y)
    assert not [event for event in events if "backend" in event]

    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(30, 20), (30_000, 20), (30, 20_000)])
    small, *large = (jax.jit(svi.update).lower(state, y).as_text().count("\n") for y in shapes)
    assert max(large) < 1.02 * small
