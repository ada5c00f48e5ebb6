"""Data, and values of the globals, on which no posterior can be trusted; and each remedy that the errors give."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import init_to_value

from numpyro_vkf import InferenceError, ModelError
from tests.helpers import KEY, fit, noisy_walk
from tests.refusals.table import Table, Y, observe, step, walk, with_a_gap

pytestmark = pytest.mark.small

refused = Table()
STARTS = {"init_loc_fn": init_to_value(values={"x": 0.5})}


def gaps(y, fix):
    sample("y", dist.Normal(walk(len(y)), 0.5).mask(jnp.isfinite(y) if fix else True), obs=y)


@refused(r"'y' hold NaN or infinite.*\.mask", error=ModelError)
def unmasked_gap(fix):
    return fit(gaps, with_a_gap(Y), fix)


@refused(r"'y' hold NaN or infinite.*\.mask", error=ModelError)
def infinity(fix):
    return fit(gaps, with_a_gap(Y, np.inf), fix)


@refused("masked array.*filled", error=ModelError)
def masked_array(fix):
    y = np.ma.masked_invalid(with_a_gap(Y))
    return fit(gaps, y.filled(np.nan) if fix else y, fix)


@refused(r"are a column.*y\[\.\.\., 0\]", error=ModelError)
def column(fix):
    return fit(gaps, Y if fix else Y[:, None], False)


@refused("'y' lie outside the support.*Poisson", "corrected", "masked", error=ModelError)
def negative_count(fix):
    def model(y):
        sample("y", dist.Poisson(jnp.exp(walk(len(y)))).mask(y >= 0 if fix == "masked" else True), obs=y)

    return fit(model, with_a_gap(np.ones(20), 0 if fix == "corrected" else -1))


@refused("support moves with.*'x'.*fixed bounds", error=ModelError)
def moving_edge(fix):
    def model(y):
        x = sample("x", dist.LogNormal())
        sample("y", dist.TruncatedNormal(walk(len(y)), x, low=-9.0, high=9.0 if fix else x), obs=y)

    return fit(model, Y + 2)


@refused("'y' has NaN.*nan_to_num", error=ModelError)
def nan_covariate(fix):
    def model(x, y):
        sample("y", dist.Normal((jnp.nan_to_num(x) if fix else x) * walk(len(y)), 0.5).mask(np.isfinite(x)), obs=y)

    return fit(model, with_a_gap(np.ones(20)), Y)


@refused("'y' has NaN.*init_to_value", error=ModelError)
def nan_at_the_priors_centre(fix):
    def model(y):
        observe(jnp.sqrt(sample("x", dist.Normal(-0.1, 1.0))), y)

    return fit(model, 2 + 0.1 * Y, guide_options=STARTS if fix else {})


@refused("covariance of site 'z' is not positive definite", "fewer noises", "diagonal", error=ModelError)
def singular_covariance(fix):
    def model(y):
        if fix == "fewer noises":
            z = scan(lambda z, _: (z + jnp.ones(2) * sample("noise", dist.Normal()),) * 2, jnp.zeros(2), y)[1]
        else:
            covariance = jnp.ones((2, 2)) + 0.01 * jnp.eye(2) * bool(fix)
            z = sample("z", dist.GaussianStateSpace(len(y), jnp.eye(2), covariance_matrix=covariance))
        observe(z[:, 0], y)

    return fit(model, Y)


@refused("scale of site 'steps'.*zero or negative", "merged", "floor", error=ModelError)
def scale_of_zero(fix):
    def model(gaps, step_of, y):
        observe(jnp.cumsum(sample("steps", dist.Normal(0.0, gaps)))[step_of], y)

    gaps = with_a_gap(np.ones(20), 0.01 if fix == "floor" else 0.0)
    return fit(model, *((gaps[gaps > 0], np.cumsum(gaps > 0) - 1) if fix == "merged" else (gaps, np.arange(20))), Y)


@refused("scale of site 'y'.*zero or negative.*exp", error=ModelError)
def negative_scale(fix):
    def model(y):
        x = sample("x", dist.Normal(-1.0, 0.3))
        sample("y", dist.Normal(walk(len(y)), jnp.exp(x) if fix else x), obs=y)

    return fit(model, Y)


def partly_observed(y, fix, is_masked):
    def body(z, pair):
        z, is_seen = sample("z", dist.Normal(z, 0.3)), jnp.isfinite(pair)
        shared = sample("shared", dist.Normal(0.0, 0.3)) if fix == "shared noise" else 0.0
        whole = dist.MultivariateNormal(z * jnp.ones(2), jnp.eye(2)).mask(is_seen if is_masked else True)
        sample("y", dist.Normal(z + shared, 0.5).mask(is_seen).to_event(1) if fix else whole, obs=pair)
        return z, None

    scan(body, 0.0, jnp.stack([y, y], -1).at[3, 0].set(jnp.nan))


@refused(r"'y' hold NaN in a part of a vector.*mask\(seen\).to_event\(1\)", "one by one", error=ModelError)
def vector_with_a_gap(fix):
    return fit(partly_observed, Y, fix, False)


@refused(r"'y' has a mask with an entry for each number.*shared part", "shared noise", error=ModelError)
def mask_inside_a_vector(fix):
    return fit(partly_observed, Y, fix, True)


class Tempered(dist.Distribution):
    support = dist.constraints.real

    def __init__(self, mean):
        self.mean_, self.power = mean, 0.5
        super().__init__(jnp.shape(mean))

    def log_prob(self, value):
        return self.power * dist.Normal(self.mean_).log_prob(value)


@refused("'y' loses an attribute.*pytree_aux_fields", error=ModelError)
def unlisted_attribute(fix):
    fields = {"pytree_data_fields": ("mean_",), "pytree_aux_fields": ("power",) if fix else ()}
    own = type("Own", (Tempered,), fields)
    return fit(lambda y: sample("y", own(walk(len(y))), obs=y), Y)


@refused("'y' jumps.*sigmoid", error=ModelError)
def threshold(fix):
    def model(y):
        z = walk(len(y))
        observe(z + (jax.nn.sigmoid(z / 0.5) if fix else z > 0), y)

    return fit(model, Y)


@refused("too small for float32.*Centre.*enable_x64", "centred", "float64", error=InferenceError)
def far_from_zero(fix):
    level = 0.0 if fix == "centred" else 1e6
    with jax.enable_x64(fix == "float64"):
        return fit(lambda y: scan(step, level, y), level + Y)


@refused("'push' drift.*centred form", "centred form", "float64", error=InferenceError)
def unstable_innovations(fix):
    def body(z, y):
        z = sample("z", dist.Normal(1.5 * z)) if fix == "centred form" else 1.5 * z + sample("push", dist.Normal())
        observe(z, y)
        return z, None

    with jax.enable_x64(fix == "float64"):
        return fit(lambda y: scan(body, 0.0, y), noisy_walk(60))


@refused("'y' are constant: all equal 3.5.*LogNormal", "fixed scales", "LogNormal", error=InferenceError)
def constant_data(fix):
    def model(y):
        prior = dist.LogNormal(-1.0, 0.1) if fix else dist.HalfNormal()
        step_sd, noise = (0.3 if fix == "fixed scales" else sample(name, prior) for name in ("step_sd", "noise"))
        z = sample("z", dist.GaussianRandomWalk(step_sd, len(y)))
        sample("y", dist.Normal(sample("mean", dist.Normal(0, 100)) + z, noise), obs=y)

    return fit(model, np.full(60, 3.5))


@refused("not finite at any value.*'x'.*init_to_value", error=InferenceError)
def overflow_all_over_the_prior(fix):
    def model(y):
        sample("y", dist.Poisson(jnp.exp(jnp.exp(sample("x", dist.Normal(50.0, 3.0))))), obs=y)

    return fit(model, np.full(20, 5), guide_options=STARTS if fix else {})


@refused("'x'.*several modes.*tighter priors", error=InferenceError)
def two_modes_of_a_global(fix):
    return fit(
        lambda y: observe(sample("x", dist.Normal(1.0 if fix else 0.1, 0.3 if fix else 1.0)) ** 2, y), 4 + 0.1 * Y
    )


@refused("'z'.*several modes.*tighter prior on the initial state", "tighter prior", "sign", error=InferenceError)
def two_modes_of_the_path(fix):
    def body(z, y):
        z = sample("z", dist.Normal(z, 0.05))
        observe(z**2, y)
        return z, None

    prior = {None: dist.Normal(0.0, 3.0), "tighter prior": dist.Normal(2.0, 0.5), "sign": dist.HalfNormal(3.0)}[fix]
    return fit(lambda y: scan(body, sample("z0", prior), y), 4 + 0.1 * Y)


@refused("noise scale of latent site 'level'", "global", "observations only", error=InferenceError)
def hidden_volatility(fix):
    def model(y):
        log_scale = sample("x", dist.Normal()) if fix == "global" else sample("x", dist.GaussianRandomWalk(0.5, len(y)))
        scale = 0.1 * jnp.exp(log_scale) * jnp.ones(len(y))
        scales = (0.1 + 0 * y, 10 * scale) if fix == "observations only" else (scale, 1.0)
        level = scan(lambda z, scale: (sample("level", dist.Normal(z, scale)),) * 2, 0.0, scales[0])[1]
        sample("y", dist.Normal(level, scales[1]), obs=y)

    return fit(model, noisy_walk(60, 0.1, 1.0))


@refused("too far from linear.*StudentT", error=InferenceError)
def scale_mixture(fix):
    def model(y):
        steps = sample("steps", dist.StudentT(2.0) if fix else dist.Normal(), sample_shape=y.shape)
        scales = 1.0 if fix else sample("scales", dist.HalfCauchy(), sample_shape=y.shape)
        observe(jnp.cumsum(0.3 * scales * steps), y)

    return fit(model, Y)


@refused.refusals
def test_refusals(case, error, message):
    with pytest.raises(error, match=message):
        case(None)


@refused.remedies
def test_remedies(case, fix):
    guide, params = case(fix)
    assert guide.roles and all(np.isfinite(x).all() for x in jax.tree.leaves(params))


@pytest.mark.quick
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_unmasked_gaps_in_new_data(bad):
    y, (guide, params) = with_a_gap(Y, bad), fit(gaps, Y, False)
    with pytest.raises(ModelError, match="'y' hold NaN or infinite"):
        guide.sample_posterior(KEY, params, y, False)
    with pytest.raises(Exception, match="'z'"):
        jax.block_until_ready(jax.jit(lambda y: guide.sample_posterior(KEY, params, y, False))(y))
