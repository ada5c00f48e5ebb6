"""Subsampled plates, batches handed to `svi.update`, and panels that are worked through in chunks."""

import itertools
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF, ModelError, trained
from numpyro_vkf.reference import kalman_filter, kalman_smoother
from numpyro_vkf.variational import sampling
from tests.helpers import KEY, assert_close, draw_moments, elbo, fit, local_level, moments, noisy_walk, untrained

STEP, NOISE = 0.3, 0.5
Y = noisy_walk((12, 4))


def local_levels(series, y, size, step_sd=STEP):
    def step(level, y):
        with series():
            level = sample("level", dist.Normal(level, step_sd))
            sample("y", dist.Normal(level, NOISE), obs=y)
        return level, None

    scan(step, jnp.zeros(size), y)


def plate_outside(y, batch=2):
    with (series := plate("series", y.shape[1], subsample_size=batch)) as chosen:
        pass
    local_levels(lambda: series, jnp.asarray(y)[:, chosen], len(chosen))


def plate_inside(y, batch=2):
    def step(level, y):
        with plate("series", len(y), subsample_size=batch):
            level = sample("level", dist.Normal(level, STEP))
            sample("y", dist.Normal(level, NOISE), obs=numpyro.subsample(y, event_dim=0))
        return level, None

    scan(step, jnp.zeros(batch), y)


def plate_from_the_guide(y):
    plate_outside(y, batch=None)


@pytest.mark.filterwarnings("ignore:Found plate statements")  # NumPyro does not see a plate inside a scan
@pytest.mark.parametrize("model", [plate_outside, plate_inside, plate_from_the_guide])
@pytest.mark.small
def test_each_minibatch_elbo_is_its_series_evidence_scaled_up(model):
    """The guide is exact here, so the estimate takes one value for each pair of series, and their mean is the whole."""
    create_plates = (lambda y: plate("series", 4, subsample_size=2)) if model is plate_from_the_guide else None
    guide, params = fit(model, Y, guide_options={"create_plates": create_plates})
    each = local_level(Y, STEP, NOISE).log_likelihood
    expected = np.array([2 * (each[i] + each[j]) for i, j in itertools.combinations(range(4), 2)])
    found = -jax.lax.map(lambda key: Trace_ELBO().loss(key, params, model, guide, Y), jax.random.split(KEY, 600))
    nearest = np.abs(found[:, None] - expected).argmin(1)
    np.testing.assert_allclose(found, expected[nearest], atol=1e-3)
    assert np.bincount(nearest).min() > 70 and expected.mean() == pytest.approx(each.sum())
    if model is plate_inside:
        with pytest.raises(ModelError, match="every member of plate 'series'.*subsample_size=None"):
            guide.median(params)
    if model is plate_outside:
        assert_close(draw_moments(guide, params)["level"], local_level(Y, STEP, NOISE))
        with pytest.raises(ModelError, match="different members of plate 'series'"):
            Predictive(model, guide=guide, params=params, num_samples=2)(KEY, Y)


def test_batches_from_a_memory_map_give_the_globals_of_the_whole(tmp_path):
    def model(y, total):
        step_sd = sample("step_sd", dist.LogNormal(0.0, 1.0))
        local_levels(lambda: plate("series", total, subsample_size=y.shape[1]), y, y.shape[1], step_sd)

    data = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (400, 20))
    data[:] = noisy_walk((20, 400)).T
    random, guide = np.random.default_rng(0), AutoVKF(model)
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.02, 1500)), Trace_ELBO(), total=400)
    state, update = svi.init(KEY, data[:20].T), jax.jit(svi.update)
    for _ in range(1500):
        state, _ = update(state, data[random.choice(400, 20, replace=False)].T)

    grid = np.linspace(0.26, 0.34, 41)
    log_density = [local_level(data.T, sd, NOISE, solve=kalman_filter).log_likelihood.sum() for sd in grid]
    weights = jax.nn.softmax(log_density - np.max(log_density) + dist.LogNormal(0.0, 1.0).log_prob(grid))
    exact = Moments(weights @ grid, np.sqrt(weights @ (grid - weights @ grid) ** 2))
    found = draw_moments(guide, svi.get_params(state), data[:3].T, total=400)
    assert_close(found["step_sd"], exact, mean=0.5, sd=0.2)
    assert found["level"].mean.shape == (20, 3)
    with pytest.raises(ModelError, match="trained on minibatches"):
        guide.median(svi.get_params(state), None, total=400)


@pytest.mark.small
def test_handlers_scale_serves_as_a_subsampled_plate():
    def model(y):
        with handlers.scale(scale=5.0), plate("series", y.shape[1]):
            level = sample("level", dist.GaussianRandomWalk(STEP, len(y)))
            sample("y", dist.Normal(level, NOISE).to_event(1), obs=y.T)

    assert elbo(*fit(model, Y), Y) == pytest.approx(5 * local_level(Y, STEP, NOISE).log_likelihood.sum(), abs=1e-2)


@pytest.mark.parametrize(
    ("outside", "message"), [("level", "'series' is subsampled"), ("y", "'y' lies outside the subsampled plate")]
)
def test_a_site_outside_the_subsampled_plate_is_refused(outside, message):
    def model(y):
        series = plate("series", 40, subsample_size=4)

        def step(level, y):
            with nullcontext() if outside == "level" else series:
                level = sample("level", dist.Normal(level, STEP))
            with nullcontext() if outside == "y" else series:
                sample("y", dist.Normal(level, NOISE), obs=y)
            return level, None

        with series:
            start = sample("start", dist.Normal())
        scan(step, start, y)

    with pytest.raises(ModelError, match=message):
        fit(model, Y)


def series_first(y, centre=False, count=False):
    offset = sample("offset", dist.Normal(0.0, 1e-3))
    with plate("series", len(y)):
        level = sample("level", dist.GaussianRandomWalk(STEP, y.shape[1]))
        sample("y", dist.Normal(offset + level, NOISE).to_event(1), obs=y - y.max() if centre else y)
    if count:
        deterministic("high", jnp.sum(level[:, -1] > 3))
    deterministic("offsets", offset + 0 * level.T)


@pytest.mark.small
def test_a_large_panel_is_answered_in_chunks(monkeypatch):
    monkeypatch.setattr(trained, "DRAWN_AT_ONCE", 50)
    monkeypatch.setattr(trained, "FILTERED_AT_ONCE", 50)
    monkeypatch.setattr(sampling, "_NUMBERS_ON_DEVICE", 100_000)
    y, guide = noisy_walk((11, 11)), AutoVKF(series_first)
    params = untrained(guide) | {
        "auto_loc": np.zeros(1),
        "auto_scale_tril": 1e-3 * np.eye(1),
        "auto_tails": np.zeros((1, 2)),
        "auto_coupling": np.zeros((2, 1, 1)),
        "auto_support_of_offset": np.array(0.5),
    }

    draws = guide.sample_posterior(KEY, params, y.T, sample_shape=(4000,))
    assert isinstance(draws["level"], np.ndarray) and guide.parser.recent[0].ssm.shape[1] == 4
    assert_close(moments(draws["level"].mT), local_level(y, STEP, NOISE, solve=kalman_smoother))
    np.testing.assert_array_equal(draws["offsets"], np.broadcast_to(draws["offset"][:, None, None], (4000, 11, 11)))
    assert len(np.unique(draws["offset"])) > 3900
    assert np.abs(np.corrcoef(draws["level"][..., -1].T) - np.eye(11)).max() < 0.07

    now, exact = guide.filter(params, y[:10].T), local_level(y, STEP, NOISE, solve=kalman_filter)
    np.testing.assert_allclose(now.mean["level"], exact.mean[:10, :, 0], atol=1e-3)
    np.testing.assert_allclose(guide.update(params, now, y[10:].T).mean["level"], exact.mean[10:, :, 0], atol=1e-3)

    pieces, step = [], trained.Trained._update
    monkeypatch.setattr(trained.Trained, "_update", lambda *args: (pieces.append(args[2]), step(*args))[1])
    later = guide.update(params, guide.filter(params, y[:3].T), y[3:10].T)
    assert len(pieces) > 1 and all(len(piece.args[0]) < 11 for piece in pieces)
    np.testing.assert_allclose(later.mean["level"], exact.mean[3:10, :, 0], atol=1e-3)
    np.testing.assert_allclose(guide.update(params, later, y[10:].T).mean["level"], exact.mean[10:, :, 0], atol=1e-3)

    np.testing.assert_array_equal(jax.jit(lambda: guide.filter(params, y[:10].T))().mean["level"], now.mean["level"])

    centred = guide.filter(params, y.T, centre=True)  # a chunk would have another maximum
    exact = local_level(y - y.max(), STEP, NOISE, solve=kalman_filter)
    np.testing.assert_allclose(centred.mean["level"], exact.mean[..., 0], atol=1e-3)
    assert guide.sample_posterior(KEY, params, 9 + y.T, count=True)["high"] == 11
