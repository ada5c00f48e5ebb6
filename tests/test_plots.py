import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from numpyro_vkf import Filtered, plots

pytestmark = pytest.mark.quick

plt.switch_backend("agg")
MEAN = np.arange(10.0).reshape(5, 2)
DRAWS = {"z": MEAN + np.linspace(-1, 1, 201)[:, None, None]}


def edges(band):
    """The lowest and the highest point of a band at each time."""
    by_time = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1]
    return np.stack([by_time.min(), by_time.max()])


def test_a_path_is_drawn_on_the_given_axes_with_its_quantiles_and_references():
    _, ax = plt.subplots()
    options = {"index": np.s_[:, 1], "data": MEAN + 5, "references": {"Kalman": (MEAN, np.ones((5, 2)))}}
    assert plots.plot_path(DRAWS, "z", ax=ax, **options) is ax
    np.testing.assert_allclose(edges(ax.collections[0]) - MEAN[:, 1], [[-0.9] * 5, [0.9] * 5])
    lines = np.array([line.get_ydata() for line in ax.lines]) - MEAN[:, 1]
    np.testing.assert_allclose(lines, np.tile([[0], [-1.645], [1.645], [5]], 5), atol=1e-3)
    with pytest.raises(ValueError, match="Pick one"):
        plots.plot_path(DRAWS, "z")


def test_the_filter_is_drawn_with_its_own_quantiles_under_the_smoother():
    quantiles = {"z": {0.05: MEAN - 2, 0.5: MEAN, 0.95: MEAN + 7}}
    filtered = Filtered({"z": MEAN}, {"z": np.ones((5, 2))}, quantiles, None, None, None, None)
    ax = plots.plot_filter(filtered, DRAWS, "z", index=np.s_[:, 0])
    assert [np.ptp(edges(band), axis=0).round(1).tolist() for band in ax.collections] == [[9.0] * 5, [1.8] * 5]


def test_the_fan_follows_the_history():
    ax = plots.plot_forecast(DRAWS, "z", index=np.s_[:, 0], history=np.zeros(7), time=np.arange(2000, 2012))
    assert [line.get_xdata()[0] for line in ax.lines] == [2000, 2007]
    assert [np.ptp(edges(band)[:, 0]) for band in ax.collections] == pytest.approx([1.0, 1.6, 1.9])


def test_the_training_curve_leaves_out_the_first_far_steps():
    losses = np.concatenate([[1e9], 10 + np.random.default_rng(0).random(399)])
    low, high = plots.plot_training(losses, log_evidence=-9.0).get_ylim()
    assert -13 < low < -11 and -9 < high < -8


def test_slips_are_named():
    filtered = Filtered({"z": MEAN}, {"z": MEAN}, {}, None, None, None, None)
    for call, message in [
        (lambda: plots.plot_path({"noise": np.ones(9)}, "noise"), "with a time axis"),
        (lambda: plots.plot_path(DRAWS, "z", index=np.s_[:, 0], data=np.ones(6)), "data has 6 steps"),
        (lambda: plots.plot_forecast(DRAWS, "z", index=np.s_[:, 0], history=np.ones(3), time=range(5)), "8 steps"),
        (lambda: plots.plot_filter(DRAWS, filtered, "z"), "filter first"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
