import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF, ModelError
from numpyro_vkf.models import simulate_regression, time_varying_regression
from numpyro_vkf.reference import kalman_filter
from tests.helpers import KEY, assert_close, fit, local_level, moments, noisy_walk, untrained

pytestmark = pytest.mark.small

STEP, NOISE = 0.3, 0.5


def padded(y, num_observed, filler=np.nan):
    return np.where((np.arange(len(y)) < num_observed).reshape(-1, *[1] * (y.ndim - 1)), y, filler)


def forecast(guide, *args, num_observed):
    return guide.forecast(KEY, untrained(guide), *args, num_observed=num_observed, sample_shape=(4000,))


def test_it_is_kalmans_from_any_history_to_any_horizon():
    x, y, _ = map(np.asarray, simulate_regression(KEY, 3, 20))
    guide = AutoVKF(time_varying_regression)
    for seen in (1, 12, 19):
        exact = kalman_filter(
            padded(y, seen)[..., None],
            initial_mean=1.0,
            initial_covariance=2.0,
            transition_matrix=1.0,
            transition_covariance=0.1,
            observation_matrix=x[..., None, None],
            observation_covariance=0.1,
        )
        mean, sd = exact.mean[seen:, :, 0], exact.sd[seen:, :, 0]
        ahead = forecast(guide, x, y, num_observed=seen)
        assert ahead["z"].shape == ahead["y"].shape == (4000, 20 - seen, 3) and ahead["z0"].shape == (4000, 3)
        assert_close(moments(ahead["z"]), Moments(mean, sd))
        assert_close(moments(ahead["y"]), Moments(mean * x[seen:], np.sqrt((sd * x[seen:]) ** 2 + 0.1)))
    np.testing.assert_array_equal(forecast(guide, x, padded(y, 19), num_observed=19)["y"], ahead["y"])
    for seen in (0, 20):
        with pytest.raises(ModelError, match="runs over 20 steps"):
            forecast(guide, x, y, num_observed=seen)
    with pytest.raises(ValueError, match=r"\(12, 3\) and \(20, 3\)"):
        forecast(guide, x[:12], y, num_observed=12)


def a_scaled_walk_with_obs_mask(y):
    walk = dist.TransformedDistribution(
        dist.GaussianRandomWalk(1.0, len(y)), dist.transforms.AffineTransform(2.0, STEP)
    )
    level = deterministic("level", sample("walk", walk) - 2)
    sample("y", dist.Normal(level, NOISE), obs=y, obs_mask=jnp.isfinite(y))


def a_state_space_site(y):
    state = sample(
        "state", dist.GaussianStateSpace(len(y), jnp.eye(2), scale_tril=STEP * jnp.diag(jnp.array([0.6, 0.8])))
    )
    sample("y", dist.Normal(level := deterministic("level", state.sum(-1)), NOISE), obs=y)
    deterministic("residual", y - level)


def innovations_and_a_conditioned_scan(y):
    def step(level, innovation):
        level = deterministic("level", level + STEP * innovation)
        sample("y", dist.Normal(level, NOISE))
        return level, None

    with handlers.condition(data={"y": y}):
        scan(step, 0.0, sample("innovations", dist.Normal(), sample_shape=(len(y),)))


@pytest.mark.parametrize("model", [a_scaled_walk_with_obs_mask, a_state_space_site, innovations_and_a_conditioned_scan])
def test_every_way_of_writing_a_chain(model):
    y = padded(noisy_walk(20), 14)
    y[3] = np.nan if model is a_scaled_walk_with_obs_mask else y[3]
    ahead, exact = forecast(AutoVKF(model), y, num_observed=14), local_level(y, STEP, NOISE)
    assert {value.shape[1] for value in ahead.values()} == {6} and "residual" not in ahead
    assert_close(moments(ahead["level"]), Moments(exact.mean[14:], exact.sd[14:]))
    assert_close(moments(ahead["y"]), Moments(exact.mean[14:], np.hypot(exact.sd[14:], NOISE)))
    assert np.std(np.diff(ahead["level"])) == pytest.approx(STEP, rel=0.03)


def test_the_future_keeps_the_models_own_tails_and_feeds_on_its_own_observations():
    def model(y):
        def step(carry, y):
            level = sample("level", dist.StudentT(3.0, carry[0], STEP))
            y = sample("y", dist.LogNormal(level + 0.5 * jnp.log(carry[1]), NOISE), obs=y)
            return (level, y), None

        scan(step, (0.0, 1.0), y)

    ahead = forecast(AutoVKF(model), padded(np.exp(noisy_walk(14)), 10, filler=0.0), num_observed=10)
    level, log_y = np.float64(ahead["level"]), np.log(np.float64(ahead["y"]))
    assert stats.kstest(np.diff(level).ravel(), stats.t(3, 0, STEP).cdf).pvalue > 0.01
    assert (
        stats.kstest((log_y[:, 1:] - level[:, 1:] - 0.5 * log_y[:, :-1]).ravel(), stats.norm(0, NOISE).cdf).pvalue
        > 0.01
    )


def test_ragged_observations():
    def model(step_of, y):
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(STEP, 6))[step_of], NOISE), obs=y)

    step_of, y = np.array([5, 0, 1, 4, 2, 3, 5]), noisy_walk(7)
    ahead = forecast(AutoVKF(model), step_of, y, num_observed=4)
    exact = local_level(np.append(y[[1, 2, 4, 5]], [np.nan] * 2), STEP, NOISE)
    assert_close(moments(ahead["y"]), Moments(exact.mean[[5, 4, 5]], np.hypot(exact.sd[[5, 4, 5]], NOISE)))


@pytest.mark.parametrize(
    ("offset", "filler", "message"),
    [
        (lambda x, y: y.mean(), 0.0, "placeholders in the data of site 'y' would change"),
        (lambda x, y: y.mean(), np.nan, "If it comes from the placeholders"),
        (lambda x, y: jnp.append(0.0, np.asarray(y)[:-1]), 0.0, "carry the value that `numpyro.sample` returns"),
        (lambda x, y: jnp.append(jnp.minimum(y[1:], 0), 0.0), 1.0, "placeholders in the data of site 'y'"),
        (lambda x, y: jnp.asarray(x)[jnp.arange(len(y))], 0.0, "reads past the end"),
    ],
)
def test_placeholders_that_matter_and_short_covariates_are_refused(offset, filler, message):
    def model(x, y):
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(STEP, len(y))) + offset(x, y), NOISE), obs=y)

    with pytest.raises(ModelError, match=message):
        forecast(AutoVKF(model), np.ones(6), padded(noisy_walk(10), 6, filler), num_observed=6)


def test_a_lag_of_the_raw_observations_is_fed_the_forecasts_own_draws():
    def model(y):
        level = sample("level", dist.GaussianRandomWalk(STEP, len(y)))
        sample("y", dist.Normal(level + 0.5 * jnp.append(0.0, y[:-1]), NOISE), obs=y)

    y = padded(noisy_walk(10), 6)
    ahead, exact = forecast(AutoVKF(model), y, num_observed=6), local_level(y - 0.5 * np.append(0, y[:-1]), STEP, NOISE)
    rest = ahead["y"] - 0.5 * np.insert(ahead["y"][:, :-1], 0, y[5], 1)
    assert_close(moments(rest), Moments(exact.mean[6:], np.hypot(exact.sd[6:], NOISE)))


def test_num_observed_counts_the_entries_of_data_that_start_the_chain():
    def model(x, y):
        def step(level, y):
            level = sample("level", dist.Normal(level, STEP))
            sample("y", dist.Normal(level, NOISE), obs=y)
            return level, level

        sample("y_again", dist.Normal(scan(step, y[0], y[1:])[1], NOISE))
        deterministic("effect", 2 * x)

    y = 9 + noisy_walk(12)
    ahead = forecast(AutoVKF(model), np.arange(11.0), padded(y, 8, 20.0), num_observed=8)
    exact = local_level(padded(y, 8)[1:], STEP, NOISE, initial_mean=y[0])
    assert_close(moments(ahead["y_again"]), Moments(exact.mean[7:], np.hypot(exact.sd[7:], NOISE)))
    np.testing.assert_array_equal(ahead["effect"][0], [14, 16, 18, 20])
    with pytest.raises(ModelError, match="No argument holds the placeholders of site 'y'"):
        forecast(AutoVKF(lambda: model(np.arange(11.0), y)), num_observed=8)


@pytest.mark.quick
def test_no_placeholders_are_needed_where_the_model_has_its_own_length():
    def model(x, y=None):
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(STEP, len(x))) + x, NOISE), obs=y)

    x, y = np.linspace(0, 3, 20), noisy_walk(20)
    guide, params = fit(model, x[:14], (x + y)[:14])
    for seen in (14, 10):
        ahead = guide.forecast(KEY, params, x, None, num_observed=seen, sample_shape=(4000,))["y"]
        exact = local_level(padded(y, seen), STEP, NOISE)
        assert_close(moments(ahead - x[seen:]), Moments(exact.mean[seen:], np.hypot(exact.sd[seen:], NOISE)))
    with pytest.raises(ModelError, match="training data, which have 14"):
        guide.forecast(KEY, params, x, None, num_observed=16)
    with pytest.raises(ModelError, match="other arguments are not theirs"):
        guide.forecast(KEY, params, x + 1, None, num_observed=14)


def test_a_covariate_that_is_left_out_is_not_made_up():
    def model(steps, x=None, y=None):
        level = sample("level", dist.GaussianRandomWalk(STEP, steps))
        sample("y", dist.Normal(level if x is None else level + x, NOISE), obs=y)

    guide, params = fit(model, 14, np.linspace(0, 3, 14), noisy_walk(14))
    with pytest.raises(ModelError, match="needs the argument 'x'"):
        guide.forecast(KEY, params, 20, num_observed=14)


def test_a_gap_in_the_history_must_still_be_masked():
    with pytest.raises(ModelError, match="'y' hold NaN"):
        forecast(AutoVKF(innovations_and_a_conditioned_scan), padded(noisy_walk(20), 13), num_observed=14)
    with pytest.raises(ModelError, match="outside `jax.jit`"):
        jax.jit(lambda y: forecast(AutoVKF(a_state_space_site), y, num_observed=14))(noisy_walk(20))
