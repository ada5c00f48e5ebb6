"""`filter` and `update`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

from benchmarks.grid import Moments, grid_posterior
from benchmarks.scalar_models import CASES, GRID
from numpyro_vkf import AutoVKF, InferenceError, ModelError
from numpyro_vkf.reference import kalman_filter
from tests.helpers import assert_close, counting_compilations, local_level, noisy_walk, stream, untrained

pytestmark = pytest.mark.small

STEP, NOISE = 0.3, 0.5


def assert_same_filter(found, expected, tolerance=0.02):
    for name, sd in expected.sd.items():
        pairs = [(getattr(x, field)[name] for x in (found, expected)) for field in ("mean", "sd")]
        pairs += [(found.quantiles[name][level], value) for level, value in expected.quantiles[name].items()]
        assert max(np.max(np.abs(one - other) / sd) for one, other in pairs) < tolerance
    np.testing.assert_allclose(found.log_predictive, expected.log_predictive, atol=0.01)


def regression(x, y):
    def step(previous, inputs):
        with plate("series", y.shape[1]):
            z = sample("z", dist.Normal(previous, STEP))
            deterministic("size", jnp.exp(z))
            sample("y", dist.Normal(z * inputs[0], NOISE).mask(jnp.isfinite(inputs[1])), obs=inputs[1])
        return z, None

    with plate("series", y.shape[1]):
        start = sample("start", dist.Normal())
    scan(step, start, (x, y))


@pytest.mark.xdist_group("streaming")
class TestLinear:
    x, y = np.random.default_rng(0).normal(size=(2, 40, 2))
    x[10], y[15:18, 0] = 0, np.nan
    guide = AutoVKF(regression)

    @pytest.fixture
    def params(self):
        return untrained(self.guide)

    def test_the_filter_is_kalmans(self, params):
        exact = kalman_filter(  # of the state (z[t-1], z[t])
            self.y[..., None],
            initial_mean=np.zeros(2),
            initial_covariance=1.0,
            transition_matrix=[[0.0, 1.0], [0.0, 1.0]],
            transition_covariance=np.diag([0, STEP**2]),
            observation_matrix=self.x[..., None, None] * np.array([[0.0, 1.0]]),
            observation_covariance=NOISE**2,
        )
        now, mean, sd = self.guide.filter(params, self.x, self.y), exact.mean[..., 1], exact.sd[..., 1]
        np.testing.assert_allclose(now.pair_mean, exact.mean, atol=1e-5)
        np.testing.assert_allclose(now.pair_covariance, exact.covariance, atol=1e-5)
        np.testing.assert_allclose(now.log_predictive, exact.log_predictive, atol=1e-4)
        for name, marginal, tolerance in [
            ("z", stats.norm(mean, sd), 1e-4),
            ("size", stats.lognorm(sd, 0, np.exp(mean)), 0.03),
        ]:
            assert_close(
                Moments(now.mean[name], now.sd[name]), Moments(marginal.mean(), marginal.std()), *[tolerance] * 2
            )
            assert list(now.quantiles[name]) == [0.05, 0.5, 0.95]
            for level, found in now.quantiles[name].items():
                assert np.sqrt(np.mean(((found - marginal.ppf(level)) / marginal.std()) ** 2)) < tolerance

    def test_update_goes_on_from_one_step_with_one_or_many(self, params):
        whole = self.guide.filter(params, self.x, self.y)
        assert_same_filter(stream(self.guide, params, [1] * 20 + [10, 10], self.x, self.y), whole, 1e-3)

    def test_update_neither_recompiles_nor_grows(self, params):
        first = self.guide.update(params, self.guide.filter(params, self.x, self.y), self.x[:1], self.y[:1])
        now, y = first, np.random.default_rng(1).normal(size=(300, 1, 2))
        with counting_compilations() as compilations:
            for news in y:
                now = self.guide.update(params, now, news**2, news)
        assert not compilations
        assert jax.tree.map(np.shape, now) == jax.tree.map(np.shape, first)

    def test_update_runs_in_a_scan(self, params):
        def step(now, news):
            return (now := self.guide.update(params, now, *news)), now.mean["z"][0]

        first = self.guide.filter(params, self.x[:1], self.y[:1])
        means = jax.lax.scan(step, first, (self.x[1:, None], self.y[1:, None]))[1]
        np.testing.assert_allclose(means, self.guide.filter(params, self.x, self.y).mean["z"][1:], atol=1e-4)

    @pytest.mark.quick
    def test_update_gives_the_same_from_python_as_under_jit(self, params):
        now, news = self.guide.filter(params, self.x, self.y), (self.x[:1], self.y[:1])
        params = jax.device_put(params)
        plain = self.guide.update(params, now, *news)
        closed_over = jax.jit(lambda: self.guide.update(params, now, *news))()
        assert isinstance(plain.mean["z"], np.ndarray)
        assert jax.tree.map(lambda x: x.dtype, plain) == jax.tree.map(lambda x: x.dtype, closed_over)
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), plain, closed_over)

    @pytest.mark.parametrize("as_array", [np.array, jnp.array])
    def test_update_notices_params_that_were_changed_in_place(self, params, as_array):
        params, news = jax.tree.map(as_array, params), (self.x[:1], self.y[:1])
        now = self.guide.update(params, self.guide.filter(params, self.x, self.y), *news)
        params["auto_lstm_hidden"] += 0.1
        with pytest.raises(ModelError, match="other params"):
            self.guide.update(params, now, *news)

    def test_update_goes_on_in_float64(self, params):
        news = self.x[:1], self.y[:1]
        now = self.guide.update(params, self.guide.filter(params, self.x, self.y), *news)
        expected = self.guide.update(params, now, *news)
        with jax.enable_x64():
            found = self.guide.update(params, now, *news)
        assert found.mean["z"].dtype == np.float64
        assert_same_filter(found, expected)

    def test_update_refuses_what_does_not_continue_the_filter(self, params):
        now, x, y = self.guide.filter(params, self.x, self.y), self.x[:1], self.y[:1]
        with pytest.raises(ModelError, match="NaN covariate"):
            self.guide.update(params, now, np.nan * x, y)
        with pytest.raises(InferenceError, match="too small for float32"):
            self.guide.update(params, now, x, 1e7 + y)
        with pytest.raises(ModelError, match="other params"):
            self.guide.update(jax.tree.map(lambda x: x + 0.1, params), now, x, y)
        with pytest.raises(ModelError, match="holds 2 series"):
            self.guide.update(params, now, x[:, :1], y[:, :1])
        with pytest.raises(ModelError, match="what `filter` or `update` returned"):
            self.guide.update(params, x, y)


@pytest.mark.parametrize("name", ["volatility", "sparse-counts", "student-observations", "student-steps"])
def test_scalar_models_follow_the_grid_filter_causally(name):
    model = CASES[name]
    guide, (other, y) = AutoVKF(model), model.simulate(150, 4)
    params, exact = untrained(guide), model.exact(y)
    now = guide.filter(params, y)
    # The step after an outlier starts from one Gaussian, where the exact filter has two modes.
    assert_close(Moments(now.mean["z"], now.sd["z"]), exact.filtered, mean=0.05, sd=0.05, worst=8)
    assert np.abs(now.log_predictive.sum(0) - exact.log_evidence).mean() < 0.005 * len(y)
    changed = guide.filter(params, np.concatenate([y[:75], other[75:]]))
    for one, two in zip(*(jax.tree.leaves(x._replace(state=None)) for x in (now, changed))):
        np.testing.assert_array_equal(one[:75], two[:75])
    if name in ("sparse-counts", "student-observations"):
        assert_same_filter(stream(guide, params, [75] + [1] * 75, y), now)
    if name == "sparse-counts":
        with pytest.raises(ModelError, match="'y' lie outside the support"):
            guide.update(params, now, -1 - y[:1])


def test_several_heavy_tailed_observations_of_each_step():
    def model(y):
        level = sample("level", dist.GaussianRandomWalk(STEP, len(y)))
        sample("y", dist.StudentT(3.0, level[:, None], NOISE), obs=y)

    y = noisy_walk(100, STEP, 0.0)[:, None] + NOISE * np.random.default_rng(1).standard_t(3, (100, 5))
    exact = grid_posterior(
        GRID,
        stats.norm(0, 0.01).logpdf,
        lambda before, after: stats.norm(before, STEP).logpdf(after),
        stats.t(3, GRID, NOISE).logpdf(y[..., None]).sum(1),
    )
    now = (guide := AutoVKF(model)).filter(untrained(guide), y)
    assert_close(Moments(now.mean["level"], now.sd["level"]), exact.filtered)


def test_a_per_series_site_in_a_deterministic_one_and_numpy_on_64_bit_data():
    def model(y):
        start = sample("start", dist.Normal(1.0, 2.0))
        level = deterministic(
            "level", start + STEP * jnp.cumsum(sample("steps", dist.Normal(), sample_shape=(len(y),)))
        )
        deterministic("size", jnp.exp(level))
        sample("y", dist.Normal(level, NOISE), obs=y - 1e9)

    y, guide = 4 + noisy_walk(12), AutoVKF(model, local_sites=["start"], filter_quantiles=())
    now = stream(guide, untrained(guide), [6] + [1] * 6, y + 1e9)
    assert now.mean.keys() == {"steps", "level"} and not now.quantiles["level"]
    exact = local_level(y, STEP, NOISE, 1.0, 2.0, solve=kalman_filter)
    assert_close(Moments(now.mean["level"], now.sd["level"]), exact, 1e-3, 1e-3)


def test_observations_of_a_per_series_site_alone_arrive_step_by_step():
    def model(y, w, outside=False):
        offset = sample("offset", dist.Normal())

        def step(level, inputs):
            level = sample("level", dist.Normal(level, STEP))
            sample("y", dist.Normal(offset + level, NOISE), obs=inputs[0])
            sample("w", dist.Normal(offset, 1.0), obs=inputs[1])
            return level, None

        scan(step, 0.0, (y, w))
        if outside:
            sample("v", dist.Normal(offset, 1.0), obs=w)

    data, guide = noisy_walk((10, 2)), AutoVKF(model, local_sites=["offset"])
    exact = kalman_filter(
        data,
        initial_mean=np.zeros(2),
        initial_covariance=np.diag([1.0, 0.0]),
        transition_matrix=1.0,
        transition_covariance=np.diag([0.0, STEP**2]),
        observation_matrix=[[1.0, 1.0], [1.0, 0.0]],
        observation_covariance=np.diag([NOISE**2, 1.0]),
    )
    np.testing.assert_allclose(guide.filter(untrained(guide), *data.T).log_predictive, exact.log_predictive, atol=1e-4)
    with pytest.raises(ModelError, match="'v' depends on no step.*inside the scan"):
        guide.filter(untrained(guide), *data.T, outside=True)


def test_a_table_and_a_count_of_steps_as_arguments():
    def model(table, steps, gap=1):
        level = sample("level", dist.GaussianRandomWalk(STEP * gap, steps))
        sample("y", dist.Normal(level + np.sin(table.index.day.to_numpy()), NOISE), obs=table["y"].to_numpy())

    days, y, guide = pd.date_range("2020-01-01", periods=8), noisy_walk(8), AutoVKF(model)
    table, params = pd.DataFrame({"y": y + np.sin(days.day.to_numpy())}, days), untrained(guide)
    now = guide.filter(params, table[:5], 5)
    for day in range(5, 8):
        now = guide.update(params, now, table[day : day + 1], 1, gap=1)
    assert now.mean["level"][0] == pytest.approx(local_level(y, STEP, NOISE).mean[-1, 0], abs=1e-4)


@pytest.mark.parametrize(
    "offset",
    [
        lambda y: jnp.sin(2 * jnp.pi * jnp.arange(len(y)) / 11),
        lambda y: 1.0 * (np.arange(len(y)) >= 500),
        lambda y: y.mean() + jnp.zeros(len(y)),
        lambda y: jnp.append(0.0, jnp.minimum(y[:-1], 0)),
    ],
    ids=["season", "late break", "mean", "lag of falls"],
)
def test_a_model_that_needs_the_whole_series_is_filtered_but_not_updated(offset):
    def model(y):
        level = sample("level", dist.GaussianRandomWalk(STEP, len(y)))
        sample("y", dist.Normal(level, NOISE), obs=y - offset(y))

    y, guide = noisy_walk(10), AutoVKF(model)
    now = guide.filter(params := untrained(guide), y)
    assert now.log_predictive.sum() == pytest.approx(local_level(y - offset(y), STEP, NOISE).log_likelihood, abs=1e-3)
    with pytest.raises(ModelError, match="changes site 'y'.*pass them as arguments"):
        guide.update(params, now, y[:1])


def test_a_model_of_fixed_length_is_not_updated():
    def model(step_of, y):
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(STEP, 5))[step_of], NOISE), obs=y)

    guide, step_of, y = AutoVKF(model), np.arange(10) // 2, noisy_walk(10)
    now = guide.filter(params := untrained(guide), step_of, y)
    with pytest.raises(ModelError, match="made 5 steps.*call `filter`"):
        guide.update(params, now, step_of[:2], y[:2])
