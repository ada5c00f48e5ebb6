"""Draws on the training data are refused if their own weights show that the globals are far off."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpyro import plate, sample
from numpyro.infer import SVI, Predictive, Trace_ELBO

from numpyro_vkf import AutoVKF, InferenceError, trained
from numpyro_vkf.variational.reweighting import reweigh
from tests.diagnostics.models import Y, exact_level, fitted_level, level
from tests.helpers import KEY, fit, noisy_walk

pytestmark = pytest.mark.xdist_group("diagnostics")


def moved(params, sds):
    return params | {"auto_loc": params["auto_loc"] + sds * params["auto_scale_tril"][:, 0]}


CALLS = {
    "draws": lambda guide, params: guide.sample_posterior(KEY, params, Y, sample_shape=(512,)),
    "median": lambda guide, params: guide.median(params, Y),
    "forecast": lambda guide, params: guide.forecast(KEY, params, np.pad(Y, (0, 5)), num_observed=len(Y)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_global_that_is_off_is_refused_by_any_guide_unless_told_otherwise(call):
    guide, params = fitted_level()
    assert np.isfinite(call(guide, moved(params, 0.25))["step_sd"]).all()
    for each in (guide, AutoVKF(level)):
        with pytest.raises(InferenceError, match=r"mean of 'step_sd' is about 0\.[789].* sd off.*fit.*verify=False"):
            call(each, moved(params, 0.8))
    assert np.isfinite(call(AutoVKF(level, verify=False), moved(params, 0.8))["step_sd"]).all()


@pytest.mark.quick
def test_a_wrong_sd_is_refused_and_new_data_are_not_judged():
    guide, params = fitted_level()
    for factor, message in [(0.3, "under half"), (3.0, "over twice")]:
        with pytest.raises(InferenceError, match=f"sd of 'step_sd' is {message}"):
            CALLS["draws"](guide, params | {"auto_scale_tril": factor * params["auto_scale_tril"]})
    found = guide.sample_posterior(KEY, moved(params, 3.0), Y[::-1], sample_shape=(512,))["step_sd"]
    assert found.mean() > exact_level(Y)[1] + 2 * exact_level(Y)[2]


@pytest.mark.parametrize("tails", [(-1.65, -1.34), (0.0, -2.0), (1.0, -1.0)])
def test_a_narrow_guide_is_refused_whatever_its_tails(tails):
    guide, params = fitted_level()
    narrow = {"auto_scale_tril": 0.07 * params["auto_scale_tril"], "auto_tails": np.array([tails], "f")}
    with pytest.raises(InferenceError, match="sd of 'step_sd' is under half"):
        CALLS["draws"](guide, params | narrow)


def test_a_learning_rate_that_is_far_too_high_is_refused_in_predictive_too():
    params = (
        SVI(level, guide := AutoVKF(level), optax.adam(3.0), Trace_ELBO()).run(KEY, 3, Y, progress_bar=False).params
    )
    with pytest.raises(InferenceError, match="Training did not reach the posterior"):
        CALLS["draws"](guide, params)
    with pytest.raises(InferenceError, match="Training did not reach the posterior"):
        Predictive(guide, params=params, num_samples=5)(KEY, Y)


def test_a_panel_in_chunks_is_judged_as_a_whole(monkeypatch):
    def model(y):
        step_sd = sample("step_sd", dist.LogNormal(-1.0, 1.0))
        with plate("series", y.shape[1]):
            z = sample("z", dist.GaussianRandomWalk(step_sd, len(y)))
        sample("y", dist.Normal(z.T, 0.5), obs=y)

    # Either half alone would put the global several sds from where both do.
    guide, params = fit(model, noisy_walk((30, 40), np.repeat([0.2, 0.5], 20)))
    monkeypatch.setattr(trained, "DRAWN_AT_ONCE", 600)
    assert jnp.isfinite(guide.sample_posterior(KEY, params, sample_shape=(64,))["z"]).all()
    with pytest.raises(InferenceError, match="mean of 'step_sd'"):
        guide.sample_posterior(KEY, moved(params, 1.0), sample_shape=(64,))


@pytest.mark.quick
@pytest.mark.parametrize(("size", "mean", "sd"), [(1, 0.6, 1.0), (5, 0.3, 0.7), (3, 8.0, 1.5), (40, 1.0, 1.0)])
def test_weights_give_the_targets_mean_and_precision_however_uneven(size, mean, sd):
    random = np.random.default_rng(0)
    noise = random.normal(size=(4096, size))
    vectors = np.column_stack([mean + sd * noise[:, 0], noise[:, 1:]])
    common = np.repeat(10 * random.normal(size=16), 256)
    found = reweigh(vectors, 0.5 * np.sum(noise**2 - vectors**2, 1) + common, 256)
    assert found.shift.value[0] == pytest.approx(mean, rel=0.2) and (found.shift.least()[1:] < 0.1).all()
    assert found.precision.value[0] == pytest.approx(sd**2, rel=0.2)
