import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpyro import sample
from numpyro.infer import SVI, Trace_ELBO

from benchmarks.gpu import filter_kl
from numpyro_vkf import AutoVKF, FilterLoss, ModelError, ObservationLSTM
from numpyro_vkf.models import simulate_regression, time_varying_regression
from numpyro_vkf.reference import kalman_filter
from tests.helpers import KEY, assert_close, draw_moments, fit, local_level, noisy_walk, stream, untrained

ENCODER = ObservationLSTM(lambda x, y: jnp.stack([y, x], -1), hidden_size=24)


def train(model, encoder, steps, *args, loss=Trace_ELBO):
    guide = AutoVKF(model, encoder=encoder)
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, steps)), loss())
    start = svi.init(KEY, *args)
    return guide, svi.get_params(start), svi.run(KEY, steps, *args, init_state=start, progress_bar=False).params


@pytest.mark.xdist_group("regression")
@pytest.mark.parametrize("loss", [Trace_ELBO, FilterLoss])
def test_it_learns_the_kalman_filter_of_unseen_regressions(loss):
    guide, before, trained = train(time_varying_regression, ENCODER, 1500, *simulate_regression(KEY)[:2], loss=loss)
    unseen = simulate_regression(jax.random.key(1))
    assert filter_kl(guide, before, unseen) > 1
    assert filter_kl(guide, trained, unseen) < 0.003


def test_raw_units_gaps_and_globals():
    def model(y, seen):
        noise = sample("noise", dist.LogNormal(np.log(100.0), 0.02))
        level = 5000 + sample("level", dist.GaussianRandomWalk(50.0, len(y)))
        sample("y", dist.Normal(level, noise).mask(seen), obs=y)

    y, seen = noisy_walk(300, 50.0, 100.0), np.arange(300) % 7 > 1
    guide, _, params = train(model, ObservationLSTM(lambda y, _: y[:, None], 8), 4000, 5000 + y, seen)
    gappy = np.where(seen, y[::-1], np.nan)
    assert_close(
        draw_moments(guide, params, 5000 + gappy, seen, count=1000)["level"], local_level(gappy, 50, 100), 0.25, 0.07
    )
    now = guide.filter(params, np.where(seen, 5000 + gappy, -1e6), seen)
    exact = local_level(gappy, 50.0, 100.0, solve=kalman_filter)
    assert np.abs(now.log_predictive - exact.log_predictive).mean() < 0.05

    # The LSTM's memory is part of what `update` continues from. Its output is scaled up here so that it matters.
    params["auto_lstm_output"] = params["auto_lstm_output"].at[:8].multiply(100)
    whole, pieces = guide.filter(params, 5000 + gappy, seen), stream(guide, params, [297, 1, 1, 1], 5000 + gappy, seen)
    np.testing.assert_allclose(pieces.mean["level"], whole.mean["level"], atol=0.01 * whole.sd["level"].min())

    slopes = jax.jit(jax.grad(lambda params: FilterLoss().loss(KEY, params, model, guide, 5000 + y, seen)))(params)
    assert {name for name, slope in slopes.items() if slope.any()} == {name for name in params if "lstm" in name}


def test_filter_loss_is_minus_the_log_likelihood_for_an_exact_filter():
    def model(y):
        sample("y", dist.Normal(sample("level", dist.GaussianRandomWalk(0.3, len(y))), 0.5), obs=y)

    y, guide = noisy_walk(20), AutoVKF(model)
    loss = FilterLoss(num_particles=2).loss(KEY, untrained(guide), model, guide, y)
    assert -loss == pytest.approx(local_level(y, 0.3, 0.5).log_likelihood, abs=1e-3)
    with pytest.raises(ModelError, match="needs an AutoVKF"):
        FilterLoss().loss(KEY, {}, model, model, y)


def test_features_of_the_wrong_shape():
    encoder = ObservationLSTM(lambda x, y: jnp.stack([y, x]))
    with pytest.raises(ModelError, match=r"\(2, 10, 3\).*needs \(10, 3, features\)"):
        fit(time_varying_regression, *simulate_regression(KEY, 3, 10)[:2], guide_options={"encoder": encoder})
