"""Fitting and comparing, as the tests all do it."""

from contextlib import contextmanager

import jax
import numpy as np
import optax
from numpyro import handlers
from numpyro.infer import SVI, Predictive, Trace_ELBO

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.parsing import Hints
from numpyro_vkf.guide import with_params
from numpyro_vkf.reference import kalman_smoother

KEY = jax.random.key(0)


def fit(model, *args, steps=0, guide_options=None, **kwargs):
    """A guide and its params after `steps` of SVI with the settings that the README shows."""
    guide = AutoVKF(model, **(guide_options or {}))
    svi = SVI(model, guide, optax.adam(0.01), Trace_ELBO())
    if not steps:
        return guide, svi.get_params(svi.init(KEY, *args, **kwargs))
    return guide, svi.run(KEY, steps, *args, progress_bar=False, **kwargs).params


def untrained(guide):
    """The params that `svi.init` gives a default guide for a model with no globals, without its compilations."""
    names = guide.encoder.weight_names(has_nonlinear_params=True)
    return {f"auto_{name}": x.value for name, x in guide.encoder.initial_weights(None, dict.fromkeys(names)).items()}


def unfitted(model, **guide_options):
    """A guide that has seen no data, and its `untrained` params."""
    guide = AutoVKF(model, **guide_options)
    return guide, untrained(guide)


def parse(model, *args, **guide_options):
    """The front end alone: no data are checked, and no numerics run."""
    parser = AutoVKF(model, **guide_options).parser
    return parser.structure(parser.trace(Arguments.of(args, {})), Hints()).parsed


def posterior_of(guide, params, *args):
    trained = with_params(guide, params)
    return trained.posterior(trained.parse(trained.trace(Arguments.of(args, {}))))


def stream(guide, params, lengths, *args, **kwargs):
    """`filter` on the first piece and `update` on the others, with the results joined."""
    pieces = zip(*(np.split(np.asarray(x), np.cumsum(lengths))[:-1] for x in args))
    results = [guide.filter(params, *next(pieces), **kwargs)]
    for piece in pieces:
        results.append(guide.update(params, results[-1], *piece, **kwargs))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *(now._replace(state=None) for now in results))


@contextmanager
def counting_compilations():
    """Yields a list that gains an entry each time JAX traces or compiles."""
    events = []

    def record(event, *_, **__):
        events.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


def moments(draws):
    draws = np.asarray(draws, float)
    return Moments(draws.mean(0), draws.std(0))


def draw_moments(guide, params, *args, count=4000, **kwargs):
    draws = guide.sample_posterior(KEY, params, *args, sample_shape=(count,), **kwargs)
    return {name: moments(value) for name, value in draws.items()}


def assert_close(found, exact, mean=0.05, sd=0.03, worst=3.0):
    """Bounds the RMS errors of the means, in exact sds, and of the log sds.

    No element may be `worst` times as far off, and none at either end of axis 0 three times.
    """
    exact_mean, exact_sd = (np.reshape(x, np.shape(found.mean)) for x in (exact.mean, exact.sd))
    errors = {"mean": ((found.mean - exact_mean) / exact_sd, mean), "log sd": (np.log(found.sd / exact_sd), sd)}
    for name, (error, bound) in errors.items():
        rms, largest = np.sqrt(np.mean(error**2)), np.max(np.abs(error))
        message = f"{name} error: RMS {rms:.4f}, largest {largest:.4f}, mean {np.mean(error):.4f}; bound {bound}"
        assert rms < bound and largest < worst * bound, message
        assert np.abs(np.atleast_1d(error)[[0, -1]]).max() < 3 * bound, f"at an end, {message}"


def local_level(y, step_sd, noise_sd, initial_mean=0.0, initial_sd=0.0, solve=kalman_smoother):
    return solve(
        np.asarray(y)[..., None],
        initial_mean=initial_mean,
        initial_covariance=initial_sd**2,
        transition_matrix=1.0,
        transition_covariance=step_sd**2,
        observation_matrix=1.0,
        observation_covariance=noise_sd**2,
    )


def noisy_walk(shape, step_sd=0.3, noise_sd=0.5, seed=0):
    random = np.random.default_rng(seed)
    return np.cumsum(step_sd * random.normal(size=shape), 0) + noise_sd * random.normal(size=shape)


def without_last(y, count):
    """With NaN in place of that many steps."""
    return np.concatenate([y[:-count], np.full_like(y[-count:], np.nan)])


def simulate(model, *args, seed=0, **fixed):
    draws = Predictive(handlers.condition(model, fixed), num_samples=1)(jax.random.key(seed), *args)
    return {name: value[0] for name, value in draws.items()}


def elbo(guide, params, *args, particles=1, **kwargs):
    """The stock ELBO. Where the guide is exact, any one draw gives the log evidence."""
    loss = Trace_ELBO(particles).loss
    return -float(jax.jit(lambda key: loss(key, params, guide.model, guide, *args, **kwargs))(KEY))
