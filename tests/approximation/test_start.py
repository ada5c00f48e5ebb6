"""Where the globals start: far from their priors' centres, and with the linear ones integrated out."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.infer.reparam import LocScaleReparam
from scipy.special import softmax
from scipy.stats import halfnorm, norm

from benchmarks.grid import Moments, grid_posterior
from numpyro_vkf.frontend.linear_globals import globals_to_integrate
from numpyro_vkf.variational.flow import GlobalPosterior
from tests.helpers import assert_close, draw_moments, fit, noisy_walk, parse


def walk_covariance(steps):
    return 1.0 + np.minimum.outer(np.arange(steps), np.arange(steps))


def on_a_grid(log_joint, *grids):
    """The moments of exp(x) for each coordinate x of a grid."""
    points = np.stack(np.meshgrid(*grids), -1).reshape(-1, len(grids))
    weights, values = softmax([log_joint(*point) for point in points]), np.exp(points)
    mean = weights @ values
    return [Moments(*pair) for pair in zip(mean, np.sqrt(weights @ (values - mean) ** 2))]


def gaussian_log_density(y, covariance):
    return -0.5 * (y @ np.linalg.solve(covariance, y) + np.linalg.slogdet(covariance)[1])


@pytest.mark.parametrize("learns_centring", [False, True])
def test_priors_that_are_centred_in_a_false_mode(learns_centring):
    def model(y):
        drift, noise = sample("drift", dist.LogNormal(-25.0, 6.0)), sample("noise", dist.LogNormal(-8.0, 4.0))
        centring = LocScaleReparam(sample("degree", dist.Uniform()) if learns_centring else 0.0)
        with plate("time", len(y)), handlers.reparam(config={"steps": centring}):
            steps = sample("steps", dist.Normal(0.0, drift))
        sample("y", dist.Normal(jnp.cumsum(steps), noise), obs=y)

    def log_joint(drift, noise):
        covariance = np.exp(2 * drift) * walk_covariance(100) + np.exp(2 * noise) * np.eye(100)
        return gaussian_log_density(y, covariance) + norm.logpdf(drift, -25, 6) + norm.logpdf(noise, -8, 4)

    y = noisy_walk(100, 0.03, 0.05)
    found = draw_moments(*fit(model, y, steps=500), count=2000)
    for name, exact in zip(
        ["drift", "noise"], on_a_grid(log_joint, np.linspace(-5.5, -2, 30), np.linspace(-4, -2, 30))
    ):
        assert_close(found[name], exact, mean=0.12, sd=0.1)


def test_a_start_where_the_model_overflows_is_left_for_another():
    def model(y):
        noise = sample("noise", dist.LogNormal(-60.0, 30.0))
        sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(0.3, len(y))), noise), obs=y)

    def log_joint(noise):
        covariance = 0.09 * walk_covariance(60) + np.exp(2 * noise) * np.eye(60)
        return gaussian_log_density(y, covariance) + norm.logpdf(noise, -60, 30)

    y = noisy_walk(60)
    (exact,) = on_a_grid(log_joint, np.linspace(-2, 1, 100))
    assert_close(draw_moments(*fit(model, y, steps=300), count=2000)["noise"], exact, mean=0.1, sd=0.1)


@pytest.mark.parametrize("counts", [np.r_[np.full(20, 4), np.zeros(80)], np.isin(np.arange(100), [20, 70])])
def test_counts_with_long_runs_of_zeros(counts):
    def model(y):
        z = sample("z", dist.GaussianRandomWalk(sample("drift", dist.HalfNormal(1.0)), len(y)))
        sample("y", dist.Poisson(jnp.exp(z)), obs=y)

    def log_joint(log_drift):
        grid, drift = np.linspace(-60, 8, 700), np.exp(log_drift)
        densities = lambda z: norm.logpdf(z, 0, 0.05), lambda before, after: norm.logpdf(after, before, drift)
        evidence = grid_posterior(grid, *densities, counts[:, None] * grid - np.exp(grid)).log_evidence
        return evidence + halfnorm.logpdf(drift) + log_drift

    (exact,) = on_a_grid(log_joint, np.linspace(-2, 1.4, 25))
    found = draw_moments(*fit(model, counts.astype(int), steps=1000), count=2000)
    assert_close(found["drift"], exact, mean=0.2, sd=0.2)


def effects_model(group, y, is_centred=False):
    noise, spread = sample("noise", dist.HalfNormal()), sample("spread", dist.HalfNormal())
    raw = sample("raw", dist.Normal(0.0, spread if is_centred else 1.0).expand([group.max() + 1]))
    effects = deterministic("effects", raw if is_centred else spread * raw)
    sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(0.05, len(y))) + effects[group], noise), obs=y)


@pytest.mark.parametrize(("groups", "noise", "is_centred"), [(6, 0.05, False), (60, 0.5, False), (60, 0.5, True)])
def test_group_effects_that_are_few_and_well_known_or_many(groups, noise, is_centred):
    group = np.arange(120) % groups
    y = noisy_walk(120, 0.05, noise) + np.random.default_rng(1).normal(size=groups)[group]

    def log_joint(noise, spread):
        covariance = 0.05**2 * walk_covariance(120) + np.exp(2 * spread) * (group[:, None] == group)
        log_prior = halfnorm.logpdf(np.exp([noise, spread])).sum() + noise + spread
        return gaussian_log_density(y, covariance + np.exp(2 * noise) * np.eye(120)) + log_prior

    exact = on_a_grid(log_joint, np.log(noise) + np.linspace(-0.8, 0.6, 25), np.linspace(-1.5, 1.2, 45))
    found = draw_moments(*fit(effects_model, group, y, is_centred, steps=600), count=2000)
    for name, moments in zip(["noise", "spread"], exact):
        assert_close(found[name], moments, mean=0.2, sd=0.15)


@pytest.mark.quick
def test_only_many_linear_globals_or_a_funnel_are_integrated_out():
    def regression(x, y):
        gain, shift = sample("gain", dist.Normal()), sample("shift", dist.Normal())
        mean = shift + x @ sample("slopes", dist.Normal().expand([x.shape[1]]))
        z = sample("z", dist.GaussianRandomWalk(0.1, len(y)))
        sample("y", dist.Normal(mean + gain * z, jnp.exp(sample("log_noise", dist.Normal()))), obs=y)

    y = np.ones(100)
    assert globals_to_integrate(parse(regression, np.ones((100, 3)), y)) == []
    assert globals_to_integrate(parse(regression, np.ones((100, 30)), y)) == ["slopes", "shift"]
    for is_centred in (False, True):
        assert globals_to_integrate(parse(effects_model, np.arange(100) % 3, y, is_centred)) == ["raw"]


@pytest.mark.quick
def test_the_funnel_has_the_density_that_it_reports_and_an_inverse():
    funnel = np.array([[2.0, 0, -1, 0], [0, 0, 0, 0], [-1, 0, 0.5, 0]])
    flow = GlobalPosterior.gaussian(np.zeros(3), np.tril(np.full((3, 3), 0.4)), funnel)
    noise = np.array([0.3, -1.2, 0.8])
    jacobian, log_density = jax.jit(jax.jacfwd(flow.transport, has_aux=True))(noise)
    assert log_density == pytest.approx(norm.logpdf(noise).sum() - np.linalg.slogdet(jacobian)[1], abs=1e-4)
    np.testing.assert_allclose(flow.without_funnel(flow.transport(noise)[0]), flow.scale_tril @ noise, atol=1e-5)
