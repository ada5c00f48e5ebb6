"""Models that are invalid or too large, and each remedy that their errors give."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import cond, scan

from numpyro_vkf import ModelError
from tests.helpers import fit, noisy_walk
from tests.refusals.table import Table, Y, observe, step, walk

pytestmark = [pytest.mark.small, pytest.mark.filterwarnings("ignore:Currently, SVI")]

refused, MOVES = Table(), jnp.array([[0.9, 0.1], [0.1, 0.9]])


@refused("'z'.*reverse=True.*Flip")
def reversed_scan(y, fix):
    scan(step, 0.0, y[::-1] if fix else y, reverse=not fix)


@refused("'outer/z'.*inside the body")
def outer_scope(y, fix):
    if fix:
        return scan(handlers.scope(step, "outer"), 0.0, y)
    with handlers.scope(prefix="outer"):
        scan(step, 0.0, y)


@refused("nests a scan.*one scan", "to_event", "plate", "lax.scan")
def nested_scans(y, fix):
    def outer(z, y):
        if fix == "plate":
            with plate("inner", 5):
                return step(z, y)
        steps = sample("steps", dist.Normal(jnp.zeros(5), 0.3).to_event(1))
        path = z[-1] + (jax.lax.scan(lambda z, x: (z + x, z + x), 0.0, steps)[1] if fix == "lax.scan" else steps)
        observe(path, y)
        return path, None

    scan(outer if fix else lambda z, y: scan(step, z, y), jnp.zeros(5) if fix else 0.0, y.reshape(4, 5))


@refused("'z' is inside NumPyro's `cond`.*jnp.where")
def latent_site_in_a_cond(y, fix):
    def body(z, y):
        branches = (lambda z, scale=scale: sample("z", dist.Normal(z, scale)) for scale in (0.3, 0.6))
        z = sample("z", dist.Normal(z, jnp.where(y > 0, 0.3, 0.6))) if fix else cond(y > 0, *branches, z)
        cond(y > 0, lambda y: observe(z, y), lambda y: observe(z - 1, y), y)
        return z, None

    scan(body, 0.0, y)


@refused("'decay'.*before")
def param_in_the_body(y, fix):
    decay = numpyro.param("decay", 0.9) if fix else None
    scan(lambda z, y: step(z * (decay if fix else numpyro.param("decay", 0.9)), y), 0.0, y)


@refused("'y' is conditioned on 20 values.*mask", "observed steps", "pad and mask")
def short_conditioning(y, fix):
    def body(z, is_seen):
        z = sample("z", dist.Normal(z, 0.3))
        sample("y", dist.Normal(z, 0.5).mask(is_seen))
        return z, None

    with handlers.condition(data={"y": jnp.pad(y, (0, 5 * (fix == "pad and mask")))}):
        scan(body, 0.0, jnp.arange(20 if fix == "observed steps" else 25) < 20)


@refused("'z' is masked.*observed site alone", "observed site", "flat prior")
def masked_state(y, fix):
    def body(z, inputs):
        z = sample("z", dist.Normal(z, 0.3).mask({None: inputs[1], "flat prior": False}.get(fix, True)))
        sample("y", dist.Normal(z, 0.5).mask(inputs[1] | (fix == "flat prior")), obs=inputs[0])
        return z, None

    scan(body, 0.0, (y, jnp.arange(len(y)) != 5))


@refused("'days' is subsampled.*whole series")
def subsampled_steps(y, fix):
    z = walk(len(y))
    with plate("days", len(y), subsample_size=None if fix else 5) as days:
        observe(z[days], jnp.asarray(y)[days])


@refused("'z' is not scaled as a minibatch needs.*handlers.scale")
def partly_scaled(y, fix):
    with handlers.scale(scale=2.0):
        level = walk(len(y), "level")
        z = walk(len(y)) if fix else None
    observe(level + (z if fix else walk(len(y))), y)


@refused("'z' is scaled by an array.*plain number")
def scaled_by_an_array(y, fix):
    with handlers.scale(scale=2.0 if fix else jnp.array(2.0)):
        observe(walk(len(y)), y)


@refused("'y' lies outside the subsampled plate.*Move it in")
def outside_the_minibatch(y, fix):
    with plate("series", 10, subsample_size=2):
        z = walk(len(y))
        if fix:
            sample("y", dist.Normal(z, 0.5).to_event(1), obs=jnp.stack([y, y]))
    if not fix:
        observe(z, jnp.stack([y, y]))


@refused("Two sites are named 'z'")
def same_name(y, fix):
    observe(walk(len(y)) + walk(len(y), "other" if fix else "z"), y)


@refused("scans over no steps")
def no_steps(y, fix):
    scan(step, 0.0, y[: 1 if fix else 0])


@refused("No observed site.*'z'.*Pass the observations")
def unobserved(y, fix):
    scan(step, 0.0, y if fix else None, length=len(y))


@refused("'z'.*discrete.*sigmoid")
def thresholded_state(y, fix):
    def body(carry, y):
        z, _ = step(carry[0] + 0.1 * carry[1], y)
        return (z, jax.nn.sigmoid(z) if fix else (z > 0).astype(int)), None

    scan(body, (0.0, 0.0 if fix else 0), y)


@refused("mask.*of site 'y' depends on 'z'.*sigmoid")
def latent_mask(y, fix):
    z = walk(len(y))
    sample("y", dist.Normal(z, 2 - jax.nn.sigmoid(z)) if fix else dist.Normal(z, 0.5).mask(z > 0), obs=y)


@refused("'z' through a `while_loop`.*fixed number", "scan", "fori_loop")
def while_loop(y, fix):
    halve = {
        None: lambda z: jax.lax.while_loop(lambda x: jnp.abs(x) > 1, lambda x: x / 2, z),
        "scan": lambda z: jax.lax.scan(lambda x, _: (x / 2, None), z, length=2)[0],
        "fori_loop": lambda z: jax.lax.fori_loop(0, 2, lambda _, x: x / 2, z),
    }[fix]
    scan(lambda z, y: step(halve(z), y), 0.0, y)


@refused("'z' through a `pure_callback`.*custom_jvp", "in JAX", "custom_jvp")
def callback(y, fix):
    def halve(z):
        return jax.pure_callback(lambda x: x / 2, z, z, vmap_method="expand_dims")

    with_derivative = jax.custom_jvp(halve)
    with_derivative.defjvp(lambda z, dz: (with_derivative(*z), dz[0] / 2))
    observe({None: halve, "in JAX": lambda z: z / 2, "custom_jvp": with_derivative}[fix](walk(len(y))), y)


@refused("'z' holds 129 numbers.*limit of 128.*plate")
def large_state(y, fix):
    with plate("series", 129) if fix else handlers.mask():
        z = sample("z", dist.GaussianRandomWalk(jnp.ones(129), len(y)).to_event(0 if fix else 1))
    observe(z, jnp.tile(y, (129, 1)))


@refused("'profile' hold 257 numbers.*limit of 256.*Fourier")
def long_profile(y, fix):
    basis = np.cos(np.outer(np.arange(4 if fix else 257), np.arange(len(y))))
    with plate("series", 2):
        mean = walk(len(y)) + sample("profile", dist.Normal().expand([len(basis)]).to_event(1)) @ basis
        sample("y", dist.Normal(mean, 0.5).to_event(1), obs=jnp.tile(y, (2, 1)))


@refused("1001 in 'offsets'.*limit of 1000", "param", "scan")
def many_globals(y, fix):
    if fix == "scan":
        return scan(step, 0.0, np.resize(y, 1001))
    offsets = numpyro.param("x", jnp.zeros(1001)) if fix else sample("offsets", dist.Normal(), sample_shape=(1001,))
    observe(offsets.mean() + walk(len(y)), y)


@refused("hold 17 numbers a series.*Share")
def many_scales_of_each_series(y, fix):
    shared = sample("shared", dist.LogNormal(0.0, 0.1), sample_shape=(16,)) if fix else None
    with plate("series", 2):
        z, own = walk(len(y)), sample("own", dist.LogNormal(0.0, 0.1).expand([1 if fix else 17]).to_event(1))
    sample("y", dist.Normal(z, own.mean(1, keepdims=True) * (shared.mean() if fix else 1)), obs=jnp.stack([y, y]))


@refused("'y' ties together.*701 latent numbers.*limit of 700", "running value", "start at zero")
def long_centred_walk(y, fix):
    def body(carry, y):
        z = sample("z", dist.Normal(carry[0], 0.3))
        observe(z - carry[1], y)
        return (z, 0.99 * carry[1] + 0.01 * z), None

    y = np.resize(y, 701)
    if fix == "running value":
        return scan(body, (0.0, 0.0), y)
    z = walk(len(y))
    observe(z if fix else z - z.mean(), y)


@refused("'z' ties together.*covariance.*random walk in place")
def long_gaussian_process(y, fix):
    y = np.resize(y, 701)
    observe(walk(len(y)) if fix else sample("z", dist.MultivariateNormal(covariance_matrix=1 + np.eye(701))), y)


@refused("'z_.*Python loop.*limit of 700.*scan")
def long_python_loop(y, fix):
    if fix:
        return scan(step, 0.0, np.resize(y, 5000))
    z = 0.0
    for t in range(5000):
        z = sample(f"z_{t}", dist.Normal(z, 0.3))
    observe(z, y)


@refused("'count' is discrete, and has no fixed, finite set", "categorical", "continuous", "observed")
def unbounded_count(y, fix):
    prior = {"categorical": dist.Categorical(jnp.ones(4) / 4), "continuous": dist.Gamma(2.0)}.get(
        fix, dist.Poisson(2.0)
    )
    observe(sample("count", prior, obs=2 if fix == "observed" else None) + sample("mean", dist.Normal()), y)


@refused("both the discrete site 'regime' and the continuous state 'z'", "sigmoid", "mixture")
def regimes_and_a_state(y, fix):
    def body(carry, y):
        z = sample("z", dist.Normal(carry[0], 0.3))
        if fix == "mixture":
            noises = dist.Normal(z, jnp.array([0.5, 1.0]))
            sample("y", dist.MixtureSameFamily(dist.Categorical(MOVES[0]), noises), obs=y)
            return (z, 0.0), None
        regime = sample("regime", dist.Normal(0.9 * carry[1], 0.5) if fix else dist.Categorical(MOVES[carry[1]]))
        sample("y", dist.Normal(z, 0.5 + 0.5 * (jax.nn.sigmoid(regime) if fix else regime)), obs=y)
        return (z, regime), None

    scan(body, (0.0, 0.0 if fix else 0), y)


@refused("both the discrete site 'at' and the continuous state 'steps'", "sigmoid")
def changepoint_and_innovations(y, fix):
    at = sample("at", dist.Uniform(0, 19) if fix else dist.DiscreteUniform(0, 19))
    is_later = jax.nn.sigmoid(np.arange(len(y)) - at) if fix else np.arange(len(y)) > at
    observe(jnp.cumsum(sample("steps", dist.Normal(0.0, 0.3), sample_shape=y.shape)) + is_later, y)


@refused(r"'steps' has a part that curves upwards.*mask\(False\)")
def subtracted_prior(y, fix):
    z = sample("z", dist.Normal().expand(y.shape).mask(not fix))
    cancelled = 0.0 if fix else dist.Normal().log_prob(z).sum()
    numpyro.factor("steps", dist.Normal(0.0, 0.3).log_prob(jnp.diff(z)).sum() - cancelled)
    observe(z, y)


@refused("remembers.*'regime'.*from the observations")
def regimes_with_a_long_memory(y, fix):
    def body(carry, y):
        regime = sample("regime", dist.Categorical(MOVES[carry[0]]))
        smoothed = 0.5 * carry[1] + 0.5 * (y if fix else regime)
        observe(smoothed + regime, y)
        return (regime, smoothed), None

    scan(body, (0, 0.0), y)


@refused("remembers.*'regime'.*sample the regime itself")
def changes_of_regime(y, fix):
    def body(previous, y):
        drawn = sample("regime", dist.Categorical(MOVES[previous if fix else 0]))
        regime = drawn if fix else (previous + drawn) % 2
        observe(regime, y)
        return regime, None

    scan(body, 0, y)


@refused(r"2\^26 combinations, over the limit of 4096.*plate")
def many_chains(y, fix):
    def body(previous, y):
        with plate("series", 13) if fix else handlers.mask():
            regime = sample("regime", dist.Categorical(MOVES[previous]).to_event(0 if fix else 1))
        observe(regime, y * jnp.ones(13))
        return regime, None

    scan(body, jnp.zeros(13, int), y)


@refused("scans of different lengths.*one scan")
def two_scans_of_regimes(y, fix):
    def body(names):
        return lambda _, __: (None, sum(sample(name, dist.Bernoulli(0.5)) for name in names))

    if fix:
        return observe(scan(body("ab"), None, y)[1], y)
    observe(scan(body("a"), None, y)[1] + scan(body("b"), None, y[:5])[1][0], y)


@refused("'extra' is ragged.*Pad it")
def ragged_site_of_a_series(y, fix):
    with plate("series", 2):
        z, scale = walk(len(y)), sample("scale", dist.LogNormal(0.0, 0.3))
    observe(scale[:, None] * z, jnp.stack([y, y]))
    if fix:
        sample("extra", dist.Normal(0.0, scale[:, None]).mask(np.tri(2, dtype=bool)), obs=jnp.ones((2, 2)))
    else:
        sample("extra", dist.Normal(0.0, scale[np.array([0, 1, 1])]), obs=jnp.ones(3))


@pytest.mark.quick
@refused.refusals
def test_refusals(case, error, message):
    with pytest.raises(ModelError, match=message):
        fit(case, Y, None)


@refused.remedies
def test_remedies(case, fix):
    guide, params = fit(case, Y, fix)
    assert guide.roles and all(np.isfinite(x).all() for x in jax.tree.leaves(params))


@pytest.mark.quick
def test_local_sites_that_cannot_be_local():
    def model(y):
        offset = sample("offset", dist.Normal())
        with plate("series", y.shape[0]):
            observe(offset + walk(y.shape[1]).T, y.T)

    def regimes(y):
        offset = sample("offset", dist.Normal())
        scan(lambda _, y: (None, observe(offset + sample("regime", dist.Bernoulli(0.5)), y)), None, y)

    y = noisy_walk((2, 5))
    for case, data, name, message in [
        (model, y, "other", "not among"),
        (model, y, "offset", "not in the series' plate"),
        (regimes, y[0], "offset", "beside regimes.*Leave it out"),
    ]:
        with pytest.raises(ModelError, match=message):
            fit(case, data, guide_options={"local_sites": [name]})
