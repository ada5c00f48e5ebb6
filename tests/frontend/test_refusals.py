"""What cannot be served ends in an error that names the site and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan

from numpyro_vkf import AutoVKF, InferenceError, ModelError
from tests.helpers import KEY, fit, noisy_walk

pytestmark = [pytest.mark.quick, pytest.mark.small]

Y = noisy_walk(20)


def step(z, y):
    z = sample("z", dist.Normal(z, 0.3))
    sample("y", dist.Normal(z, 0.5), obs=y)
    return z, z


def level(y):
    scan(step, 0.0, y)


def walk(length):
    return sample("z", dist.GaussianRandomWalk(0.3, length))


def no_chain(y):
    sample("y", dist.Normal(sample("mean", dist.Normal()), 1.0), obs=y)


def python_loop(y):
    z = 0.0
    for t, value in enumerate(y):
        z = sample(f"z_{t}", dist.Normal(z, 0.3))
        sample(f"y_{t}", dist.Normal(z, 0.5), obs=value)


def discrete_state(y):
    def step(state, y):
        state = sample("regime", dist.Categorical(jnp.array([[0.9, 0.1], [0.1, 0.9]])[state]))
        sample("y", dist.Normal(state, 0.5), obs=y)
        return state, None

    scan(step, 0, y)


def thresholded_state(y):
    def step(carry, y):
        z = sample("z", dist.Normal(carry[0] + carry[1], 0.3))
        sample("y", dist.Normal(z, 0.5), obs=y)
        return (z, (z > 0).astype(int)), None

    scan(step, (0.0, 0), y)


def reversed_scan(y):
    scan(step, 0.0, y, reverse=True)


def outer_scope(y):
    with handlers.scope(prefix="outer"):
        scan(step, 0.0, y)


def nested_scans(y):
    scan(lambda z, y: scan(step, z, y), 0.0, y.reshape(4, 5))


def convolution(y):
    sample("y", dist.Normal(jnp.convolve(walk(len(y)), jnp.ones(3), "same"), 0.5), obs=y)


def innovations_used_twice(y):
    steps = sample("steps", dist.Normal(), sample_shape=(len(y) + 1,))
    sample("y", dist.Normal(jnp.cumsum(steps[1:] + 0.5 * steps[:-1]), 0.5), obs=y)


def centred_path(y):
    z = walk(len(y))
    sample("y", dist.Normal(z - z.mean(), 0.5), obs=y)


def factor(y):
    numpyro.factor("fit", -((y - walk(len(y))) ** 2).sum())


def param_in_the_body(y):
    scan(lambda z, y: step(z * numpyro.param("decay", 0.9), y), 0.0, y)


def short_conditioning(y):
    with handlers.condition(data={"y": jnp.asarray(y)}):
        scan(step, 0.0, None, length=len(y) + 5)


def masked_state(y):
    def masked_step(z, inputs):
        with handlers.mask(mask=inputs[1]):
            return step(z, inputs[0])

    scan(masked_step, 0.0, (y, jnp.arange(len(y)) != 5))


def subsampled(y):
    z = walk(len(y))
    with plate("days", len(y), subsample_size=5) as days:
        sample("y", dist.Normal(z[days], 0.5), obs=jnp.asarray(y)[days])


def large_state(y):
    z = sample("z", dist.GaussianRandomWalk(jnp.ones(129), len(y)).to_event(1))
    sample("y", dist.Normal(z.sum(0), 0.5), obs=y)


def many_globals(y):
    offset = sample("offsets", dist.Normal().expand([1001]).to_event(1)).sum()
    sample("y", dist.Normal(offset + walk(len(y)), 0.5), obs=y)


def counts(y):
    sample("y", dist.Poisson(jnp.exp(walk(len(y)))), obs=y)


def nan_covariate(y):
    x = np.where(np.arange(len(y)) == 3, np.nan, 1.0)
    sample("y", dist.Normal(x * walk(len(y)), 0.5).mask(np.isfinite(x)), obs=y)


def running_maximum(y):
    sample("y", dist.Normal(jax.lax.cummax(walk(len(y))), 0.5), obs=y)


def sorted_path(y):
    sample("y", dist.Normal(jnp.sort(walk(len(y))), 0.5), obs=y)


def next_step_past_a_threshold(y):
    z = walk(len(y))
    sample("y", dist.Normal(z + jax.nn.relu(jnp.roll(z, -1) - 50), 0.5), obs=y)


def rounded_neighbour(y):
    z = walk(len(y))
    sample("y", dist.Normal(z + jnp.floor(z[::-1] / 100), 0.5), obs=y)


def latent_mask(y):
    z = walk(len(y))
    sample("y", dist.Normal(z, 0.5).mask(z > 0), obs=y)


def while_loop(y):
    def halve(z):
        return jax.lax.while_loop(lambda x: jnp.abs(x) > 1, lambda x: x / 2, z)

    scan(lambda z, y: step(halve(z), y), 0.0, y)


def singular_covariance(y):
    z = sample("z", dist.GaussianStateSpace(len(y), jnp.eye(2), covariance_matrix=jnp.ones((2, 2))))
    sample("y", dist.Normal(z[:, 0], 0.5), obs=y)


def scale_of_zero(y):
    z = jnp.cumsum(sample("steps", dist.Normal(0.0, 1.0 * (jnp.arange(len(y)) != 4))))
    sample("y", dist.Normal(z, 0.5), obs=y)


def negative_scale(y):
    sample("y", dist.Normal(walk(len(y)), -0.5), obs=y)


def vector_with_a_gap(y):
    pairs = jnp.stack([y, y], -1).at[3, 0].set(jnp.nan)
    sample("y", dist.MultivariateNormal(walk(len(y))[:, None] * jnp.ones(2), jnp.eye(2)), obs=pairs)


def mask_inside_a_vector(y):
    def masked_step(z, pair):
        z = sample("z", dist.Normal(z, 0.3))
        sample("y", dist.MultivariateNormal(z * jnp.ones(2), jnp.eye(2)).mask(jnp.isfinite(pair)), obs=pair)
        return z, None

    scan(masked_step, 0.0, jnp.stack([y, y], -1).at[3, 0].set(jnp.nan))


def masked_array(y):
    sample("y", dist.Normal(walk(len(y)), 0.5), obs=np.ma.masked_less(y, 0))


def unobserved(y):
    scan(step, 0.0, None, length=len(y))


REFUSALS = [
    (no_chain, "No latent chain.*'mean'.*scan"),
    (python_loop, "'z_0'.*Python loop.*scan"),
    (discrete_state, "'regime' is discrete.*Sum it out"),
    (thresholded_state, "'z'.*discrete.*sigmoid"),
    (reversed_scan, "'z'.*reverse=True.*Flip"),
    (outer_scope, "'outer/z'.*inside the body"),
    (nested_scans, "nests a scan.*one scan"),
    (convolution, "'y' ties together.*carry"),
    (innovations_used_twice, "'steps'.*lags in its carry"),
    (centred_path, "'y' ties together"),
    (factor, "'fit'"),
    (param_in_the_body, "'decay'.*before"),
    (short_conditioning, "'y' is conditioned on 20 values.*mask"),
    (masked_state, "'z' is masked.*observed site alone"),
    (subsampled, "'days' is subsampled.*whole series"),
    (large_state, "'z' holds 129 numbers.*limit of 128.*plate"),
    (many_globals, "1001 in 'offsets'.*limit of 1000"),
    (counts, "'y' lie outside the support.*Poisson"),
    (nan_covariate, "'y' has NaN.*nan_to_num"),
    (running_maximum, "'y' ties together.*maximum over time"),
    (sorted_path, "'y' ties together.*sort"),
    (next_step_past_a_threshold, "'y' ties together"),
    (rounded_neighbour, "'y' ties together"),
    (latent_mask, "mask.*of site 'y' depends on 'z'"),
    (while_loop, "'z' through a `while_loop`.*fixed number"),
    (singular_covariance, "covariance of site 'z' is not positive definite"),
    (scale_of_zero, "scale of site 'steps'.*zero or negative"),
    (negative_scale, "scale of site 'y'.*zero or negative"),
    (vector_with_a_gap, r"'y' hold NaN in a part of a vector.*mask\(seen\).to_event\(1\)"),
    (mask_inside_a_vector, r"'y'.*mask\(seen\).to_event\(1\)"),
    (masked_array, "masked array.*filled"),
    (unobserved, "No observed site.*'z'"),
]


@pytest.mark.parametrize(("model", "message"), REFUSALS, ids=[model.__name__ for model, _ in REFUSALS])
def test_models(model, message):
    with pytest.raises(ModelError, match=message):
        fit(model, Y)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_unmasked_gaps_in_training_and_in_new_data(bad):
    y = np.where(np.arange(20) == 7, bad, Y)
    with pytest.raises(ModelError, match=r"'y' hold NaN or infinite.*\.mask"):
        fit(level, y)
    guide, params = fit(level, Y)
    with pytest.raises(ModelError, match="'y' hold NaN or infinite"):
        guide.sample_posterior(KEY, params, y)
    with pytest.raises(Exception, match="'z'"):
        jax.block_until_ready(jax.jit(lambda y: guide.sample_posterior(KEY, params, y))(y))


def test_noise_too_small_for_float32():
    def model(y):
        scan(step, 1e6, y)

    with pytest.raises(InferenceError, match="too small for float32.*Centre.*enable_x64"):
        fit(model, 1e6 + Y)


def test_innovations_that_float32_cannot_steer():
    def model(y):
        def step(z, y):
            z = 1.5 * z + sample("push", dist.Normal())
            sample("y", dist.Normal(z, 0.5), obs=y)
            return z, None

        scan(step, 0.0, y)

    with pytest.raises(InferenceError, match="'push' drift.*centred form"):
        fit(model, noisy_walk(80))


def test_constant_data_are_named():
    def model(y):
        z = sample("z", dist.GaussianRandomWalk(sample("step_sd", dist.HalfNormal()), len(y)))
        sample("y", dist.Normal(sample("mean", dist.Normal(0, 100)) + z, sample("noise", dist.HalfNormal())), obs=y)

    with pytest.raises(InferenceError, match="'y' are constant: all equal 3.5.*LogNormal"):
        fit(model, np.full(60, 3.5))


def test_unknown_local_site():
    with pytest.raises(ModelError, match="'offset'.*not among"):
        AutoVKF(level, local_sites=["offset"]).median({}, Y)


def test_a_global_whose_support_moves_with_the_data():
    def model(y):
        sample("y", dist.Normal(walk(len(y)), sample("noise", dist.Uniform(0.0, y.std()))), obs=y)

    guide, params = fit(model, Y)
    with pytest.raises(ModelError, match="support of global site 'noise' depends on the data"):
        guide.median(params, 10 * Y)
