from dataclasses import replace

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import pytest
from scipy.stats import kstest

from numpyro_vkf import AutoVKF, ModelError, ObservationLSTM, calibrate
from numpyro_vkf.diagnostics import calibration
from tests.diagnostics.models import COUNTS, Y, counts, level
from tests.helpers import KEY, counting_compilations

pytestmark = pytest.mark.xdist_group("diagnostics")


def smallest_p_value(tree):
    columns = np.concatenate([x.values.reshape(x.shape[1], -1) for x in tree["prior_sbc"].data_vars.values()], 1)
    return min(kstest(column, "uniform").pvalue for column in columns.T)


@pytest.mark.parametrize(("model", "y"), [(level, Y), (counts, COUNTS)])
def test_ranks_are_uniform(model, y):
    tree = calibrate(AutoVKF(model), KEY, model_args=(y,), num_simulations=30, num_steps=200)
    assert {"step_sd", "log_likelihood"} < set(tree["prior_sbc"].data_vars)
    assert tree["prior_sbc"].sizes["draw"] == 30 and smallest_p_value(tree) > 0.002
    if hasattr(az, "plot_ecdf_pit"):
        plt.switch_backend("agg")
        az.plot_ecdf_pit(tree)


def test_a_biased_guide_shows_and_simulations_share_compiled_code(monkeypatch):
    def biased(*args):
        posterior = fit(*args)
        return replace(posterior, q=jax.tree.map(lambda x: x + 1.0 if x is posterior.q.centre else x, posterior.q))

    fit = calibration.fit_afresh
    monkeypatch.setattr(calibration, "fit_afresh", biased)
    calibrate(AutoVKF(level), KEY, model_args=(Y,), num_simulations=2, num_steps=5)
    with counting_compilations() as events:
        tree = calibrate(AutoVKF(level), KEY, model_args=(Y,), num_simulations=12, num_steps=7)
    assert smallest_p_value(tree) < 1e-4
    assert sum("backend" in event for event in events) < 12


def test_what_cannot_be_simulated_is_refused():
    def with_a_param(y):
        level(y * numpyro.param("gain", 1.0))

    with pytest.raises(ModelError, match="params.*have none"):
        calibrate(AutoVKF(with_a_param), KEY, model_args=(Y,))
    with pytest.raises(ModelError, match="default encoder"):
        calibrate(AutoVKF(level, encoder=ObservationLSTM(lambda y: y[:, None])), KEY, model_args=(Y,))
