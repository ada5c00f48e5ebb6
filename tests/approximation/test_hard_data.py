"""Data on which a plain Laplace approximation, or float32, goes wrong. All under default settings."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

from benchmarks.grid import Moments, grid_posterior
from numpyro_vkf.reference import kalman_filter, kalman_smoother
from tests.helpers import assert_close, draw_moments, elbo, fit, noisy_walk, posterior_of, unfitted


def level_model(y, seen, step_sd):
    def step(level, inputs):
        with plate("series", y.shape[1]):
            level = sample("level", dist.Normal(level, step_sd))
            sample("y", dist.Normal(level, 1.0).mask(inputs[1]), obs=inputs[0])
        return level, None

    with plate("series", y.shape[1]):
        start = sample("start", dist.Normal(0.0, 3.0))
    scan(step, start, (y, seen))


def smoothed(guide, params, *args):
    """The guide's Gaussian over the level, without the Monte Carlo error of draws."""
    point = posterior_of(guide, params, *args).approximation().point
    return Moments(np.asarray(point.path[1:, :, -1]), np.linalg.norm(point.chols[1:, :, -1], axis=-1))


@pytest.mark.parametrize("steps", [1, 300, 100_000])
def test_linear_gaussian_at_every_noise_ratio_and_length(steps):
    step_sd = np.array([1e-4, 1e-2, 1.0, 30.0, 1e3])
    # A walk of 100,000 such steps would outgrow float32, which is refused; these data stay within 1e5 of zero.
    y = 1e5 * np.sin(noisy_walk((steps, 5), step_sd, 1.0) / 1e5)
    seen = np.random.default_rng(1).random(y.shape) < 0.8
    seen[0] = True
    system = {
        "initial_mean": 0.0,
        "initial_covariance": 9.0,
        "transition_matrix": 1.0,
        "transition_covariance": step_sd[None, :, None, None] ** 2,
        "observation_matrix": 1.0,
        "observation_covariance": 1.0,
    }
    guide, params = unfitted(level_model)
    now = guide.filter(params, y, seen, step_sd)
    results = {
        kalman_smoother: smoothed(guide, params, y, seen, step_sd),
        kalman_filter: Moments(now.mean["level"], now.sd["level"]),
    }
    for solve, found in results.items():
        exact = solve(np.where(seen, y, np.nan)[..., None], **system)
        assert np.sqrt(np.mean(((found.mean - exact.mean[..., 0]) / exact.sd[..., 0]) ** 2, 0)).max() < 0.01
        assert np.abs(found.sd / exact.sd[..., 0] - 1).max() < 0.01
    if steps == 300:
        assert elbo(guide, params, y, seen, step_sd) == pytest.approx(exact.log_likelihood.sum(), abs=0.3)


def test_a_nearly_fixed_slope_and_a_precisely_seen_sum():
    def model(x, y):
        def step(carry, inputs):
            level = sample("level", dist.Normal(carry[0] + carry[1], 1.0))
            slope = sample("slope", dist.Normal(carry[1], 1e-4))
            beta = sample("beta", dist.Normal(carry[2], 1.0))
            sample("y", dist.Normal(level + beta * inputs[0], 1e-3), obs=inputs[1])
            return jnp.stack([level, slope, beta]), None

        scan(step, sample("start", dist.Normal().expand([3]).to_event(1)), (x, y))

    x, y = np.random.default_rng(0).normal(size=100), noisy_walk(100, 1.0, 1.0)
    exact = kalman_smoother(
        y[:, None],
        initial_mean=np.zeros(3),
        initial_covariance=1.0,
        transition_matrix=[[1, 1, 0], [0, 1, 0], [0, 0, 1]],
        transition_covariance=np.diag([1.0, 1e-8, 1.0]),
        observation_matrix=np.stack([1 + 0 * x, 0 * x, x], -1)[:, None],
        observation_covariance=1e-6,
    )
    guide, params = unfitted(model)
    assert elbo(guide, params, x, y) == pytest.approx(exact.log_likelihood, abs=0.1)
    median = guide.median(params, x, y)
    for index, name in enumerate(["level", "slope", "beta"]):
        assert np.abs((median[name] - exact.mean[:, index]) / exact.sd[:, index]).max() < 0.01


def scalar_model(transition, observation):
    def model(y):
        def step(z, y):
            with plate("series", len(y)):
                z = sample("z", transition(z))
                sample("y", observation(z), obs=y)
            return z, None

        with plate("series", y.shape[1]):
            start = sample("start", dist.Normal(0.0, 2.0))
        scan(step, start, y)

    return model


def assert_matches_grid(model, y, grid, log_transition, log_likelihood, steps=0, sd=0.12, worst=3):
    guide, params = fit(model, y, steps=steps) if steps else unfitted(model)
    found = draw_moments(guide, params, y)["z"]
    for series, data in enumerate(y.T):
        exact = grid_posterior(grid, stats.norm(0, 2).logpdf, log_transition, log_likelihood(data[:, None], grid))
        assert_close(Moments(found.mean[:, series], found.sd[:, series]), exact.smoothed, 0.1, sd, worst)
    return guide, params


NOISES = {
    "laplace": (dist.Laplace, stats.laplace),
    "student": (lambda loc, scale: dist.StudentT(3.0, loc, scale), lambda loc, scale: stats.t(3, loc, scale)),
}
GRID = np.linspace(-14, 14, 1401)


@pytest.mark.parametrize("noise", NOISES)
def test_heavy_tailed_observations(noise):
    ours, theirs = NOISES[noise]
    y = noisy_walk((100, 3), 0.2, 0.0) + theirs(0, 0.5).rvs((100, 3), random_state=0)
    y[0, 0] = 0.0  # a residual of exactly zero where the search starts
    model = scalar_model(lambda z: dist.Normal(z, 0.2), lambda z: ours(z, 0.5))
    assert_matches_grid(
        model, y, GRID, lambda a, b: stats.norm(a, 0.2).logpdf(b), lambda y, z: theirs(z, 0.5).logpdf(y)
    )


@pytest.mark.parametrize("noise", NOISES)
def test_heavy_tailed_steps_and_a_level_shift(noise):
    ours, theirs = NOISES[noise]
    y = np.cumsum(theirs(0, 0.15).rvs((100, 3), random_state=1), 0) + noisy_walk((100, 3), 0.0, 0.5)
    y[50:, 1] += 6
    model = scalar_model(lambda z: ours(z, 0.15), lambda z: dist.Normal(z, 0.5))
    log_transition = lambda a, b: theirs(a, 0.15).logpdf(b)  # noqa: E731
    # Where a large step may fall on either of two days, the posterior has two modes and the guide one.
    assert_matches_grid(model, y, GRID, log_transition, lambda y, z: stats.norm(z, 0.5).logpdf(y), steps=500, worst=7)


def test_a_level_shift_when_both_noises_are_heavy_tailed():
    ours, theirs = NOISES["student"]
    y = noisy_walk((100, 3), 0.1, 0.3)
    y[50:] += np.array([4.0, 8.0, -11.0])
    model = scalar_model(lambda z: ours(z, 0.1), lambda z: ours(z, 0.3))
    log_transition = lambda a, b: theirs(a, 0.1).logpdf(b)  # noqa: E731
    assert_matches_grid(model, y, GRID, log_transition, lambda y, z: theirs(z, 0.3).logpdf(y), steps=500)


def test_poisson_rates_from_a_hundredth_to_a_million():
    rates = np.array([0.01, 0.3, 20.0])
    y = np.random.default_rng(0).poisson(rates * np.exp(noisy_walk((150, 3), 0.15, 0.0)))
    model = scalar_model(lambda z: dist.Normal(z, 0.15), lambda z: dist.Poisson(jnp.exp(z)))
    log_transition = lambda a, b: stats.norm(a, 0.15).logpdf(b)  # noqa: E731
    guide, params = assert_matches_grid(model, y, GRID, log_transition, lambda y, z: stats.poisson(np.exp(z)).logpmf(y))

    # At a million, log y is the state with variance 1 / y, to a thousandth of an sd.
    y = np.random.default_rng(1).poisson(1e6 * np.exp(noisy_walk((150, 3), 0.15, 0.0)))
    exact = kalman_smoother(
        np.log(y)[..., None],
        initial_mean=0.0,
        initial_covariance=4.0,
        transition_matrix=1.0,
        transition_covariance=0.15**2,
        observation_matrix=1.0,
        observation_covariance=1 / y[..., None, None],
    )
    assert_close(draw_moments(guide, params, y)["z"], exact)


def test_volatility_with_returns_of_exactly_zero():
    y = np.exp(noisy_walk((150, 2), 0.2, 0.0) / 2) * stats.t(5).rvs((150, 2), random_state=0)
    y[::20] = 0.0
    model = scalar_model(lambda z: dist.Normal(z, 0.2), lambda z: dist.StudentT(5.0, 0.0, jnp.exp(z / 2)))
    log_likelihood = lambda y, z: stats.t(5, 0, np.exp(z / 2)).logpdf(y)  # noqa: E731
    assert_matches_grid(model, y, GRID, lambda a, b: stats.norm(a, 0.2).logpdf(b), log_likelihood, steps=20, sd=0.03)
