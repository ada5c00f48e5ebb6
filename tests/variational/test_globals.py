"""Globals and the model's own params, against NUTS and exact likelihoods."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter

from benchmarks.grid import Moments, grid_posterior
from numpyro_vkf.variational.flow import GlobalPosterior
from tests import nuts
from tests.helpers import assert_close, draw_moments, elbo, fit, local_level, noisy_walk


def test_the_log_density_is_that_of_the_draws_and_its_gradient_follows_the_draw():
    random = np.random.default_rng(0)
    scale_tril, coupling = jnp.array([[2.0, 0, 0], [0.5, 0.3, 0], [0, -1, 1]]), 0.3 * random.normal(size=(2, 3, 3))
    posterior = GlobalPosterior(jnp.array([5.0, -1.0, 0]), scale_tril, 0.4 * random.normal(size=(3, 2)), coupling)

    @jax.jit
    def measure(noise):
        jacobian = jax.jacobian(posterior.transport)(noise)[0]
        expected = dist.Normal().log_prob(noise).sum() - jnp.linalg.slogdet(jacobian)[1]
        score = jax.grad(lambda loc: posterior._replace(loc=loc).draw(noise)[1])(posterior.loc)
        return posterior.draw(noise)[1], expected, score @ jacobian

    for noise in random.normal(size=(5, 3)):
        np.testing.assert_allclose(posterior.noise_of(posterior.standard(noise)[0]), noise, atol=1e-4)
        found, expected, slope = measure(noise)
        assert found == pytest.approx(float(expected), abs=1e-4)
        differences = [(measure(noise + step)[1] - measure(noise - step)[1]) / 0.01 for step in 0.005 * np.eye(3)]
        np.testing.assert_allclose(slope, differences, atol=0.01)


def test_constrained_globals_match_nuts():
    model, args, exact = nuts.load("constrained_globals")
    found = draw_moments(*fit(model, *args, steps=400), count=2000)
    for name in ("shares", "season", "z"):
        assert_close(found[name], exact[name], mean=0.1, sd=0.1)
    assert_close(*(Moments(*(x[1, 0] for x in result["correlation"])) for result in (found, exact)), mean=0.15, sd=0.15)


def test_a_moving_mean_and_a_moving_volatility_match_nuts():
    model, args, exact = nuts.load("mean_and_volatility")
    found = draw_moments(*fit(model, *args, steps=400), count=2000)
    for name in ("mean", "log_sd", "scale"):
        assert_close(found[name], exact[name], mean=0.1, sd=0.12)


def test_a_param_reaches_its_maximum_likelihood_in_raw_units():
    def model(y):
        step_sd = numpyro.param("step_sd", 1.0, constraint=constraints.positive)
        sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(step_sd, len(y))), 500.0), obs=y)

    y = noisy_walk(100, 300.0, 500.0)
    best = minimize_scalar(lambda sd: -local_level(y, sd, 500.0).log_likelihood, bounds=(1, 3000))
    guide, params = fit(model, y, steps=300)
    assert params["step_sd"] == pytest.approx(best.x, rel=0.1)
    other = params | {"step_sd": 50.0}
    assert elbo(guide, other, y) == pytest.approx(local_level(y, 50.0, 500.0).log_likelihood, abs=0.01)


def test_a_neural_transition_is_learned():
    def model(y, truth=None):
        random = np.random.default_rng(0)
        into, out = numpyro.param("into", random.normal(size=(2, 8))), numpyro.param("out", 0.1 * random.normal(size=8))

        def step(z, y):
            z = sample("z", dist.Normal(truth(z) if truth else jnp.tanh(z * into[0] + into[1]) @ out, 0.4))
            sample("y", dist.Normal(z, 0.2), obs=y)
            return z, None

        scan(step, 0.0, y, length=300)

    def truth(z):
        return 1.5 * jnp.cos(1.5 * z)

    def simulate(seed):
        return numpyro.handlers.trace(numpyro.handlers.seed(model, seed)).get_trace(None, truth)

    guide, params = fit(model, y := simulate(0)["y"]["value"], steps=200)

    def learned(z):
        return np.tanh(z[..., None] * params["into"][0] + params["into"][1]) @ params["out"]

    def log_evidence(mean):
        grid, start = np.linspace(-4, 4, 401), stats.norm(0, 0.005).logpdf
        likelihood = stats.norm(grid, 0.2).logpdf(np.asarray(y)[:, None])
        return grid_posterior(
            grid, start, lambda z, after: stats.norm(mean(z), 0.4).logpdf(after), likelihood
        ).log_evidence

    # Maximum likelihood beats the truth by a few nats, and so lies some way from it.
    assert log_evidence(learned) > log_evidence(truth) + 3.5
    z = np.linspace(-1.2, 1.5, 20)
    assert np.sqrt(np.mean((learned(z) - truth(z)) ** 2)) < 0.15
    unseen = simulate(1)
    found = draw_moments(guide, params, unseen["y"]["value"], count=500)["z"]
    assert np.std((found.mean - unseen["z"]["value"]) / found.sd) == pytest.approx(1, abs=0.15)


def test_five_hundred_globals_are_exact_on_a_linear_model():
    def model(x, y):
        coefficients = sample("coefficients", dist.Normal().expand([500]).to_event(1))
        level = sample("level", dist.GaussianRandomWalk(0.3, len(y)))
        sample("y", dist.Normal(level + x @ coefficients, 0.5), obs=y)

    x, y = np.random.default_rng(0).normal(size=(300, 500)) / 5, noisy_walk(300)
    steps = np.arange(1, 301)
    marginal = x @ x.T + 0.09 * np.minimum(steps, steps[:, None]) + 0.25 * np.eye(300)
    gain = np.linalg.solve(marginal, x).T
    exact = Moments(gain @ y, np.sqrt(1 - np.einsum("ij,ji->i", gain, x)))
    assert_close(draw_moments(*fit(model, x, y, steps=100))["coefficients"], exact, mean=0.1, sd=0.05)


def test_a_state_of_sixty_four():
    def model(y):
        z = sample("z", dist.GaussianStateSpace(len(y), jnp.eye(64), scale_tril=0.3 / 8 * jnp.eye(64)))
        sample("y", dist.Normal(z.sum(1), 0.5), obs=y)

    y = noisy_walk(20)
    assert elbo(*fit(model, y), y) == pytest.approx(local_level(y, 0.3, 0.5).log_likelihood, abs=0.01)


def test_a_mean_far_from_its_prior_is_not_mistaken_for_a_unit_root():
    def model(y):
        mean, decay = sample("mean", dist.Normal(0.0, 1000.0)), sample("decay", dist.Normal())

        def step(z, y):
            z = sample("z", dist.Normal(mean + decay * (z - mean), 1.0))
            sample("y", dist.Normal(z, 0.3), obs=y)
            return z, None

        scan(step, y[0], y)

    y = 600 + lfilter([1.0], [1.0, -0.6], np.random.default_rng(0).normal(size=200))
    params = fit(model, y)[1]
    np.testing.assert_allclose(params["auto_loc"], [0.6, 600.0], atol=0.3)
