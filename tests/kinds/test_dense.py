"""Latent sites that are solved all at once."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import softmax

from benchmarks.grid import Moments, grid_posterior
from numpyro_vkf import ModelError, check, refine, to_arviz
from tests.exact import gaussian_posterior
from tests.helpers import KEY, assert_close, draw_moments, elbo, fit, moments, noisy_walk, parse, unfitted

pytestmark = pytest.mark.small


def centred_walk(y):
    z = sample("z", dist.GaussianRandomWalk(0.3, len(y)))
    sample("y", dist.Normal(z - z.mean(), 0.4), obs=y)


def centred_scans_in_a_plate(y):
    def step(z, _):
        with plate("series", y.shape[1]):
            z = sample("z", dist.Normal(0.9 * z, 0.3))
        return z, z

    z = scan(step, jnp.zeros(y.shape[1]), None, length=len(y))[1]
    sample("y", dist.Normal(z - z.mean(0), 0.4), obs=y)


def gaussian_process(y):
    gaps = np.subtract.outer(np.arange(len(y)), np.arange(len(y)))
    z = sample("z", dist.MultivariateNormal(covariance_matrix=np.exp(-np.abs(gaps) / 5)))
    sample("y", dist.Normal(z, 0.4), obs=y)


def steps_that_sum_to_zero(y):
    steps = sample("z", dist.Normal(0.0, 0.3), sample_shape=(len(y),))
    sample("y", dist.Normal(jnp.cumsum(steps - steps.mean()), 0.4), obs=y)


def python_loop(y):
    z = jnp.zeros(2)
    for t in range(len(y)):
        z = 0.9 * z + sample(f"step_{t}", dist.Normal(jnp.zeros(2), 0.3).to_event(1))
        sample(f"y_{t}", dist.Normal(z, 0.4), obs=y[t])


@pytest.mark.parametrize(
    ("model", "shape", "path"),
    [
        (centred_walk, 100, (1, 1, 100)),
        (centred_scans_in_a_plate, (10, 3), (1, 3, 10)),
        (gaussian_process, 20, (1, 1, 20)),
        (steps_that_sum_to_zero, 20, (1, 1, 20)),
        (python_loop, (8, 2), (1, 1, 16)),
    ],
)
def test_draws_and_the_evidence_are_exact(model, shape, path):
    y, (guide, params) = noisy_walk(shape), unfitted(model)
    shapes = {f"step_{t}": 2 for t in range(8)} if model is python_loop else {"z": shape}
    (sites, log_evidence), found = gaussian_posterior(model, shapes, y), draw_moments(guide, params, y)
    assert parse(model, y).ssm.shape == path and set(guide.roles.values()) == {"path"}
    for name in sites:
        assert_close(found[name], sites[name])
    assert elbo(guide, params, y) == pytest.approx(log_evidence, abs=5e-3)
    with pytest.raises(ModelError, match="has no filter"):
        guide.filter(params, y)
    with pytest.raises(ModelError, match="no steps to go on from.*mask"):
        guide.forecast(KEY, params, y, num_observed=5)


def test_the_largest_size():
    y, (guide, params) = noisy_walk(700), unfitted(centred_walk)
    change, centring = (np.eye(700) - np.eye(700, k=-1)) / 0.3, (np.eye(700) - 1 / 700) / 0.4
    covariance = np.linalg.inv(change.T @ change + centring @ centring)
    exact = Moments(covariance @ centring @ y / 0.4, np.sqrt(np.diag(covariance)))
    assert_close(draw_moments(guide, params, y)["z"], exact)


@pytest.mark.quick
def test_a_loop_has_one_term_for_each_kind_of_site_and_numbered_coefficients_stay_global():
    def regression(y):
        columns = np.cos(np.outer(np.arange(8), np.arange(len(y))))
        sample("y", dist.Normal(sum(sample(f"b{i}", dist.Normal()) * x for i, x in enumerate(columns))), obs=y)

    assert parse(python_loop, noisy_walk((20, 2))).ssm.terms.keys() == {"step_#", "y_#"}
    assert set(parse(regression, noisy_walk(30)).roles.values()) == {"global"}


def test_sparse_counts_in_a_loop_against_a_grid_and_in_every_diagnostic():
    def model(y):
        z = [0.0]
        for t in range(len(y)):
            z.append(sample(f"z_{t}", dist.Normal(0.8 * z[-1], 1.0)))
        sample("y", dist.Poisson(jnp.exp(deterministic("z", jnp.stack(z[1:])))), obs=y)

    y, grid = np.array([0, 0, 3, 1, 0, 0, 0, 0, 7, 1]), np.linspace(-9, 5, 701)
    log_step = lambda before, after: stats.norm(0.8 * before, 1.0).logpdf(after)  # noqa: E731
    exact = grid_posterior(grid, stats.norm(0, 0.01).logpdf, log_step, stats.poisson(np.exp(grid)).logpmf(y[:, None]))
    guide, params = fit(model, y, steps=1000)
    assert_close(draw_moments(guide, params, y)["z"], exact.smoothed, 0.05, 0.06)
    report = check(guide, KEY, params, model_args=(y,))
    assert report.ok and report.log_evidence == pytest.approx(exact.log_evidence, abs=0.05)
    assert to_arviz(guide, KEY, params, model_args=(y,), num_draws=200)["log_likelihood"]["y"].shape == (1, 200, 10)
    refined = refine(guide, KEY, params, model_args=(y,))["posterior"]["z"].values
    assert_close(moments(refined.reshape(-1, 10)), exact.smoothed, 0.05, 0.04)


@pytest.mark.parametrize("is_centred", [True, False])
def test_coefficients_with_a_learned_scale_are_solved_given_it(is_centred):
    def model(x, y):
        scale = sample("scale", dist.HalfNormal())
        raw = sample("raw", dist.Normal(0.0, scale if is_centred else 1.0).expand([x.shape[1]]).to_event(1))
        sample("y", dist.Normal(deterministic("mean", x @ (raw if is_centred else scale * raw)), 0.5), obs=y)

    random = np.random.default_rng(0)
    x, grid = random.normal(size=(36, 12)), np.linspace(0.002, 2, 1000)
    y = x @ (0.3 * random.normal(size=12)) + 0.5 * random.normal(size=36)
    priors = grid[:, None, None] ** 2 * (x @ x.T)
    seen = priors[:, :30, :30] + 0.25 * np.eye(30)
    weights = softmax([stats.multivariate_normal(cov=each).logpdf(y[:30]) for each in seen] - grid**2 / 2)
    gains = np.linalg.solve(seen, priors[:, :30, 30:]).mT
    means, variances = gains @ y[:30], np.einsum("gii->gi", priors[:, 30:, 30:] - gains @ priors[:, :30, 30:])

    guide, params = fit(model, x[:30], y[:30], steps=1000)
    assert guide.roles == {"scale": "global", "raw": "series"}
    ahead = guide.forecast(KEY, params, x, y, num_observed=30, sample_shape=(4000,))
    assert_close(moments(ahead["scale"]), Moments(m := weights @ grid, np.sqrt(weights @ (grid - m) ** 2)), 0.15, 0.1)
    exact = Moments(m := weights @ means, np.sqrt(weights @ (variances + (means - m) ** 2)))
    assert_close(moments(ahead["mean"]), exact, 0.07, 0.05)
    assert ahead["y"].shape == (4000, 6) and ahead["raw"].shape == (4000, 12)


def test_per_series_sites_that_tie_the_series_become_globals():
    def model(y):
        with plate("series", y.shape[1]):
            z = sample("z", dist.GaussianRandomWalk(0.3, len(y)))
            offset = sample("offset", dist.Normal())
        sample("y", dist.Normal(z.T + offset - offset.mean(), 0.4), obs=y)

    parsed = parse(model, noisy_walk((400, 3)))
    assert parsed.roles == {"z": "path", "offset": "global"} and parsed.ssm.shape == (401, 3, 2)


def test_data_that_are_tracers():
    y, (guide, params) = noisy_walk(20), fit(centred_walk, noisy_walk(20, seed=1))
    draws = jax.jit(lambda y: guide.sample_posterior(KEY, params, y, sample_shape=(4000,)))(y)
    assert_close(moments(draws["z"]), gaussian_posterior(centred_walk, {"z": 20}, y)[0]["z"])
