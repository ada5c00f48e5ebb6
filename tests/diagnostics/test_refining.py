import arviz as az
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_vkf import InferenceError, compare, refine
from numpyro_vkf.diagnostics import mcmc, metropolis
from numpyro_vkf.variational.misfit import NoiseShape
from tests import nuts
from tests.diagnostics.models import Y, exact_level, fitted_level, untrained_counts
from tests.helpers import KEY, unfitted
from tests.nuts.cases import GIVEN_STEP_SD

pytestmark = pytest.mark.xdist_group("diagnostics")


def assert_matches(tree, reference, sites, mean=0.07, sd=0.06):
    for site in sites:
        row = compare(tree, tuple(reference[site]), sites=site).loc[site]
        assert row["mean_error"] < mean and abs(row["sd_ratio"] - 1) < sd, row


@pytest.mark.quick
def test_globals_are_exact_even_from_a_guide_that_is_far_off():
    guide, params = fitted_level()
    off = params | {"auto_loc": params["auto_loc"] + 1.5, "auto_scale_tril": 0.4 * params["auto_scale_tril"]}
    tree = refine(guide, KEY, off, num_draws=2000)
    assert tree["posterior"]["z"].shape == tree["log_likelihood"]["y"].shape == (4, 2000, 40)
    assert_matches(tree, {"step_sd": exact_level(Y)[1:]}, ["step_sd"], mean=0.05, sd=0.05)
    summary = az.summary(tree, round_to=4)
    assert summary["r_hat"].astype(float).max() < 1.01 and summary["ess_bulk"].astype(float).min() > 1500


def test_sparse_counts_match_nuts():
    guide, params = untrained_counts()
    reference = nuts.load("counts").moments
    assert_matches(refine(guide, KEY, params, num_draws=2000), reference, ["step_sd", "start", "z"], 0.05, 0.04)


def test_on_new_data_the_globals_keep_their_training_posterior():
    guide, params = untrained_counts()
    _, new, exact = nuts.load("counts_given_their_step")
    tight = params | {
        "auto_loc": jnp.log(jnp.array([GIVEN_STEP_SD])),
        "auto_scale_tril": 1e-3 * params["auto_scale_tril"],
    }
    tree = refine(guide, KEY, tight, model_args=new)
    assert float(np.log(tree["posterior"]["step_sd"]).std()) == pytest.approx(tight["auto_scale_tril"].item(), 0.05)
    assert_matches(tree, exact, ["start", "z"], 0.05, 0.03)


def test_per_series_scales_with_heavy_tails_match_nuts():
    model, args, exact = nuts.load("laplace_scales")
    guide, params = unfitted(model)
    assert_matches(refine(guide, KEY, params, model_args=args), exact, ["scale", "z"])


def test_chains_that_do_not_mix_raise(monkeypatch):
    guide, params = fitted_level()
    monkeypatch.setattr(mcmc, "_retuned", lambda tuning, *_: tuning)
    with pytest.raises(InferenceError, match="did not mix.*R-hat"):
        refine(
            guide,
            KEY,
            params | {"auto_loc": params["auto_loc"] + 2, "auto_scale_tril": jnp.eye(1) / 1e3},
            num_draws=100,
        )
    with pytest.raises(ValueError, match="4 chains"):
        refine(guide, KEY, params, num_chains=1)


@pytest.mark.quick
def test_a_move_that_one_series_accepts_changes_that_series_alone():
    shapes = [NoiseShape(np.full((4, 3, 5, 3, 1), value)) for value in (1.0, 0.0)]
    is_taken = np.array([False, True, False])
    chosen = metropolis._of_series(is_taken, metropolis._SERIES_AXES.shape, *shapes)
    np.testing.assert_array_equal(chosen.coefficients.mean((0, 1, 2, 4)), is_taken)
