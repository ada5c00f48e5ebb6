"""One new series is padded to one of a few lengths, where the model cannot tell."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import deterministic, sample
from numpyro.contrib.control_flow import scan

from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.padding import bucket
from numpyro_vkf.guide import with_params
from tests.helpers import KEY, assert_close, counting_compilations, draw_moments, local_level, noisy_walk, unfitted

pytestmark = pytest.mark.small


def level(y, change=lambda y, z: z):
    y = np.asarray(y)

    def step(z, _):
        z = sample("z", dist.Normal(z, 0.3))
        return z, z

    mean = deterministic("mean", change(jnp.asarray(y), scan(step, 0.0, None, length=len(y))[1]))
    sample("y", dist.Normal(mean, 0.5), obs=y)


@pytest.mark.quick
def test_successive_lengths_compile_once_and_get_their_own_posterior():
    (guide, params), y = unfitted(level), noisy_walk(60)
    for length in (41, 57, 12):
        with counting_compilations() as events:
            found = draw_moments(guide, params, y[:length])
        assert_close(found["z"], local_level(y[:length], 0.3, 0.5))
        assert length == 41 or not [event for event in events if "backend" in event]
    assert guide.median(params, pd.Series(y[:30]))["mean"].shape == (30,)
    assert guide.sample_posterior(KEY, params, y[:30], sample_shape=(2, 2000))["z"].shape == (2, 2000, 30)


CHANGES = {
    "a mean": lambda y, z: z + y.mean(),
    "a sum": lambda y, z: z + 0.01 * y.sum(),
    "a median": lambda y, z: z + jnp.median(y),
    "later data": lambda y, z: z + 0.1 * y[::-1],
    "time as a share": lambda y, z: z + jnp.arange(len(y)) / len(y),
    "time that is left": lambda y, z: z + 0.1 * jnp.arange(len(y))[::-1],
    "a grid in NumPy": lambda y, z: z + np.linspace(0, 1, len(y)),
    "a branch": lambda y, z: z * (1.0 if len(y) < 50 else 2.0),
    "the last value": lambda y, z: z + 0 * deterministic("last", z[-1]),
    "a total": lambda y, z: (deterministic("total", z.sum()), z)[1],
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_could_tell_is_not_padded(name):
    trained = with_params(*unfitted(level))
    plain, changed = (trained.trace(Arguments.of((noisy_walk(41), *x), {})) for x in ((), (CHANGES[name],)))
    assert trained._padded(plain, ()).ssm.shape[0] == 65 and trained._padded(changed, ()) is None


def test_buckets_are_few_and_waste_under_half():
    lengths = np.arange(64, 5000)
    buckets = np.array([bucket(int(length)) for length in lengths])
    assert len(set(buckets)) == 14 and (lengths <= buckets).all() and (buckets < 1.5 * lengths).all()
