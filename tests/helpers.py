"""Fitting and comparing, as the tests all do it."""

from contextlib import contextmanager

import jax
import numpy as np
import optax
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO

from benchmarks.grid import Moments
from numpyro_vkf import AutoVKF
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
    weights = guide.encoder.initial_weights(None, dict.fromkeys(guide.encoder.weight_names(has_coefficients=True)))
    return {f"auto_{name}": weight.value for name, weight in weights.items()}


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


def nuts_moments(model, *args, draws=4000, **options):
    mcmc = MCMC(NUTS(model, **options), num_warmup=400, num_samples=draws, progress_bar=False)
    mcmc.run(KEY, *args)
    return {name: moments(value) for name, value in mcmc.get_samples().items()}


def assert_close(found, exact, mean=0.05, sd=0.03):
    """The RMS error of the means, in exact sds, and the geometric mean of the sd ratios."""
    exact_mean, exact_sd = (np.reshape(x, np.shape(found.mean)) for x in (exact.mean, exact.sd))
    error = np.sqrt(np.mean(((found.mean - exact_mean) / exact_sd) ** 2))
    log_ratio = np.mean(np.log(found.sd / exact_sd))
    assert error < mean and abs(log_ratio) < sd, f"mean error {error:.3f}, sd ratio {np.exp(log_ratio):.3f}"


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


def elbo(guide, params, *args, particles=1, **kwargs):
    """The stock ELBO. Where the guide is exact, any one draw gives the log evidence."""
    loss = Trace_ELBO(particles).loss
    return -float(jax.jit(lambda key: loss(key, params, guide.model, guide, *args, **kwargs))(KEY))
