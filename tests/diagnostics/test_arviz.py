import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import plate, sample

from numpyro_vkf import to_arviz
from tests.helpers import KEY, fit, noisy_walk


def model(y, seen):
    with plate("effects", 6):
        effects = sample("effect", dist.Normal())
    with plate("shops", 6):
        walk = sample("walk", dist.GaussianRandomWalk(0.3, 6))
    level = numpyro.deterministic("level", walk.T + effects.mean())
    sample("y", dist.Normal(level, 0.5).mask(seen), obs=y)


def test_axes_are_named_by_what_they_are_and_not_by_their_size(tmp_path):
    y, seen, dates = noisy_walk((6, 6)), jnp.eye(6) == 0, pd.date_range("2020-01-01", periods=6)
    guide, params = fit(model, y, seen)
    tree = to_arviz(guide, KEY, params, model_args=(y, seen), num_draws=200, coords={"time": dates})
    posterior, observed = tree["posterior"], tree["observed_data"]["y"]
    assert posterior["walk"].dims == ("chain", "draw", "shops", "time")
    assert posterior["level"].dims == ("chain", "draw", "time", "shops")
    assert posterior["effect"].dims == ("chain", "draw", "effects")
    assert observed.dims == ("time", "shops")
    assert (observed["time"].values == dates.values).all()
    np.testing.assert_allclose(observed, np.where(seen, y, np.nan), rtol=1e-6)

    summary = az.summary(tree, var_names=["effect"], round_to=6)
    np.testing.assert_allclose(summary["mean"].astype(float), posterior["effect"].mean(("chain", "draw")), atol=1e-5)
    tree.to_netcdf(str(tmp_path / "posterior.nc"))
    np.testing.assert_array_equal(
        az.from_netcdf(str(tmp_path / "posterior.nc"))["posterior"]["walk"], posterior["walk"]
    )

    renamed = to_arviz(guide, KEY, params, num_draws=200, dims={"effect": ["weekday"]})
    assert renamed["posterior"]["effect"].dims == ("chain", "draw", "weekday")
