"""`fit`, against a grid and NUTS."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy.special import softmax
from scipy.stats import norm

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF, InferenceError, ModelError, check, fit, fitting, load, save
from numpyro_vkf.diagnostics import mcmc
from numpyro_vkf.training import Trainer, is_falling
from numpyro_vkf.variational.flow import GlobalPosterior
from numpyro_vkf.variational.matching import matched_to
from tests import nuts
from tests.diagnostics.models import COUNTS, Y, counts, exact_level, level
from tests.helpers import (
    KEY,
    assert_close,
    counting_compilations,
    draw_moments,
    elbo,
    local_level,
    moments,
    noisy_walk,
    posterior_of,
)

pytestmark = pytest.mark.xdist_group("diagnostics")


@pytest.mark.quick
def test_a_good_guide_gives_its_own_draws_and_shows_its_stages(capsys, tmp_path):
    result = fit(level, KEY, model_args=(Y,), num_draws=3001)
    assert result.method == "guide" and result.report.ok and result.draws["z"].shape == (3001, 40)
    assert_close(moments(result.draws["step_sd"]), Moments(*exact_level(Y)[1:]), mean=0.06, sd=0.06)
    assert result.losses[-200:].mean() == pytest.approx(-exact_level(Y)[0], abs=0.02)
    shown = capsys.readouterr().err
    assert "[00:00] reading the model" in shown and all(x in shown for x in ("compiling", "step 400", "checking"))
    assert all(x in str(result) for x in ("step_sd", "95%", "no fault found", "3,001 draws: independent"))
    assert result.to_arviz()["posterior"]["z"].shape == (1, 3001, 40)
    save(tmp_path / "guide.npz", result.guide, result.params)
    assert load(tmp_path / "guide.npz", AutoVKF(level)).keys() == result.params.keys()


def test_a_second_fit_with_other_priors_and_data_compiles_nothing():
    def model(y, centre, width):
        z = sample("z", dist.GaussianRandomWalk(sample("step_sd", dist.LogNormal(centre, width)), len(y)))
        sample("y", dist.Normal(z, 0.5), obs=y)

    fit(model, KEY, model_args=(noisy_walk(200), 0, 1.0), progress_bar=False)
    with counting_compilations() as events:
        result = fit(model, KEY, model_args=(y := noisy_walk(200, seed=1), -2.0, 0.1), progress_bar=False)
    assert not [event for event in events if "backend" in event]
    grid = np.exp(np.linspace(-2.6, -1, 100))
    weights = softmax([local_level(y, x, 0.5).log_likelihood for x in grid] + norm.logpdf(np.log(grid), -2, 0.1))
    exact = Moments(weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2))
    assert_close(moments(result.draws["step_sd"]), exact, mean=0.1, sd=0.1)


def test_its_step_trains_the_guide_that_svi_would_funnel_included():
    def model(y):
        effects = sample("spread", dist.HalfNormal(1.0)) * sample("raw", dist.Normal().expand([8]))
        z = sample("z", dist.GaussianRandomWalk(0.05, len(y)))
        sample("y", dist.Normal(z + effects[np.arange(len(y)) % 8], 0.2), obs=y)

    y = noisy_walk(48, 0.05, 0.2) + np.tile(np.linspace(-1.5, 1.5, 8), 6)
    trainer = Trainer(model, guide := AutoVKF(model), args=(y,))
    state = trainer.svi.init(KEY, y)
    data = posterior_of(guide, trainer.svi.get_params(state), y).data
    params, losses = list(fitting._stages(guide, trainer, state, data))[-1]
    assert np.abs(params["auto_funnel"][:, 1:]).max() > 0.5
    assert losses.mean() == pytest.approx(-elbo(guide, params, y, particles=500), abs=0.1)


def test_it_resumes_on_longer_data():
    y = noisy_walk(400, 0.6)
    before = fit(guide := AutoVKF(level), KEY, model_kwargs={"y": Y}, progress_bar=False)
    after = fit(guide, KEY, model_kwargs={"y": y}, init_params=before.params, progress_bar=False)
    assert after.guide is guide and not check(guide, KEY, after.params, model_args=(y,), num_draws=200).is_new_data
    assert_close(moments(after.draws["step_sd"]), Moments(*exact_level(y)[1:]), mean=0.1, sd=0.1)


def test_a_poor_guide_is_refined_and_its_globals_are_corrected(monkeypatch):
    def astray(start, key):
        yield start.params | {"auto_loc": start.params["auto_loc"] + start.params["auto_scale_tril"][0]}, np.zeros(1)

    monkeypatch.setattr(fitting, "train_parsed", astray)
    result, exact = fit(counts, KEY, model_args=(COUNTS,), num_draws=4000), nuts.load("counts").moments
    assert result.method == "MCMC" and result.report.ok and "R-hat" in str(result) and "FAIL" not in str(result)
    for name in ("step_sd", "z"):
        assert_close(moments(result.draws[name]), exact[name], mean=0.07, sd=0.07)
    assert_close(draw_moments(result.guide, result.params)["step_sd"], exact["step_sd"], mean=0.1, sd=0.12)
    assert result.to_arviz()["posterior"]["z"].shape == (4, 1000, 15, 3)

    monkeypatch.setattr(mcmc, "_mixing", lambda _: mcmc.Mixing(2.0, 5.0))
    monkeypatch.setattr(mcmc, "_MOST_THINNING", 1)
    with pytest.raises(InferenceError, match="did not mix"):
        fit(counts, KEY, model_args=(COUNTS,), num_draws=4000)


def test_a_scale_with_a_long_tail_is_left_to_mcmc():
    def model(y):
        sample("y", dist.Normal(0.0, sample("noise", dist.LogNormal(0.0, 1.0))), obs=y)

    y, grid = np.array([0.5, -1.0, 0.2, 1.3, -0.4, 0.8]), np.linspace(-3, 5, 2000)
    weights = softmax(norm.logpdf(y[:, None], 0, np.exp(grid)).sum(0) + norm.logpdf(grid))
    mean = weights @ np.exp(grid)
    result = fit(model, KEY, model_args=(y,), num_draws=8000, progress_bar=False)
    exact = Moments(mean, np.sqrt(weights @ (np.exp(grid) - mean) ** 2))
    assert result.method == "MCMC"
    assert_close(moments(result.draws["noise"]), exact, mean=0.05, sd=0.06)


def test_a_model_with_no_chain_that_misfits_gets_its_posterior_and_a_warning_in_the_verdict():
    def model(y):
        sample("y", dist.Normal(sample("mean", dist.Normal(0.0, 10.0)), 0.1), obs=y)

    result, grid = fit(model, KEY, model_args=(Y,), num_draws=50, progress_bar=False), np.linspace(-3, 3, 2000)
    assert result.draws["mean"].mean() == pytest.approx(
        softmax(norm.logpdf(Y[:, None], grid, 0.1).sum(0)) @ grid, abs=0.01
    )
    assert len(result.draws["mean"]) == 50 and "miscalibrated" in result.report.problems[0]


@pytest.mark.quick
def test_slips_are_named_before_training():
    with pytest.raises(TypeError, match="must be a tuple"):
        fit(level, KEY, model_args=Y)
    with pytest.raises(ValueError, match="num_draws"):
        fit(level, KEY, model_args=(Y,), num_draws=0)
    with pytest.raises(ModelError, match="over the limit"):
        fit(level, KEY, model_args=(Y,), num_draws=10**8)


@pytest.mark.quick
def test_a_falling_loss_is_told_from_noise_and_from_wild_draws():
    before, after = np.random.default_rng(1).normal(size=(2, 200))
    after[:2] = 1e6, np.nan
    assert is_falling(before, after - 0.5) and not is_falling(before, before[::-1] - 0.03)


@pytest.mark.quick
def test_matching_recovers_a_flow_with_a_funnel_from_its_draws():
    funnel = np.array([[2.0, 0, -1], [0, 0, 0]])
    truth = GlobalPosterior.gaussian(np.array([2.0, 0.5]), np.diag([0.05, 0.3]), funnel)
    truth = truth._replace(tails=np.array([[0, 0], [0.3, 0.1]]))
    noise = np.random.default_rng(0).normal(size=(20_000, 2))
    draws = np.asarray(truth.loc + jax.jit(jax.vmap(truth.transport))(noise)[0])
    found = matched_to(GlobalPosterior.gaussian(np.array([2.0, 0.2]), np.diag([0.1, 0.2]), funnel), draws)
    for name in ("loc", "scale_tril", "tails"):
        np.testing.assert_allclose(getattr(found, name), getattr(truth, name), atol=0.06 if name == "tails" else 0.02)
    np.testing.assert_allclose(found.funnel[0], funnel[0], atol=0.02)
