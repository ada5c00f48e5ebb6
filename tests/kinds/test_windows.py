"""Densities that read several steps, against the dense Gaussian of NumPyro's own log density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy.special import softmax

from benchmarks.grid import Moments
from numpyro_vkf import ModelError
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

DELAY = np.array([0.1, 0.4, 0.3, 0.2])


def walk(length):
    return sample("z", dist.GaussianRandomWalk(0.3, length))


def observe(mean, y):
    sample("y", dist.Normal(deterministic("mean", mean), 0.4).mask(jnp.isfinite(y)), obs=y)


def delayed(y):
    observe(jnp.convolve(walk(len(y)), DELAY)[: len(y)], y)


def delayed_from_earlier_steps(y):
    observe(jnp.convolve(walk(len(y) + 3), DELAY, "valid"), y)


def delayed_by_a_matrix_with_no_diagonal(y):
    observe((0.6 * np.eye(len(y), k=-2) + 0.4 * np.eye(len(y), k=-3)) @ walk(len(y)), y)


def differences(y):
    z = walk(len(y))
    observe(z + 2 * jnp.diff(z, prepend=0.0), y)


def quarterly_means(y):
    observe(walk(3 * len(y)).reshape(-1, 3).mean(1), y)


def delayed_output_of_a_panel(y):
    def step(level, _):
        with plate("series", y.shape[1]):
            level = 0.8 * level + 0.3 * sample("z", dist.Normal())
        return level, 1 + 2 * level

    output = scan(step, jnp.zeros(y.shape[1]), None, length=len(y))[1]
    observe(sum(weight * jnp.pad(output, ((lag, 0), (0, 0)))[: len(y)] for lag, weight in enumerate(DELAY)), y)


def one_component_delayed(y):
    z = sample("z", dist.GaussianStateSpace(len(y), 0.9 * jnp.eye(2), scale_tril=0.3 * jnp.eye(2)))
    observe(z[:, 0] + jnp.convolve(z[:, 1], DELAY)[: len(y)], y)


def moving_average_into_a_sum(y):
    z = sample("z", dist.Normal(0.0, 0.3), sample_shape=(len(y),))
    observe(jnp.convolve(jnp.cumsum(jnp.convolve(z, DELAY)[: len(y)]), DELAY[:2])[: len(y)], y)


STEPS = 12
CASES = {  # the shape of the latent site for n observations, and the lags that the state must hold
    delayed: (lambda n: (n,), 3),
    delayed_from_earlier_steps: (lambda n: (n + 3,), 3),
    delayed_by_a_matrix_with_no_diagonal: (lambda n: (n,), 3),
    differences: (lambda n: (n,), 1),
    quarterly_means: (lambda n: (3 * n,), 2),
    delayed_output_of_a_panel: (lambda n: (n, 2), 3),
    one_component_delayed: (lambda n: (n, 2), 3),
    moving_average_into_a_sum: (lambda n: (n,), 4),
}
each_case = pytest.mark.parametrize("model", CASES)


def data(model):
    return noisy_walk((STEPS, 2) if model is delayed_output_of_a_panel else STEPS)


def exact(model, y):
    return gaussian_posterior(model, {"z": CASES[model][0](len(y))}, y)


@pytest.mark.quick
@each_case
def test_the_state_holds_only_the_lags_that_are_read(model):
    for length in (1, 20):
        ssm = parse(model, np.concatenate([data(model)] * length)).ssm
        assert sum(sum(register.lags) for register in ssm.registers) == CASES[model][1] and ssm.is_linear_gaussian


@each_case
def test_draws_and_the_evidence_are_exact(model):
    y, (guide, params) = data(model), unfitted(model)
    (sites, log_evidence), found = exact(model, y), draw_moments(guide, params, y)
    for name in sites:
        assert_close(*(Moments(x.mean[2:], x.sd[2:]) for x in (found[name], sites[name])))  # the first may be constant
    assert elbo(guide, params, y) == pytest.approx(log_evidence, abs=2e-3)


@each_case
def test_the_filter_is_exact_and_update_continues_it(model):
    y, (guide, params) = data(model), unfitted(model)
    now = guide.filter(params, y)
    sites, log_evidence = exact(model, without_last(y, 4))
    assert_close(Moments(now.mean["mean"][7], now.sd["mean"][7]), Moments(*(x[7] for x in sites["mean"])), 1e-3, 1e-3)
    assert now.log_predictive[: -12 if model is quarterly_means else -4].sum() == pytest.approx(log_evidence, abs=2e-3)
    streamed = stream(guide, params, [8, 2, 2], y)
    for found, whole in zip(*(jax.tree.leaves(x[:4]) for x in (streamed, now))):
        np.testing.assert_allclose(found, whole, atol=2e-4)


@pytest.mark.parametrize("model", [delayed_from_earlier_steps, quarterly_means, delayed_output_of_a_panel])
def test_forecasts_are_exact(model):
    y, (guide, params) = without_last(data(model), 4), unfitted(model)
    ahead, sites = guide.forecast(KEY, params, y, num_observed=8, sample_shape=(4000,)), exact(model, y)[0]
    mean, sd = (x[8:] for x in sites["mean"])
    assert_close(moments(ahead["y"]), Moments(mean, np.hypot(sd, 0.4)))
    later = 12 if model is quarterly_means else 4
    assert_close(moments(ahead["z"]), Moments(*(x[-later:] for x in sites["z"])))


@pytest.mark.parametrize("longer", ["walk", "sum"])
def test_a_delayed_path_beside_a_shorter_one(longer):
    def model(y):
        def summed(length):
            return jnp.cumsum(sample("steps", dist.Normal(0.0, 0.2), sample_shape=(length,)))

        first, second = (walk, summed) if longer == "walk" else (summed, walk)
        observe(jnp.convolve(first(len(y) + 3), DELAY, "valid") + second(len(y)), y)

    y, (guide, params) = noisy_walk(STEPS), unfitted(model)
    shapes = {"z": STEPS + 3 * (longer == "walk"), "steps": STEPS + 3 * (longer == "sum")}
    mean, sd = gaussian_posterior(model, shapes, y)[0]["mean"]
    assert_close(draw_moments(guide, params, y)["mean"], Moments(mean, sd))
    assert stream(guide, params, [STEPS - 1, 1], y).mean["mean"][-1] == pytest.approx(mean[-1], abs=1e-4)


@pytest.mark.quick
def test_differences_from_a_start_that_is_sampled():
    def model(y):
        start = sample("start", dist.Normal())
        z = scan(lambda z, _: (sample("z", dist.Normal(z, 0.3)),) * 2, start, y)[1]
        observe(jnp.diff(jnp.append(start, z)), y)

    assert parse(model, noisy_walk(1000)).ssm.shape == (1001, 1, 3)


def test_a_window_that_reads_ahead_is_forecast_from_every_observation_but_not_updated():
    def model(y):
        observe(jnp.convolve(walk(len(y)), DELAY[:3], "same"), y)

    y, (guide, params) = without_last(noisy_walk(STEPS), 4), unfitted(model)
    ahead = guide.forecast(KEY, params, y, num_observed=8, sample_shape=(4000,))
    assert_close(moments(ahead["z"]), Moments(*(x[8:] for x in gaussian_posterior(model, {"z": STEPS}, y)[0]["z"])))
    with pytest.raises(ModelError, match="call `filter`"):
        guide.update(params, guide.filter(params, y[:8]), y[:1])


def test_update_refuses_a_lagged_covariate_and_a_history_shorter_than_the_window():
    def model(x, y):
        observe(jnp.convolve(x * walk(len(y)), DELAY)[: len(y)], y)

    x, y, (guide, params) = 1 + noisy_walk(STEPS, seed=1), noisy_walk(STEPS), unfitted(model)
    with pytest.raises(ModelError, match="changes site 'y'"):
        guide.update(params, guide.filter(params, x, y), x[:1], y[:1])
    guide, params = unfitted(delayed)
    with pytest.raises(ModelError, match="more steps than they reach back"):
        guide.update(params, guide.filter(params, y[:2]), y[:1])


def test_update_does_not_stretch_a_kernel_that_is_as_long_as_the_new_steps():
    def model(y, kernel):
        observe(jnp.convolve(walk(len(y)), kernel)[: len(y)], y)

    y, (guide, params) = noisy_walk(STEPS), unfitted(model)
    now = guide.update(params, guide.filter(params, y[:8], DELAY), y[8:], DELAY)
    np.testing.assert_allclose(now.mean["z"], guide.filter(params, y, DELAY).mean["z"][8:], atol=1e-4)


def test_a_basis_matrix_that_is_a_tracer_keeps_its_band_or_is_refused():
    def model(basis, y):
        observe(basis @ walk(basis.shape[1]), y)

    basis = np.maximum(0, 1 - np.abs(np.linspace(0.1, 6.9, 20)[:, None] - np.arange(8)))
    guide, params = fit(model, basis, y := noisy_walk(20))
    assert not parse(model, basis, y).ssm.is_dense
    draw = jax.jit(lambda basis: guide.sample_posterior(KEY, params, basis, y, sample_shape=(4000,))["z"])
    assert_close(moments(draw(basis[::-1])), gaussian_posterior(model, {"z": 8}, basis[::-1], y)[0]["z"])
    with pytest.raises(Exception, match="'z'"):
        jax.block_until_ready(draw(basis + np.roll(basis, 2, 1)))


def delayed_counts(y):
    rate = jnp.convolve(jnp.append(jnp.full(3, 20.0), 20 * jnp.exp(0.5 * walk(len(y)))), DELAY, "valid")
    sample("y", dist.Poisson(rate), obs=y)


def renewal(y):
    """What is delayed is no linear function of the path."""

    def step(carry, _):
        z = sample("z", dist.Normal(0.7 * carry[0], 0.15))
        infections = jnp.exp(z) * carry[1].mean()
        return (z, jnp.append(infections, carry[1][0])), infections

    infections = scan(step, (0.0, jnp.full(2, 20.0)), None, length=len(y))[1]
    sample("y", dist.Poisson(jnp.convolve(jnp.append(jnp.full(3, 20.0), infections), DELAY, "valid")), obs=y)


@pytest.mark.parametrize("model", [delayed_counts, renewal])
def test_delayed_counts_against_weighted_draws_from_the_prior(model):
    y, (guide, params) = np.array([22, 19, 26, 31, 27, 35, 30, 24, 28, 25]), unfitted(model)

    def from_the_prior(key):
        sites = handlers.trace(handlers.seed(model, key)).get_trace(y)
        return sites["z"]["value"], sites["y"]["fn"].log_prob(y), sites["y"]["fn"].rate

    z, log_likelihood, rate = map(np.float64, jax.jit(jax.vmap(from_the_prior))(jax.random.split(KEY, 400_000)))
    weights = softmax(np.cumsum(log_likelihood, 1), 0)  # given the counts up to each step

    def weighted(values, weights):
        return Moments(mean := np.sum(weights * values, 0), np.sqrt(np.sum(weights * (values - mean) ** 2, 0)))

    assert_close(draw_moments(guide, params, y)["z"], weighted(z, weights[:, -1:]))
    now = stream(guide, params, [8, 1, 1], y)
    assert_close(Moments(now.mean["z"], now.sd["z"]), weighted(z, weights))
    ahead, (mean, sd) = (
        guide.forecast(KEY, params, y, num_observed=7, sample_shape=(4000,)),
        weighted(rate, weights[:, 6:7]),
    )
    assert_close(moments(ahead["y"]), Moments(mean[7:], np.sqrt(mean + sd**2)[7:]), 0.05, 0.05)


def test_carry_over_with_a_learned_decay():
    def model(y):
        decay = sample("decay", dist.Uniform(0.0, 1.0))
        observe(jnp.convolve(walk(len(y)), decay ** jnp.arange(4))[: len(y)], y)

    y = np.convolve(noisy_walk(40, noise_sd=0.0), 0.6 ** np.arange(4))[:40] + 0.4 * noisy_walk(40, 0, 1, seed=1)
    grid, steps = np.linspace(0.005, 0.995, 100), np.tri(40)
    log_evidence = []
    for decay in grid:
        loading = 0.3 * sum(decay**lag * np.eye(40, k=-lag) for lag in range(4)) @ steps
        covariance = loading @ loading.T + 0.16 * np.eye(40)
        log_evidence.append(-0.5 * (y @ np.linalg.solve(covariance, y) + np.linalg.slogdet(covariance)[1]))
    weights = softmax(log_evidence)
    exact = Moments(mean := weights @ grid, np.sqrt(weights @ (grid - mean) ** 2))
    assert_close(draw_moments(*fit(model, y, steps=1000), y)["decay"], exact, 0.15, 0.1)
