"""400 draws for each of 500 new Poisson series of 200 steps, against NUTS on each. Both sides are warm.

    python -m benchmarks.new_series [shared] [own]

The series either share their step's scale, or each has its own scale and intercept. NUTS is given the true globals,
adapts anew on each series, and has its sampling scaled to 400 effective draws of the worst step. It runs on some of
the series, and its time is scaled to all. Errors are against `refine`, given the true globals. The ablation refits at
every draw what the guide would store, and takes a tenth of the draws.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from jax import Array, lax
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS, SVI, Trace_ELBO
from scipy.signal import lfilter

from benchmarks.grid import Moments
from benchmarks.scalar_models import Case
from benchmarks.timing import rms_error, run_parts
from numpyro_vkf import AutoVKF, posterior, refine

KEY, STEPS, SERIES, DRAWS, MEMORY, STEP_SD = jax.random.key(0), 200, 500, 400, 0.95, 0.3
NUTS_SERIES, NUTS_STEPS = 10, 1000  # of warm-up, and again of sampling
TRUTH = Case(lambda z: dist.Normal(MEMORY * z, STEP_SD), lambda z: dist.Poisson(jnp.exp(z)))


def with_a_shared_scale(y: Array, step_sd: Any = STEP_SD) -> None:
    step_sd = sample("step_sd", dist.HalfNormal(1.0)) if step_sd is None else step_sd
    series = plate("series", y.shape[1])

    def step(previous: Array, y: Array) -> tuple[Array, None]:
        with series:
            z = sample("z", dist.Normal(MEMORY * previous, step_sd))
            sample("y", dist.Poisson(jnp.exp(z)), obs=y)
        return z, None

    with series:
        start = sample("start", dist.Normal())
    scan(step, start, y)


def with_own_scales(y: Array, typical: Any = STEP_SD) -> None:
    typical = sample("typical", dist.HalfNormal(1.0)) if typical is None else typical
    series = plate("series", y.shape[1])
    with series:
        step_sd, intercept = (
            sample("step_sd", dist.LogNormal(jnp.log(typical), 0.3)),
            sample("intercept", dist.Normal()),
        )
        start = sample("start", dist.Normal())

    def step(previous: Array, y: Array) -> tuple[Array, None]:
        with series:
            z = sample("z", dist.Normal(MEMORY * previous, step_sd))
            sample("y", dist.Poisson(jnp.exp(intercept + z)), obs=y)
        return z, None

    scan(step, start, y)


def simulate_own_scales(seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    steps = STEP_SD * random.lognormal(0, 0.3, SERIES) * random.normal(size=(STEPS, SERIES))
    z = lfilter([1], [1, -MEMORY], steps, axis=0, zi=MEMORY * random.normal(size=(1, SERIES)))[0]
    return random.poisson(np.exp(random.normal(size=SERIES) + z))


def time_nuts(model: Callable, y: np.ndarray) -> tuple[float, np.ndarray]:
    """Seconds for each series, and the means of the first 400 effective draws, or of all if there are fewer."""
    kernel = NUTS(model)
    first = kernel.init(KEY, NUTS_STEPS, model_args=(y[:, :1],))

    @jax.jit
    def run(state: Any, y: Array) -> tuple[Any, Array]:
        def step(state: Any, _: None) -> tuple[Any, Array]:
            return (state := kernel.sample(state, (y,), {})), state.z["z"]

        energy, slope = jax.value_and_grad(kernel._potential_fn_gen(y))(state.z)
        return lax.scan(step, state._replace(potential_energy=energy, z_grad=slope), length=NUTS_STEPS)

    jax.block_until_ready(run(run(first, y[:, :1])[0], y[:, :1]))
    seconds, means = [], []
    for series in np.hsplit(y, y.shape[1]):
        start = time.perf_counter()
        state = jax.block_until_ready(run(first, series)[0])
        adapted, draws = time.perf_counter(), np.asarray(run(state, series)[1])
        share = DRAWS / effective_sample_size(draws[None]).min()
        seconds.append(adapted - start + share * (time.perf_counter() - adapted))
        means.append(draws[: round(share * NUTS_STEPS)].mean(0))
    return float(np.mean(seconds)), np.concatenate(means, 1)


def exact_moments(model: Callable, y: np.ndarray) -> Moments:
    svi = SVI(model, guide := AutoVKF(model), optax.adam(0.01), Trace_ELBO())
    draws = refine(guide, KEY, svi.get_params(svi.init(KEY, y)), model_args=(y,))["posterior"]["z"].values
    return Moments(draws.mean((0, 1)), draws.std((0, 1)))


def time_guide(model: Callable, scale: float | None, training: Any, unseen: Any) -> dict[str, tuple[float, Any]]:
    """By variant, its seconds and its means for the series that NUTS runs on."""
    svi = SVI(model, AutoVKF(model), optax.adam(0.01), Trace_ELBO())
    params, rows = svi.run(KEY, 500, training[:, :20], scale, progress_bar=False).params, {}
    variants = {"": (nullcontext(), DRAWS)}
    if scale is None:
        variants[", refitting at every draw"] = (
            patch.object(posterior, "with_stored", lambda q, *_, **__: q),
            DRAWS // 10,
        )
    for name, (context, count) in variants.items():
        draw = partial(AutoVKF(model).sample_posterior, KEY, params, sample_shape=(count,))
        with context:
            jax.block_until_ready(draw(training, scale))  # compiles; the timed call still reads and searches its data
            start = time.perf_counter()
            draws = jax.block_until_ready(draw(unseen, scale))["z"]
        label = f"AutoVKF, globals {'learned' if scale is None else 'known'}{name}, {count} draws"
        rows[label] = time.perf_counter() - start, draws[..., :NUTS_SERIES].mean(0)
    return rows


def race(model: Callable, scales: list[float | None], training: Any, unseen: Any) -> None:
    rows = {name: row for scale in scales for name, row in time_guide(model, scale, training, unseen).items()}
    (seconds, means), exact = time_nuts(model, unseen[:, :NUTS_SERIES]), exact_moments(model, unseen[:, :NUTS_SERIES])
    rows["NUTS"] = SERIES * seconds, means
    print(f"\n{model.__name__}\n| Method | Seconds | Times faster than NUTS | RMS error of the mean, in sds |")
    for name, (seconds, means) in rows.items():
        print(
            f"| {name} | {seconds:.2f} | {rows['NUTS'][0] / seconds:.1f} | {rms_error(means, exact):.3f} |", flush=True
        )


def shared() -> None:
    race(with_a_shared_scale, [STEP_SD, None], *TRUTH.simulate(STEPS, SERIES))


def own() -> None:
    race(with_own_scales, [None], simulate_own_scales(0), simulate_own_scales(1))


if __name__ == "__main__":
    run_parts(__doc__, shared, own)
