"""Chains whose prior is a factor or a whole array's distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import transforms
from scipy import stats

from benchmarks.grid import Moments, grid_posterior
from numpyro_vkf import ModelError, check
from tests import nuts
from tests.exact import gaussian_posterior
from tests.helpers import (
    KEY,
    assert_close,
    draw_moments,
    elbo,
    fit,
    moments,
    noisy_walk,
    parse,
    stream,
    unfitted,
    without_last,
)

pytestmark = pytest.mark.small

STEPS = 14


def flat(y):
    return sample("z", dist.ImproperUniform(dist.constraints.real, (), (len(y),)))


def observe(z, y):
    sample("y", dist.Normal(z, 0.4).mask(jnp.isfinite(y)), obs=y)


class Autoregression(dist.Distribution):
    """It has no sampler, and is no pytree."""

    support = dist.constraints.real_vector

    def __init__(self, scale, length):
        self.scale = scale
        super().__init__(jnp.shape(scale), (length,))

    def log_prob(self, value):
        later = dist.Normal(0.8 * value[..., :-1], jnp.expand_dims(self.scale, -1)).log_prob(value[..., 1:])
        return dist.Normal().log_prob(value[..., 0]) + later.sum(-1)


def first_differences(y):
    z = flat(y)
    factor("steps", dist.Normal(z[:-1], 0.3).log_prob(z[1:]).sum())
    observe(z, y)


def second_differences_by_hand(y):
    bends = jnp.diff(z := flat(y), 2)
    factor("bends", -0.5 * bends @ bends / 0.1**2 - len(bends) * jnp.log(0.1))
    observe(z, y)


def factor_on_a_vague_prior(y):
    z = sample("z", dist.Normal(0.0, 10.0), sample_shape=y.shape)
    factor("steps", dist.Normal(0.0, 0.3).log_prob(jnp.diff(z)))
    observe(z, y)


def differences_observed_as_zero(y):
    sample("steps", dist.Normal(jnp.diff(z := flat(y)), 0.3), obs=jnp.zeros(len(y) - 1))
    observe(z, y)


def own_distribution_in_a_plate(y):
    with plate("series", y.shape[1]):
        z = sample("z", Autoregression(0.3, len(y)))
    observe(z.T, y)


def diffusion(y):
    process = dist.EulerMaruyama(0.5 * jnp.arange(len(y)), lambda x, t: (0.4 * (1 - x), 0.3), dist.Normal())
    observe(sample("z", process), y)


def recursive_transform(y):
    noise = dist.Normal(0.1, 0.3).expand([len(y), 1]).to_event(2)
    z = sample("z", dist.TransformedDistribution(noise, transforms.RecursiveLinearTransform(0.9 * jnp.eye(1))))
    observe(z[:, 0], y)


def likelihood_as_a_factor_in_a_scan(y):
    def step(z, y):
        z = sample("z", dist.Normal(z, 0.3))
        factor("fit", dist.Normal(z, 0.4).log_prob(y))
        return z, None

    scan(step, 0.0, y)


def quadratic_form(y):
    """No element of it is a density, so it is solved at once."""
    z, change = flat(y), np.diff(np.eye(len(y)), axis=0) / 0.3
    factor("steps", -0.5 * z @ (change.T @ change @ z))
    observe(z, y)


CHAINS = [
    first_differences,
    second_differences_by_hand,
    factor_on_a_vague_prior,
    differences_observed_as_zero,
    own_distribution_in_a_plate,
    diffusion,
    recursive_transform,
    likelihood_as_a_factor_in_a_scan,
]


def data(model, steps=STEPS):
    return noisy_walk((steps, 3) if model is own_distribution_in_a_plate else steps)


def exact(model, y):
    return gaussian_posterior(model, {"z": (len(y), 1) if model is recursive_transform else y.T.shape}, y)


@pytest.mark.quick
@pytest.mark.parametrize("model", CHAINS)
def test_each_is_read_as_a_linear_gaussian_chain_of_any_length(model):
    ssm = parse(model, data(model, 2000)).ssm
    assert ssm.is_linear_gaussian and ssm.shape[0] == 2001 and ssm.shape[2] <= 3


@pytest.mark.parametrize("model", [*CHAINS, quadratic_form])
def test_draws_and_the_evidence_are_exact(model):
    y, (guide, params) = data(model), unfitted(model)
    sites, log_evidence = exact(model, y)
    assert_close(draw_moments(guide, params, y)["z"], sites["z"])
    assert elbo(guide, params, y) == pytest.approx(log_evidence, abs=0.02)


def test_a_quadratic_form_too_wide_for_quadrature():
    y, (guide, params) = noisy_walk(50), unfitted(quadratic_form)
    assert_close(draw_moments(guide, params, y)["z"], exact(quadratic_form, y)[0]["z"])


@pytest.mark.parametrize(
    "model", [second_differences_by_hand, factor_on_a_vague_prior, own_distribution_in_a_plate, recursive_transform]
)
def test_forecasts_are_exact(model):
    y, (guide, params) = without_last(data(model), 4), unfitted(model)
    ahead = guide.forecast(KEY, params, y, num_observed=STEPS - 4, sample_shape=(4000,))["y"]
    mean, sd = (x.T[-4:] if model is own_distribution_in_a_plate else x[-4:] for x in exact(model, y)[0]["z"])
    assert_close(moments(ahead), Moments(mean, np.hypot(sd, 0.4)))


def test_a_flat_vector_is_filtered_and_updated():
    y, (guide, params) = noisy_walk(STEPS), unfitted(first_differences)
    now, last = stream(guide, params, [STEPS - 2, 1, 1], y), exact(first_differences, y)[0]["z"]
    assert_close(Moments(now.mean["z"][-1], now.sd["z"][-1]), Moments(last.mean[-1], last.sd[-1]), 1e-3, 1e-3)


def heavy_tailed_steps(y):
    z = flat(y)
    factor("first", dist.Normal(0.0, 1.0).log_prob(z[0]))
    factor("steps", dist.StudentT(5.0, 0.0, 0.3).log_prob(jnp.diff(z)).sum())
    observe(z, y)


def nonlinear_diffusion(y):
    def drift_and_noise(x, _):
        return -jnp.sin(x), 0.3 * jnp.sqrt(1 + 0.2 * x**2)

    observe(sample("z", dist.EulerMaruyama(0.5 * jnp.arange(len(y)), drift_and_noise, dist.Normal())), y)


def mixture_likelihood_as_a_factor(y):
    z = sample("z", Autoregression(0.3, len(y)))
    each = dist.Normal(z[:, None], jnp.array([0.4, 0.8])).log_prob(y[:, None]) + jnp.log(jnp.array([0.8, 0.2]))
    factor("fit", jax.nn.logsumexp(each, 1).sum())


GRID = np.linspace(-5, 5, 501)
Y = noisy_walk(30)
NOISE = stats.norm(GRID, 0.4).logpdf(Y[:, None])
NONLINEAR = {  # the log density of a step, and the log likelihood
    heavy_tailed_steps: (lambda before, after: stats.t(5, before, 0.3).logpdf(after), NOISE),
    nonlinear_diffusion: (
        lambda x, after: stats.norm(x - 0.5 * np.sin(x), 0.3 * np.sqrt(0.5 + 0.1 * x**2)).logpdf(after),
        NOISE,
    ),
    mixture_likelihood_as_a_factor: (
        lambda before, after: stats.norm(0.8 * before, 0.3).logpdf(after),
        np.log(0.8 * np.exp(NOISE) + 0.2 * stats.norm(GRID, 0.8).pdf(Y[:, None])),
    ),
}


@pytest.mark.parametrize("model", NONLINEAR)
def test_other_summands_against_a_grid(model):
    log_step, log_likelihood = NONLINEAR[model]
    # The first observation goes into the grid's initial state, which these models have in place of a first step.
    first = lambda x: stats.norm.logpdf(x) + log_likelihood[0]  # noqa: E731
    exact = grid_posterior(GRID, first, log_step, log_likelihood[1:]).smoothed
    assert not parse(model, Y).ssm.is_dense
    guide, params = fit(model, Y, steps=500)
    assert_close(Moments(*(x[1:] for x in draw_moments(guide, params, Y)["z"])), exact, 0.07, 0.07)
    if model is heavy_tailed_steps:
        assert check(guide, KEY, params, model_args=(Y,), num_draws=500).ok
        with pytest.raises(ModelError, match="'z' is given as a density.*in a `scan`"):
            guide.forecast(KEY, params, Y, num_observed=25)


def test_a_walk_through_a_sigmoid_with_a_global_that_the_elbo_would_bias():
    """The counts pin down only a curved ridge. With one path for each draw, `start` is too low."""
    model, args, exact = nuts.load("thinned_counts")
    found = draw_moments(*fit(model, *args, steps=1000), *args)
    assert_close(found["start"], exact["start"], 0.2, 0.15)
    assert_close(found["detection"], exact["detection"], 0.15, 0.1)
