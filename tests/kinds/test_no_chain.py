"""Models in which every latent site is a global."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, factor, handlers, sample
from numpyro.contrib.control_flow import cond, scan
from scipy import stats

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF, ModelError, check, refine, to_arviz
from tests.exact import over_a_grid
from tests.helpers import KEY, assert_close, draw_moments, fit, moments, noisy_walk, parse, stream

pytestmark = pytest.mark.small


def smoothing(y):
    alpha = sample("alpha", dist.Beta(2.0, 2.0))

    def step(level, value):
        value = sample("y", dist.Normal(level, 0.6), obs=value)
        level = deterministic("level", level + alpha * (value - level))
        return level, None

    scan(step, 0.0, y)


@pytest.mark.xdist_group("smoothing")
class TestExponentialSmoothing:
    y = noisy_walk(60)
    exact = staticmethod(lambda y: over_a_grid(smoothing, "alpha", np.linspace(0.002, 0.998, 500), y))

    @pytest.fixture(scope="class")
    def fitted(self):
        return fit(smoothing, self.y, steps=1000)

    def test_draws_and_refined_draws(self, fitted):
        guide, params = fitted
        assert guide.roles == {"alpha": "global"}
        assert_close(draw_moments(guide, params, self.y)["alpha"], self.exact(self.y), 0.1, 0.07)
        refined = refine(guide, KEY, params, model_args=(self.y,))["posterior"]
        assert refined["level"].dims == ("chain", "draw", "time")
        assert_close(moments(refined["alpha"].values.ravel()), self.exact(self.y), 0.07, 0.05)

    def test_check_passes_the_fit_and_fails_other_data(self, fitted):
        guide, params = fitted
        report = check(guide, KEY, params, model_args=(self.y,))
        assert report.ok and stats.kstest(report.prediction_ranks["y"], "uniform").pvalue > 0.01
        assert "miscalibrated" in check(guide, KEY, params, model_args=(5 * self.y,)).problems[0]
        assert to_arviz(guide, KEY, params, model_args=(self.y,))["log_likelihood"]["y"].dims[-1] == "time"

    def test_the_forecast_goes_on_from_the_last_level(self, fitted):
        guide, params = fitted
        ahead = guide.forecast(KEY, params, np.append(self.y, [np.nan] * 5), num_observed=60, sample_shape=(4000,))
        alpha, level = np.float64(ahead["alpha"])[:, None], 0.0
        for value in self.y:
            level += alpha * (value - level)
        standard = (ahead["y"] - level) / (0.6 * np.sqrt(1 + alpha**2 * np.arange(5)))
        assert_close(moments(standard), Moments(np.zeros(5), np.ones(5)))

    def test_update_hands_the_level_on(self, fitted):
        whole, streamed = fitted[0].filter(fitted[1], self.y), stream(*fitted, [58, 1, 1], self.y)
        np.testing.assert_allclose(streamed.mean["level"], whole.mean["level"], atol=1e-5)
        np.testing.assert_allclose(streamed.log_predictive, whole.log_predictive, atol=1e-5)
        assert_close(Moments(whole.mean["level"], whole.sd["level"]), draw_moments(*fitted, self.y)["level"], 0.1, 0.1)


def sliced_autoregression(y):
    sample("y", dist.Normal(sample("phi", dist.Normal()) * y[3:-1] + 0.2 * y[:-4], 0.5), obs=y[4:])


def conditioned_autoregression(y):
    phi = sample("phi", dist.Normal())

    def step(last, _):
        return jnp.append(last[1:], sample("y", dist.Normal(phi * last[-1] + 0.2 * last[0], 0.5))), None

    with handlers.condition(data={"y": jnp.asarray(y[4:])}):
        scan(step, jnp.asarray(y[:4]), None, length=len(y) - 4)


@pytest.mark.parametrize("model", [sliced_autoregression, conditioned_autoregression])
def test_an_observed_autoregression_is_forecast_from_its_own_draws(model):
    guide, params = fit(model, y := noisy_walk(40))
    ahead = guide.forecast(KEY, params, np.append(y, [np.nan] * 6), num_observed=40, sample_shape=(4000,))
    whole = np.concatenate([np.broadcast_to(y[-4:], (4000, 4)), ahead["y"]], 1)
    residuals = whole[:, 4:] - ahead["phi"][:, None] * whole[:, 3:-1] - 0.2 * whole[:, :-4]
    assert_close(moments(residuals), Moments(np.zeros(6), np.full(6, 0.5)))


def test_garch_with_its_variances_worked_out_first():
    def model(y):
        alpha = sample("alpha", dist.Uniform(0.0, 0.5))
        variances = jax.lax.scan(lambda v, y: (0.2 + alpha * y**2 + 0.5 * v, v), 1.0, y)[1]
        sample("y", dist.Normal(0.0, deterministic("sd", jnp.sqrt(variances))), obs=y)

    guide, params = fit(model, y := noisy_walk(100, 0.0, 1.0), steps=1000)
    ahead = guide.forecast(KEY, params, np.append(y, [0.0] * 4), num_observed=100, sample_shape=(4000,))
    assert_close(moments(ahead["alpha"]), over_a_grid(model, "alpha", np.linspace(0.001, 0.499, 250), y), 0.1, 0.1)
    following = 0.2 + ahead["alpha"][:, None] * ahead["y"] ** 2 + 0.5 * ahead["sd"] ** 2
    np.testing.assert_allclose(ahead["sd"][:, 1:] ** 2, following[:, :-1], rtol=1e-4)
    assert_close(moments(ahead["y"] / ahead["sd"]), Moments(np.zeros(4), np.ones(4)))


def regimes_summed_out_by_hand(y):
    means = jnp.array([0.0, sample("x", dist.Normal(1.0, 0.5))])

    def step(before, y):
        moved = jax.nn.logsumexp(before[:, None] + jnp.log(0.1 + 0.8 * jnp.eye(2)), 0)
        return moved + dist.Normal(means, 0.5).log_prob(y), None

    factor("evidence", jax.nn.logsumexp(jax.lax.scan(step, jnp.zeros(2), y)[0]))


def python_loop_of_observations(y):
    x, error = sample("x", dist.Normal(0.0, 0.4)), 0.0
    for t in range(len(y)):
        error = sample(f"y_{t}", dist.Normal(x * error, 0.7), obs=y[t]) - x * error


def observed_in_a_cond(y):
    x = sample("x", dist.Normal())
    cond(y.mean() > 0, *(lambda y, s=s: sample("y", dist.Normal(x, s), obs=y) for s in (0.5, 2.0)), jnp.asarray(y))


@pytest.mark.parametrize("model", [regimes_summed_out_by_hand, python_loop_of_observations, observed_in_a_cond])
def test_other_forms_against_a_grid(model):
    y = noisy_walk(20)
    exact = over_a_grid(model, "x", np.linspace(-4, 4, 1601), y)
    assert_close(draw_moments(*fit(model, y, steps=1000), y)["x"], exact, 0.12, 0.12)


@pytest.mark.quick
def test_a_site_with_one_number_for_each_series_is_no_path_even_if_it_is_as_long():
    def model(y):
        means = sample("means", dist.Normal(), sample_shape=y.shape[1:])
        scan(lambda last, y: (sample("y", dist.Normal(means + 0.5 * last), obs=y), None), jnp.zeros(y.shape[1]), y)

    assert parse(model, noisy_walk((10, 10))).roles == {"means": "global"}


def test_a_changepoint_that_jumps_and_one_distribution_for_all_steps_are_refused():
    def changepoint(y):
        sample("y", dist.Normal(jnp.where(np.arange(len(y)) < sample("at", dist.Uniform(0, 20)), 0, 1)), obs=y)

    def joint(y):
        sample("y", dist.MultivariateNormal(sample("mean", dist.Normal()), 1 + jnp.eye(len(y))), obs=y)

    with pytest.raises(ModelError, match="'y' jumps"):
        fit(changepoint, noisy_walk(20))
    with pytest.raises(ModelError, match="one distribution for all its steps"):
        AutoVKF(joint).forecast(KEY, {}, noisy_walk(20), num_observed=15)
