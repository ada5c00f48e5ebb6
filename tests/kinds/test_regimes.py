"""Discrete Markov chains, against a sum over every sequence of regimes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from scipy import stats
from scipy.special import logsumexp, softmax

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF, calibrate, check, load, load_filtered, refine, save, save_filtered, to_arviz
from tests.exact import enumerated_posterior
from tests.helpers import KEY, assert_close, draw_moments, elbo, fit, moments, noisy_walk, parse, stream, unfitted

pytestmark = [pytest.mark.small, pytest.mark.filterwarnings("ignore:Currently, SVI")]

MOVES, MEANS = jnp.array([[0.8, 0.2], [0.3, 0.7]]), jnp.array([-0.5, 0.7])


def observe(mean, y):
    return sample("y", dist.Normal(deterministic("mean", mean), 0.6), obs=y)


def marked_for_enumeration(x, y):
    def step(previous, y):
        regime = sample("regime", dist.Categorical(MOVES[previous]), infer={"enumerate": "parallel"})
        observe(MEANS[regime], y)
        return regime, None

    scan(step, sample("first", dist.Categorical(jnp.array([0.4, 0.6]))), y)


def bernoulli_with_a_covariate_and_a_later_likelihood(x, y):
    def step(previous, x):
        regime = sample("regime", dist.Bernoulli(logits=x + 2.0 * previous - 1))
        return regime, regime

    observe(MEANS[scan(step, 0, x)[1]], y)


def hamiltons_autoregression(x, y):
    """The carry holds floats: the last two deviations from their regimes' means."""

    def step(carry, y):
        regime = sample("regime", dist.Categorical(carry[0]))
        y = observe(MEANS[regime] + 0.5 * carry[1] - 0.3 * carry[2], y)
        return (MOVES[regime], y - MEANS[regime], carry[1]), None

    scan(step, (MOVES[0], 0.0, 0.0), y)


def two_chains(x, y):
    def step(previous, y):
        regimes = sample("regime", dist.Categorical(MOVES[previous]).to_event(1))
        observe(MEANS[regimes[0]] + 0.4 * regimes[1], y)
        return regimes, None

    scan(step, jnp.array([0, 1]), y)


def series_in_a_plate(x, y):
    def step(previous, y):
        with plate("series", len(previous)):
            regime = sample("regime", dist.Categorical(MOVES[previous]))
            observe(MEANS[regime], y)
        return regime, None

    scan(step, jnp.zeros(y.shape[1], int), y)


CASES = {  # the number of earlier regimes that a step reads, and of regimes in a step
    marked_for_enumeration: (1, ()),
    bernoulli_with_a_covariate_and_a_later_likelihood: (1, ()),
    hamiltons_autoregression: (2, ()),
    two_chains: (1, (2,)),
    series_in_a_plate: (1, (2,)),
}
each_case = pytest.mark.parametrize("model", CASES)


def data(model, steps=7):
    return noisy_walk(steps, seed=1), noisy_walk((steps, 2) if model is series_in_a_plate else steps, 0.0, 0.8)


def exact(model, x, y):
    shapes = {"regime": (len(y), *CASES[model][1])} | ({"first": ()} if model is marked_for_enumeration else {})
    return enumerated_posterior(model, 2, shapes, x, y)


@pytest.mark.quick
@each_case
def test_the_order_of_the_chain_and_its_series_are_found(model):
    parsed = parse(model, *data(model, 500))
    assert parsed.ssm.hmm.order == CASES[model][0] and parsed.roles["regime"] == "path"
    assert parsed.ssm.grid == (501, 2 if model is series_in_a_plate else 1)


@each_case
def test_draws_and_the_evidence_are_exact(model):
    (x, y), (guide, params) = data(model), unfitted(model)
    values, weights, log_evidence = exact(model, x, y)
    draws = guide.sample_posterior(KEY, params, x, y, sample_shape=(20_000,))
    for name, each in values.items():
        np.testing.assert_allclose(draws[name].mean(0), np.tensordot(weights, each, 1), atol=0.012)
    stays = [(x[:, 1:] == x[:, :-1]) for x in (draws["regime"], values["regime"])]
    np.testing.assert_allclose(stays[0].mean(0), np.tensordot(weights, stays[1], 1), atol=0.012)
    assert elbo(guide, params, x, y) == pytest.approx(log_evidence, abs=1e-4)


@each_case
def test_the_filter_is_exact_and_update_continues_it(model):
    (x, y), (guide, params) = data(model), unfitted(model)
    now, (values, weights, log_evidence) = guide.filter(params, x, y), exact(model, x[:5], y[:5])
    chance = np.tensordot(weights, values["regime"], 1)[-1]
    np.testing.assert_allclose(now.probabilities["regime"][4], np.stack([1 - chance, chance], -1), atol=1e-5)
    np.testing.assert_allclose(now.sd["regime"][4], np.sqrt(chance * (1 - chance)), atol=1e-5)
    np.testing.assert_array_equal(now.quantiles["regime"][0.5][4], chance > 0.5)
    assert now.log_predictive[:5].sum() == pytest.approx(log_evidence, abs=1e-4)
    streamed = stream(guide, params, [4, 1, 1, 1], x, y)
    for found, whole in zip(*(jax.tree.leaves(x._replace(state=None)) for x in (streamed, now))):
        np.testing.assert_allclose(found, whole, atol=1e-4)


def lagged_in_the_carry(y):
    def step(carry, y):
        regime = sample("regime", dist.Categorical(MOVES[carry[0]]))
        return (regime, observe(MEANS[regime] * carry[1], y)), None

    scan(step, (0, y[0]), y[1:])


def lagged_by_a_slice(y):
    def step(previous, inputs):
        regime = sample("regime", dist.Categorical(MOVES[previous]))
        observe(MEANS[regime] * inputs[0], inputs[1])
        return regime, None

    scan(step, 0, (y[:-1], y[1:]))


@pytest.mark.parametrize("model", [lagged_in_the_carry, lagged_by_a_slice])
def test_forecasts_with_lagged_observations(model):
    y, (guide, params) = noisy_walk(9), unfitted(model)
    values, weights, _ = enumerated_posterior(model, 2, {"regime": (8,)}, y)
    last = weights @ values["regime"][:, -1]
    ahead = guide.forecast(KEY, params, np.append(y, [np.nan] * 3), num_observed=9, sample_shape=(20_000,))
    chances = [(np.array([1 - last, last]) @ np.linalg.matrix_power(MOVES, n))[1] for n in (1, 2, 3)]
    np.testing.assert_allclose(ahead["regime"].mean(0), chances, atol=0.012)
    before = np.concatenate([np.full((20_000, 1), y[-1]), ahead["y"][:, :-1]], 1)
    assert_close(moments(ahead["y"] - MEANS[ahead["regime"]] * before), Moments(np.zeros(3), np.full(3, 0.6)))


def test_update_hands_on_an_observation_that_the_carry_holds():
    y, (guide, params) = noisy_walk(9), unfitted(lagged_in_the_carry)
    streamed, whole = stream(guide, params, [7, 1, 1], y), guide.filter(params, y)
    np.testing.assert_allclose(streamed.probabilities["regime"], whole.probabilities["regime"], atol=1e-5)


def test_padded_series_and_moves_that_are_impossible():
    def model(lengths, y):
        def step(previous, inputs):
            with plate("series", len(lengths)), handlers.mask(mask=inputs[0] < lengths):
                regime = sample("regime", dist.Categorical(jnp.array([[0.7, 0.3], [0.0, 1.0]])[previous]))
                sample("y", dist.Normal(MEANS[regime], 0.6), obs=inputs[1])
            return regime, None

        scan(step, jnp.zeros(len(lengths), int), (jnp.arange(len(y)), y))

    lengths, y, (guide, params) = np.array([6, 3]), noisy_walk((6, 2)), unfitted(model)
    values, weights, log_evidence = enumerated_posterior(model, 2, {"regime": (6, 2)}, lengths, y)
    draws = guide.sample_posterior(KEY, params, lengths, y, sample_shape=(20_000,))["regime"]
    np.testing.assert_allclose(draws.mean(0), np.tensordot(weights, values["regime"], 1), atol=0.012)
    assert (np.diff(draws[..., 0]) >= 0).all()
    assert guide.filter(params, lengths, y).log_predictive.sum() == pytest.approx(
        log_evidence - 3 * np.log(2), abs=1e-4
    )


def test_a_discrete_changepoint():
    def model(y):
        at = sample("at", dist.DiscreteUniform(0, len(y) - 1))
        sample("y", dist.Normal(jnp.where(np.arange(len(y)) < at, -0.5, 0.7), 0.6), obs=y)

    y, (guide, params) = np.repeat([-0.5, 0.7], 6) + noisy_walk(12, 0.0), unfitted(model)
    draws = guide.sample_posterior(KEY, params, y, sample_shape=(20_000,))["at"]
    exact = enumerated_posterior(model, 12, {"at": ()}, y)[1]
    np.testing.assert_allclose(np.bincount(draws, minlength=12) / 20_000, exact, atol=0.012)


def test_calibration_ranks_are_even():
    ranks = calibrate(
        AutoVKF(marked_for_enumeration), KEY, model_args=data(two_chains), num_simulations=30, num_steps=0
    )
    for name in ("regime", "log_likelihood"):
        assert stats.kstest(ranks["prior_sbc"][name].values.reshape(30, -1)[:, 0], "uniform").pvalue > 0.01


def unknown_means(y):
    """The priors treat the labels alike, and only the fixed first regime tells them apart."""
    means = sample("means", dist.Normal(0.0, 20.0).expand([2]).to_event(1))

    def step(previous, y):
        regime = sample("regime", dist.Categorical(jnp.array([[0.7, 0.3], [0.3, 0.7]])[previous]))
        sample("y", dist.Normal(means[regime], 0.6), obs=y)
        return regime, None

    scan(step, 0, y)


@pytest.mark.xdist_group("unknown means")
class TestLearnedGlobals:
    y = 5 + 2 * (np.arange(80) // 5 % 2) + noisy_walk(80, 0.0, 0.6)

    @pytest.fixture(scope="class")
    def fitted(self):
        return fit(unknown_means, self.y, steps=1000)

    @pytest.fixture(scope="class")
    def exact(self):
        """Of the sorted means, by the forward algorithm on a grid."""
        means = np.stack(np.meshgrid(np.linspace(4, 5.9, 100), np.linspace(6.1, 8, 100)), -1).reshape(-1, 2)
        log_joint, log_moves = np.array([0.0, -np.inf]), np.log([[0.7, 0.3], [0.3, 0.7]])
        for value in self.y:
            log_joint = logsumexp(log_joint[..., None] + log_moves, -2) + stats.norm(means, 0.6).logpdf(value)
        weights = softmax(logsumexp(log_joint, 1) + stats.norm(0, 20).logpdf(means).sum(1))
        return Moments(mean := weights @ means, np.sqrt(weights @ (means - mean) ** 2))

    def test_one_of_the_mirror_images_is_taken(self, fitted, exact):
        means = fitted[0].sample_posterior(KEY, fitted[1], sample_shape=(4000,))["means"]
        assert len(np.unique(means[:, 0] < means[:, 1])) == 1
        assert_close(moments(np.sort(means)), exact, 0.12, 0.07)

    def test_the_diagnostics(self, fitted, exact):
        guide, params = fitted
        report = check(guide, KEY, params, model_args=(self.y,))
        assert report.ok and stats.kstest(report.prediction_ranks["y"], "uniform").pvalue > 0.01
        tree = refine(guide, KEY, params, model_args=(self.y,))
        assert_close(moments(np.sort(tree["posterior"]["means"].values.reshape(-1, 2))), exact, 0.07, 0.05)
        tree = to_arviz(guide, KEY, params, model_args=(self.y,), num_draws=200)
        means, regime = (tree["posterior"][name].values[0] for name in ("means", "regime"))
        assert tree["posterior"]["regime"].dims == ("chain", "draw", "time")
        expected = stats.norm(np.take_along_axis(means, regime, 1), 0.6).logpdf(self.y)
        np.testing.assert_allclose(tree["log_likelihood"]["y"].values[0], expected, atol=1e-3)

    def test_files_and_predictive(self, fitted, tmp_path):
        save(tmp_path / "guide.npz", *fitted)
        save_filtered(tmp_path / "now.npz", fitted[0].filter(fitted[1], self.y[:-1]))
        params = load(tmp_path / "guide.npz", guide := AutoVKF(unknown_means))
        now = guide.update(params, load_filtered(tmp_path / "now.npz"), self.y[-1:])
        whole = guide.filter(params, self.y).probabilities["regime"]
        np.testing.assert_allclose(now.probabilities["regime"], whole[-1:], atol=1e-5)
        predictive = Predictive(unknown_means, guide=guide, params=params, num_samples=1000, return_sites=["regime"])
        smoothed = draw_moments(guide, params, self.y)["regime"].mean
        np.testing.assert_allclose(predictive(KEY, self.y)["regime"].mean(0), smoothed, atol=0.06)
