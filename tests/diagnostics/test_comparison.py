import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS

from numpyro_vkf import compare, to_arviz
from numpyro_vkf.reference import kalman_filter
from tests.diagnostics.models import Y, fitted_level, level
from tests.helpers import KEY, local_level

pytestmark = pytest.mark.xdist_group("diagnostics")


def test_the_table_holds_the_distances_that_were_planted():
    exact = local_level(Y, 0.3, 0.5)
    mean, sd = exact.mean[:, 0], exact.sd[:, 0]
    draws = {"z": mean + sd * (0.3 + 0.5 * np.random.default_rng(0).normal(size=(20_000, 40)))}
    truth = mean + sd * np.where(np.arange(40) < 30, 1.0, 1.3)
    row = compare(draws, exact, truth={"z": truth}).loc["z"]
    expected = {"mean_error": 0.3, "sd_ratio": 0.5, "kl": (0.09 + 0.25 - 1) / 2 + np.log(2), "coverage_90": 0.75}
    assert dict(row) == pytest.approx(expected, abs=0.005)


def test_every_form_of_fit_is_taken():
    guide, params = fitted_level()
    mcmc = MCMC(NUTS(level), num_warmup=300, num_samples=4000, progress_bar=False)
    mcmc.run(KEY, Y)
    table = compare(to_arviz(guide, KEY, params), mcmc)
    assert list(table.index) == ["step_sd", "z"] and (table["mean_error"] < 0.25).all()
    filtered = guide.filter(params | {"auto_scale_tril": 1e-6 * params["auto_scale_tril"]}, Y)
    exact = local_level(Y, np.exp(params["auto_loc"][0]), 0.5, solve=kalman_filter)
    assert compare(filtered, exact).loc["z", "kl"] < 1e-8


def test_what_does_not_line_up_is_refused():
    draws = {"a": np.ones((5, 2, 3)), "b": np.ones((5, 6))}
    with pytest.raises(ValueError, match="which site"):
        compare(draws, (np.ones(6), np.ones(6)))
    with pytest.raises(ValueError, match=r"\(2, 3\) in the fit, but \(3, 2\)"):
        compare(draws, {"a": np.ones((5, 3, 2))})
    with pytest.raises(ValueError, match="no site 'c'"):
        compare(draws, draws, sites="c")
    with pytest.raises(TypeError, match="not a fit"):
        compare(np.ones(3), draws)
