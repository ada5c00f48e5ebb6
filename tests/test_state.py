"""An answer depends on the arguments and params of its call, and on nothing that came before."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Predictive, Trace_ELBO

from numpyro_vkf import AutoVKF, ModelError, ObservationLSTM, load, save
from numpyro_vkf.diagnostics.fit import find_fit
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.data_hash import content, data_hash
from numpyro_vkf.online.forms import form_of
from numpyro_vkf.reference import kalman_filter
from tests.helpers import KEY, assert_close, draw_moments, elbo, fit, local_level, noisy_walk, unfitted

pytestmark = [pytest.mark.small, pytest.mark.xdist_group("state")]
STEPS = 20
Y = noisy_walk(STEPS)


def level(y, noise=0.5, step_sd=0.3):
    step_sd = sample("step_sd", dist.LogNormal(-1.0, 1.0)) if step_sd is None else step_sd

    def step(z, y):
        z = sample("z", dist.Normal(z, step_sd))
        sample("y", dist.Normal(z, noise), obs=y)
        return z, None

    scan(step, 0.0, y, length=STEPS if y is None else len(y))


def assert_answers_for(y, guide, params, *args, noise=0.5, **kwargs):
    exact = local_level(y, 0.3, noise)
    np.testing.assert_allclose(guide.median(params, *args, **kwargs)["z"], exact.mean[:, 0], atol=1e-3)
    assert guide.filter(params, *args, **kwargs).log_predictive.sum() == pytest.approx(exact.log_likelihood, abs=1e-2)


@dataclass
class Holder:
    y: np.ndarray


# From an array to a model that reads it, and that model's arguments.
WAYS_IN = {
    "an argument": lambda y: (level, (y,)),
    "a view": lambda y: (level, (y[:],)),
    "a dict": lambda y: (lambda data: level(data["y"][0]), ({"y": [y]},)),
    "an object": lambda y: (lambda data: level(data.y), (Holder(y),)),
    "a table": lambda y: (lambda data: level(data["y"].to_numpy()), (pd.DataFrame({"y": y}, copy=False),)),
    "a closure": lambda y: (lambda: level(y), ()),
    "a closure in a jit": lambda y: (lambda: level(jax.jit(lambda: jax.jit(lambda: y + jnp.zeros(()))())()), ()),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.quick
def test_an_array_that_is_edited_in_place(way, dtype):
    y = Y.astype(dtype)
    model, args = WAYS_IN[way](y)
    guide, params = fit(model, *args)
    assert_answers_for(Y, guide, params, *args)
    y += 5
    for asked in (guide, AutoVKF(model)):
        assert_answers_for(Y + 5, asked, params, *args)
    if args:  # the guide has its own copy of the training data
        assert_answers_for(Y, guide, params)


def test_training_again_on_an_array_that_was_edited():
    y, guide = Y.copy(), AutoVKF(level)
    svi = SVI(level, guide, optax.adam(0.01), Trace_ELBO())
    for factor in (1, 4):
        y *= factor
        loss = svi.run(KEY, 2, y, progress_bar=False).losses[-1]
        assert -loss == pytest.approx(local_level(y, 0.3, 0.5).log_likelihood, abs=1e-2)


def test_an_option_that_changes():
    guide, params = fit(level, Y)
    assert_answers_for(Y, guide, params, Y, 3.0, noise=3.0)
    with pytest.raises(ModelError, match=r"\['noise'\] differ"):
        guide.median(params, None, 3.0)
    SVI(level, guide, optax.adam(0.01), Trace_ELBO()).init(KEY, Y, 3.0)
    with pytest.raises(ModelError, match="fitted again"):
        guide.median(params)


def test_an_option_and_a_closure_that_change_between_updates():
    noise = np.array([0.5])
    guide, params = unfitted(lambda y, factor=1.0: level(y, factor * noise[0]))
    now = guide.filter(params, Y[:10])
    for noise[0], factor in [(0.5, 1.0), (0.5, 4.0), (1.5, 4.0), (0.5, 1.0)]:
        sd = np.append(np.full(10, 0.5), noise[0] * factor)[:, None, None]
        exact = local_level(Y[:11], 0.3, sd, solve=kalman_filter).mean[-1, 0]
        assert guide.update(params, now, Y[10:11], factor).mean["z"][0] == pytest.approx(exact, abs=1e-4)


class Settings:
    def __init__(self):
        self._sd = np.array([0.5])

    @property
    def sd(self):
        return self._sd[0]


def reaching(settings):
    """Models that read `settings._sd` without naming it."""
    prior = dist.Normal(0.0, settings._sd)

    def with_an_attribute(y):
        level(y, with_an_attribute.sd[0])

    with_an_attribute.sd = settings._sd
    return {
        "a property": lambda y: level(y, settings.sd),
        "vars": lambda y: level(y, *vars(settings).values()),
        "a distribution": lambda y: level(y, prior.scale[0]),
        "a handler": numpyro.handlers.scale(level, scale=settings._sd),
        "a function's attribute": with_an_attribute,
    }


@pytest.mark.parametrize("way", reaching(Settings()))
def test_update_sees_an_edit_however_the_model_reaches_it(way):
    model = reaching(settings := Settings())[way]
    before = form_of(Arguments((Y,), {}), (model,))
    assert form_of(Arguments((Y,), {}), (model,)).constants == before.constants
    settings._sd[0] = 5.0
    assert form_of(Arguments((Y,), {}), (model,)).constants != before.constants


def test_update_does_not_look_inside_other_libraries():
    assert len(form_of(Arguments((Y,), {}), (lambda y: pytest.approx(optax.adam(y)),)).structure) < 20


def test_the_model_gets_its_dicts_in_their_own_order_and_its_options_themselves():
    chosen = Settings.sd

    def model(data, mode, **more):
        assert mode is chosen and list(more) == ["b", "a"]
        first, second = data.values()
        level(first - 2 * second)

    data, (guide, params) = {"z": Y + 2, "a": np.ones(STEPS)}, unfitted(model)
    assert_answers_for(Y, guide, params, data, chosen, b=1, a=2)
    now = guide.filter(params, {name: x[:-1] for name, x in data.items()}, chosen, b=1, a=2)
    for piece in ({"z": Y[-1:] + 2, "a": np.ones(1)}, {"a": Y[-1:] + 2, "z": np.ones(1)}):
        found = guide.update(params, now, piece, chosen, b=1, a=2).mean["z"][0]
        assert found == pytest.approx(local_level(Y, 0.3, 0.5).mean[-1, 0], abs=1e-4)


def test_other_arguments_with_no_observations():
    def model(y, x, link=jnp.sin, prior=dist.Normal(0.0, 0.5), **options):  # noqa: B008
        level(None if y is None else y + 0 * link(x), options.get("sd", prior.scale))

    x = np.arange(1.0 * STEPS)
    guide, params = fit(model, Y, x)
    assert_answers_for(Y, guide, params, None, x, prior=dist.Normal(0.0, 0.5))
    for options in ({"link": lambda x: x}, {"prior": dist.Cauchy(0.0, 0.5)}, {"sd": 9.0}):
        with pytest.raises(ModelError, match="not theirs"):
            guide.median(params, None, x, **options)
    jitted = jax.jit(lambda x: guide.sample_posterior(KEY, params, None, x)["z"])
    np.testing.assert_allclose(jitted(x), guide.sample_posterior(KEY, params)["z"], atol=1e-4)
    with pytest.raises(Exception, match="not theirs"):
        jax.block_until_ready(jitted(x + 1))


def test_features_that_only_the_encoder_reads():
    def model(y, hint):
        level(y)

    encoder, hint = ObservationLSTM(lambda y, hint: hint[:, None], 4), Y.copy()
    guide, params = fit(model, Y, hint, guide_options={"encoder": encoder})
    params = {name: x + 0.1 * ("lstm" in name) for name, x in params.items()}
    before = guide.median(params, Y, hint)["z"]
    hint += 1
    after = guide.median(params, Y, hint)["z"]
    np.testing.assert_allclose(after, AutoVKF(model, encoder=encoder).median(params, Y, hint.copy())["z"], atol=1e-4)
    assert np.abs(after - before).max() > 0.01


@pytest.mark.quick
def test_a_state_keeps_its_meaning_after_another_init():
    svi = SVI(level, AutoVKF(level), optax.adam(0.01), Trace_ELBO(), step_sd=None)
    update = jax.jit(svi.update)
    state, _ = update(svi.init(KEY, Y), Y)
    expected = jax.device_get((svi.get_params(state), svi.get_params(update(state, Y)[0])))
    update(svi.init(KEY, 8 * Y[::-1]), Y)
    found = svi.get_params(state), svi.get_params(jax.jit(lambda state: svi.update(state, Y))(state)[0])
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), found, expected)


def test_predictive_on_a_loaded_guide(tmp_path):
    trained, params = fit(level, Y, step_sd=None)
    save(tmp_path / "guide.npz", trained, params)
    loaded = load(tmp_path / "guide.npz", guide := AutoVKF(level))
    new = Y[::-1] + 1
    found, expected = (
        Predictive(level, guide=asked, params=given, num_samples=5, return_sites=["z"])(KEY, new, step_sd=None)["z"]
        for asked, given in [(guide, loaded), (trained, params)]
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
    predictive = Predictive(level, guide=guide, params=loaded, num_samples=5)
    with pytest.raises(ModelError, match="trained with the global site 'step_sd'"):
        predictive(KEY, new)
    with pytest.raises(ModelError, match="No observed site"):  # it must not take up the data of its last call
        predictive(KEY, None, step_sd=None)


def test_training_data_are_known_by_all_of_their_content():
    y = noisy_walk(100_000)
    for place in (0, 1, 54_321, -1):
        edited = y.copy()
        edited[place] += 0.01
        assert content(edited) != content(y)
    assert content(y[::-1]) != content(y) == content(jnp.asarray(y)) == content(pd.Series(y))

    guide, params = fit(level, Y, step_sd=None)
    calls = [(Y, 0.5), (jnp.asarray(Y), 0.5), (Y, 0.6), (Y + 1e-3 * (np.arange(STEPS) == 7), 0.5)]
    is_new = [find_fit(guide, params, args, {"step_sd": None}, None, 1, False).keeps_globals for args in calls]
    assert is_new == [False, False, True, True]

    closed_over = Y.copy()
    parser = AutoVKF(lambda x: level(closed_over, x.mean())).parser
    hashes = [data_hash(parser.trace(Arguments.of((x,), {}))).tobytes() for x in (np.ones(3), jnp.ones(3))]
    closed_over[7] += 1
    assert hashes[0] == hashes[1] != data_hash(parser.trace(Arguments.of((np.ones(3),), {}))).tobytes()


def test_a_masked_array_is_refused_unless_the_model_reads_its_mask():
    def with_mask(y):
        z = sample("z", dist.GaussianRandomWalk(0.3, len(y)))
        sample("y", dist.Normal(z, 0.5).mask(~np.ma.getmaskarray(y)), obs=np.ma.filled(y, 0.0))

    masked = np.ma.masked_equal(np.where(np.arange(STEPS) == 10, -999.0, Y), -999.0)
    guide, params = unfitted(level)
    now = guide.update(params, guide.filter(params, Y), Y[:1])
    for call in (lambda: guide.filter(params, masked), lambda: guide.update(params, now, masked[10:11])):
        with pytest.raises(ModelError, match="masked array"):
            call()
    guide, params = unfitted(with_mask)
    assert_answers_for(masked.filled(np.nan), guide, params, masked)
    now = guide.update(params, guide.filter(params, masked[:9]), masked[9:10])
    np.testing.assert_allclose(guide.update(params, now, masked[10:11]).mean["z"], now.mean["z"], atol=1e-5)


def test_caches_are_bounded_and_change_no_result():
    guide, params = unfitted(level)
    first = guide.sample_posterior(KEY, params, Y)["z"]
    for seed in range(1, 8):
        guide.sample_posterior(KEY, params, noisy_walk(STEPS, seed=seed))
    assert len(guide.parser.recent) == 3 and len(guide._caches.approximations.values()) == 6
    for _ in range(2):
        np.testing.assert_array_equal(guide.sample_posterior(KEY, params, Y)["z"], first)
    assert guide.prototype is None


def test_threads_share_a_guide():
    guide, params = fit(level, Y)
    series = [noisy_walk(STEPS, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda y: assert_answers_for(y, guide, params, y), series))
    assert not numpyro.primitives._PYRO_STACK


@pytest.mark.quick
def test_float64_switched_on_and_off_in_a_running_process():
    def model(counts):
        sample("counts", dist.Poisson(jnp.exp(sample("z", dist.GaussianRandomWalk(0.3, len(counts))))), obs=counts)

    counts = np.random.default_rng(0).poisson(2.0, STEPS)
    guide, params = fit(model, counts)
    expected = draw_moments(guide, params)["z"]
    with jax.enable_x64():
        assert guide.sample_posterior(KEY, params)["z"].dtype == np.float64
        assert_close(draw_moments(guide, params)["z"], expected, mean=0.06, sd=0.04)
        assert np.isfinite(elbo(guide, params, counts))
    assert guide.sample_posterior(KEY, params)["z"].dtype == np.float32
