"""`filter` and `update` against Kalman libraries, a particle filter and an extended Kalman filter. All are warm.

    python -m benchmarks.filter_speed [linear] [volatility] [update]

It needs the `bench` extra. Every side knows the model's parameters, and gives the state's means and covariances and
the log likelihood.
"""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from jax import Array, lax
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO

from benchmarks.scalar_models import CASES, Case
from benchmarks.timing import race, rms_error, run_parts
from numpyro_vkf import AutoVKF
from numpyro_vkf.reference import kalman_filter

KEY, STEPS, SERIES = jax.random.key(0), 200, 1000
STEP_SD, NOISE_SD, MEMORY = 0.3, 0.5, 0.95  # the first and the last are also those of the volatility case
SCORED = 40  # series that are held against a grid


def ready(model: Any, *data: Any) -> tuple[AutoVKF, dict]:
    svi = SVI(model, guide := AutoVKF(model, filter_quantiles=()), optax.adam(0.01), Trace_ELBO())
    return guide, svi.get_params(svi.init(KEY, *data))  # a filter needs no training


def guide_jobs(guide: AutoVKF, params: dict, *data: Any) -> dict:
    def moments(params: dict, *data: Any) -> tuple:
        now = guide.filter(params, *data)
        size = now.pair_mean.shape[-1] // 2
        return now.mean["z"], now.pair_covariance[..., size:, size:], now.log_predictive.sum(0)

    def on_unread_data() -> tuple:
        guide.parser = dataclasses.replace(guide.parser)  # with an empty cache, it reads the model and the data again
        return moments(params, *data)

    return {
        "AutoVKF, jitted": partial(jax.jit(moments), params, *data),
        "AutoVKF, a first call on the data": on_unread_data,
        "AutoVKF, a later call": partial(moments, params, *data),
    }


def report(title: str, seconds: dict[str, float], errors: dict[str, float]) -> None:
    print(f"\n{title}\n| Filter | ms | Times ours | RMS error of the mean, in sds |")
    ours = next(iter(seconds.values()))
    for name, value in seconds.items():
        print(f"| {name} | {1e3 * value:.4g} | {value / ours:.2f} | {errors[name]:.2g} |", flush=True)


def regression(x: Array, y: Array) -> None:
    series = plate("series", y.shape[1])

    def step(previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        with series:
            z = sample("z", dist.Normal(MEMORY * previous, STEP_SD).to_event(1))
            sample("y", dist.Normal((z * inputs[0]).sum(-1), NOISE_SD), obs=inputs[1])
        return z, None

    with series:
        start = sample("start", dist.Normal().expand(x.shape[2:]).to_event(1))
    scan(step, start, (x, y))


def with_dynamax(x: Array, y: Array) -> tuple:
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    eye = jnp.eye(x.shape[-1])
    first = (MEMORY**2 + STEP_SD**2) * eye  # it observes its first state
    system = make_lgssm_params(eye[0] * 0, first, MEMORY * eye, STEP_SD**2 * eye, x[:, None], jnp.eye(1) * NOISE_SD**2)
    found = lgssm_filter(system, y[:, None])
    return found.filtered_means, found.filtered_covariances, found.marginal_loglik


def with_cuthbert(x: Array, y: Array) -> tuple:
    import cuthbert
    from cuthbert.gaussian import kalman

    eye = jnp.eye(x.shape[-1])
    steps = kalman.build_filter(
        0 * eye[0],
        eye,
        lambda _: (MEMORY * eye, 0 * eye[0], STEP_SD * eye),
        lambda row: (row[0][None], jnp.zeros(1), NOISE_SD * jnp.eye(1), row[1][None]),
    )
    found = cuthbert.filter(steps, (x, y), steps.init_prepare())
    return found.mean[1:], found.chol_cov[1:], found.log_normalizing_constant


def linear() -> None:
    for size, series in {1: SERIES, 4: SERIES, 13: SERIES // 10, 52: SERIES // 100}.items():
        random = np.random.default_rng(size)
        x, y = (jnp.asarray(random.normal(size=shape)) for shape in [(STEPS, series, size), (STEPS, series)])
        jobs = guide_jobs(*ready(regression, x[:, :10], y[:, :10]), x, y)
        for name, peer in {"dynamax": with_dynamax, "cuthbert": with_cuthbert}.items():
            jobs[name] = partial(jax.jit(jax.vmap(peer, 1, (1, 1, 0))), x, y)
        exact = kalman_filter(
            y[..., None],
            initial_mean=np.zeros(size),
            initial_covariance=1.0,
            transition_matrix=MEMORY,
            transition_covariance=STEP_SD**2,
            observation_matrix=x[:, :, None],
            observation_covariance=NOISE_SD**2,
        )
        results, seconds = race(jobs, rounds=2, repeats=3)
        errors = {name: rms_error(found[0], exact) for name, found in results.items()}
        report(f"{series} linear series of {STEPS} steps, state size {size}", seconds, errors)


@partial(jax.jit, static_argnums=1)
def bootstrap_filter(y: Array, count: int) -> tuple[Array, Array]:
    """With systematic resampling at every step, in linear time. A few series at a time stay in the cache."""

    def step(particles: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple]:
        move_key, resample_key = jax.random.split(inputs[1])
        particles = MEMORY * particles + STEP_SD * jax.random.normal(move_key, (count,))
        weights = jax.nn.softmax(-0.5 * (particles + inputs[0] ** 2 * jnp.exp(-particles)))
        ends = jnp.ceil(count * jnp.cumsum(weights) - jax.random.uniform(resample_key)).astype(int)
        parents = jnp.cumsum(jnp.zeros(count, int).at[ends[:-1]].add(1, mode="drop"))
        return particles[parents], (mean := weights @ particles, weights @ (particles - mean) ** 2)

    def one(inputs: tuple[Array, Array]) -> tuple:
        keys = jax.random.split(inputs[1], len(y) + 1)
        return lax.scan(step, jax.random.normal(keys[0], (count,)), (inputs[0], keys[1:]))[1]

    return jax.tree.map(jnp.transpose, lax.map(one, (y.T, jax.random.split(KEY, y.shape[1])), batch_size=8))


def volatility() -> None:
    model = CASES["volatility"]
    y = jnp.asarray(model.simulate(STEPS, SERIES)[0])
    exact, jobs = model.exact(y[:, :SCORED]).filtered, guide_jobs(*ready(model, y[:, :10]), y)
    ours = rms_error(jobs["AutoVKF, jitted"]()[0][:, :SCORED], exact)
    count = round(1000 * (rms_error(bootstrap_filter(y[:, :SCORED], 1000)[0], exact) / ours) ** 2)
    results, seconds = race(jobs | {f"{count} particles": partial(bootstrap_filter, y, count)}, rounds=3)
    errors = {name: rms_error(found[0][:, :SCORED], exact) for name, found in results.items()}
    report(f"{SERIES} volatility series of {STEPS} steps", seconds, errors)


def extended_kalman_step(case: Case, belief: tuple[Array, Array], y: Array) -> tuple[tuple[Array, Array], Array]:
    """The next belief, and the log predictive density."""
    mean, slope = case.transition(belief[0]).mean, jax.jacfwd(lambda z: case.transition(z).mean)(belief[0])
    covariance = slope @ belief[1] @ slope.T + jnp.diag(case.transition(mean).variance)
    loading, predicted = jax.jacfwd(lambda z: case.observation(z).mean)(mean), case.observation(mean)
    total = loading @ covariance @ loading.T + jnp.diag(predicted.variance)
    gain = jnp.linalg.solve(total, loading @ covariance).T
    belief = mean + gain @ (y[0] - predicted.mean), covariance - gain @ total @ gain.T
    return belief, dist.MultivariateNormal(predicted.mean, total).log_prob(y[0])


def update() -> None:
    one_update("linear", Case(lambda z: dist.Normal(MEMORY * z, STEP_SD), lambda z: dist.Normal(z, NOISE_SD)))
    one_update("count", CASES["sparse-counts"])


def one_update(kind: str, model: Case) -> None:
    y, step = model.simulate(STEPS, 1)[0], jax.jit(partial(extended_kalman_step, model))
    (guide, params), rows = ready(model, y), y[:, None]
    first = guide.filter(params, rows[0])

    def ours() -> list:
        now = first
        return [np.asarray((now := guide.update(params, now, row)).mean["z"]) for row in rows[1:]]

    def theirs(start: tuple = step((jnp.zeros(1), jnp.eye(1)), rows[0])[0]) -> list:
        belief = start
        return [np.asarray((belief := step(belief, row)[0])[0]) for row in rows[1:]]

    results, seconds = race({"AutoVKF": ours, "Extended Kalman": theirs}, rounds=15)
    exact = jax.tree.map(lambda x: x[1:], model.exact(y).filtered)
    errors = {name: rms_error(means, exact) for name, means in results.items()}
    report(
        f"One update of one {kind} series, with its mean read", {n: x / (STEPS - 1) for n, x in seconds.items()}, errors
    )


if __name__ == "__main__":
    run_parts(__doc__, linear, volatility, update)
