import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from scipy.special import ndtr

from numpyro_vkf import AutoVKF, InferenceError, ObservationLSTM, check, refine
from numpyro_vkf.diagnostics.advice import is_loss_falling
from numpyro_vkf.errors import SeveralModesError
from numpyro_vkf.posterior import Posterior
from numpyro_vkf.reference import kalman_filter
from tests.diagnostics.models import COUNTS, Y, exact_level, fitted_level, level, untrained_counts
from tests.helpers import KEY, fit, noisy_walk, posterior_of, untrained

pytestmark = pytest.mark.xdist_group("diagnostics")


@pytest.mark.quick
def test_a_good_fit_passes_and_gives_the_evidence():
    guide, params = fitted_level()
    report = check(guide, KEY, params)
    assert report.ok and not report.is_new_data and report.search_converged and report.starts_agreed
    assert report.pareto_k < 0.7 and report.effective_draws > 1500
    assert report.log_evidence == pytest.approx(exact_level(Y)[0], abs=0.02)
    assert "Pareto k" in str(report) and "no fault found" in str(report)


def test_globals_that_are_off_fail_on_the_training_data_with_any_guide():
    guide, params = fitted_level()
    off = params | {"auto_loc": params["auto_loc"] + 0.6 * params["auto_scale_tril"][0]}
    for each in (guide, AutoVKF(level)):
        report = check(each, KEY, off, model_kwargs={"y": jnp.asarray(Y)})
        assert not report.ok and not report.is_new_data
        assert "mean of 'step_sd' is about 0.6 sd off" in report.problems[0] and "FAIL" in str(report)
    narrow = params | {"auto_scale_tril": 0.5 * params["auto_scale_tril"]}
    assert not check(guide, KEY, narrow).ok


def test_new_data_are_judged_given_the_globals():
    guide, params = fitted_level()
    alike = check(guide, KEY, params, model_args=(noisy_walk(40, 0.4, seed=5),))
    assert alike.ok and alike.is_new_data and alike.pareto_k == 0 and alike.elbo_gap < 1e-3
    unlike = check(guide, KEY, params, model_args=(noisy_walk(40, 3.0, seed=5),))
    assert [problem for problem in unlike.problems if "miscalibrated" in problem and "train on data like" in problem]
    judged = check(guide, KEY, params, model_args=(noisy_walk(40, 3.0, seed=5),), new_data=False)
    assert "weights of the globals" in judged.problems[0]


def test_params_know_their_data_after_a_restart_and_whatever_the_guide_has_seen():
    (_, params), other = fitted_level(), noisy_walk(40, seed=7)
    svi = SVI(level, guide := AutoVKF(level), optax.adam(0.01), Trace_ELBO())
    resumed = svi.get_params(svi.init(KEY, other, init_params=params))
    is_new = [
        check(guide, KEY, p, model_args=(y,), num_draws=200).is_new_data for p in (params, resumed) for y in (Y, other)
    ]
    assert is_new == [False, True, True, False]


def test_an_exact_fit_passes_and_its_prediction_ranks_are_kalmans():
    def model(y):
        with plate("series", y.shape[1]):
            shift = sample("shift", dist.Normal(0.0, 2.0))

        def step(state, y):
            with plate("series", len(y)):
                slope = sample("slope", dist.Normal(0.5 * state[0], 0.3))
                level = sample("level", dist.Normal(0.8 * state[1] + slope, 0.4))
                sample("y", dist.Normal(shift + level, 0.5), obs=y)
            return (slope, level), None

        scan(step, (jnp.zeros(y.shape[1]),) * 2, y)

    y = noisy_walk((30, 4)) + np.array([-3, -1, 1, 3])
    report = check(guide := AutoVKF(model), KEY, untrained(guide), model_args=(y,), num_draws=200)
    assert report.ok and report.pareto_k == 0 and report.effective_draws == pytest.approx(200)
    assert "constant" in str(report) and len(report.series) == 4

    A, root = np.array([[0.5, 0, 0], [0.5, 0.8, 0], [0, 0, 1]]), np.array([[0.3, 0], [0.3, 0.4], [0, 0]])
    system = dict(transition_matrix=A, transition_covariance=root @ root.T, observation_matrix=np.array([[0, 1, 1]]))
    first = dict(initial_mean=np.zeros(3), initial_covariance=np.diag([0, 0, 4]))
    exact = kalman_filter(y[..., None], observation_covariance=0.25, **system, **first)
    assert report.log_evidence == pytest.approx(exact.log_likelihood.sum(), abs=0.01)
    mean = (exact.mean[:-1] @ A.T)[..., 1:].sum(-1)
    variance = (A @ exact.covariance[:-1] @ A.T + root @ root.T)[..., 1:, 1:].sum((-2, -1)) + 0.25
    error = report.prediction_ranks["y"][1:] - ndtr((y[1:] - mean) / variance**0.5)
    assert error.std() < 0.05  # 128 predictions alone give 0.036


def test_the_gap_of_a_count_panel_is_that_of_plain_importance_sampling():
    guide, params = untrained_counts()
    report = check(guide, KEY, params, model_args=(COUNTS,), num_draws=4000)
    keys = jax.random.split(KEY, 20_000)
    log_weights = -jax.jit(jax.vmap(lambda key: Trace_ELBO().loss(key, params, guide.model, guide, COUNTS)))(keys)
    assert report.elbo == pytest.approx(float(log_weights.mean()), abs=0.04)
    assert report.log_evidence == pytest.approx(float(jax.nn.logsumexp(log_weights)) - np.log(len(keys)), abs=0.05)
    assert len(report.series) == 3 and (report.series["elbo_gap"] > 0).all()


def test_an_observation_lstm_fails_untrained_stopped_early_and_far_from_its_training():
    def model(y):
        with plate("series", y.shape[1]):
            z = sample("z", dist.GaussianRandomWalk(0.3, len(y)))
        sample("y", dist.Normal(z.T, 0.5), obs=y)

    y, guide = noisy_walk((30, 20)), AutoVKF(model, encoder=ObservationLSTM(lambda y: y[..., None], hidden_size=8))
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, 1500)), Trace_ELBO())
    state, update, reports = svi.init(KEY, y), jax.jit(lambda state: svi.update(state, y)[0]), {}
    for step in range(1501):
        if step in (0, 10, 1500):
            reports[step] = check(guide, KEY, svi.get_params(state), num_draws=500)
        state = update(state)
    assert {step: report.ok for step, report in reports.items()} == {0: False, 10: False, 1500: True}
    unseen = noisy_walk((30, 20), seed=1)
    unseen[:, 7] += np.linspace(0, 300, 30)
    far = check(guide, KEY, svi.get_params(state), model_args=(unseen,), num_draws=500)
    assert list(far.series.query("not ok").index) == [7]
    assert "series 7 " in far.problems[0] and "ObservationLSTM" in far.problems[0]


def test_a_wrong_mode_of_the_globals_fails_though_its_weights_are_even():
    def model(y):
        root = sample("root", dist.Normal(1.0, 1.0))  # its negative mode has e⁻⁶ of the weight
        z = sample("z", dist.GaussianRandomWalk(0.1, len(y)))
        sample("y", dist.Normal(root**2 + z, 0.5), obs=y)

    guide, params = fit(model, y := 9 + noisy_walk(30, 0.1))
    assert check(guide, KEY, params, num_draws=500).ok
    guide = AutoVKF(model, init_loc_fn=init_to_value(values={"root": -3.0}))
    wrong = params | {"auto_loc": -params["auto_loc"]}
    report = check(guide, KEY, wrong, model_args=(y,), num_draws=500)
    assert report.effective_draws > 450 and not report.ok and not report.starts_agreed
    assert float(re.search(r"another mode.* root=(\d\.\d+)", report.problems[0])[1]) == pytest.approx(3, abs=0.1)
    with pytest.raises(InferenceError, match="another mode"):
        refine(guide, KEY, wrong, model_args=(y,))


def test_a_path_in_the_wrong_mode_fails_and_so_do_two_equal_modes(monkeypatch):
    def model(y, centre):
        def step(previous, y):
            z = sample("z", dist.Normal(previous, 0.05))
            sample("y", dist.Normal(z**2, 0.3), obs=y)
            return z, None

        scan(step, sample("z0", dist.Normal(centre, 1.5)), y)

    y, guide = 9 + noisy_walk(20, 0.3, 0.3), AutoVKF(model)
    params, centre = untrained(guide), np.array([2.0, -2.0, 1e-3])
    assert check(guide, KEY, params, model_args=(y, centre[0, ...]), num_draws=200).ok
    found = posterior_of(guide, params, y, centre[0, ...]).approximation()
    mirrored = found._replace(point=found.point._replace(path=-found.point.path))
    with monkeypatch.context() as patch:  # as if the search had missed the heavier one
        patch.setattr(Posterior, "approximation", lambda _: mirrored)
        report = check(guide, KEY, params, model_args=(y, centre[0, ...]), num_draws=200)
    assert not report.starts_agreed and "better mode" in report.problems[0]

    report = check(guide, KEY, params, model_args=(y, centre[2, ...]), num_draws=200)
    assert not report.ok and report.search_converged and not report.starts_agreed and "disagreed" in str(report)
    with pytest.raises(SeveralModesError):
        refine(guide, KEY, params, model_args=(y, centre[2, ...]))


def test_longer_training_is_advised_only_while_the_loss_is_falling():
    guide, params = fitted_level()
    early = params | {"auto_loc": params["auto_loc"] + 0.6 * params["auto_scale_tril"][0]}
    assert "still falling: train for longer" in check(guide, KEY, early).problems[0]

    # A stationary ELBO, with weights that are uneven all the same.
    noise = np.random.default_rng(0).normal(size=(2000, 1))
    assert not is_loss_falling(noise, (noise[:, 0] ** 3 - 3 * noise[:, 0]) / 2)


def test_longer_data_that_pin_the_globals_elsewhere_contradict_them_though_predictions_cover():
    guide, params = fitted_level()
    step_sd = exact_level(Y)[1]
    alike, unlike = (
        check(guide, KEY, params, model_args=(noisy_walk(400, factor * step_sd, seed=2),), num_draws=500)
        for factor in (1.0, 1.5)
    )
    assert alike.ok and "agree with them" in str(alike)
    assert len(unlike.problems) == 1 and re.search("contradict.*'step_sd'.*init_params", unlike.problems[0])
