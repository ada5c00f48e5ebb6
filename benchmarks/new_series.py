"""400 draws for each of 500 new Poisson series of 200 steps, against NUTS on each. Both sides are warm.

    python -m benchmarks.new_series

NUTS is given the true globals, adapts anew on each series, and has its sampling scaled to 400 effective draws of the
worst step. It runs on some of the series, and its time is scaled to all.
"""

import time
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
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS, SVI, Trace_ELBO

from benchmarks.scalar_models import Case
from benchmarks.timing import rms_error
from numpyro_vkf import AutoVKF

KEY, STEPS, SERIES, DRAWS, MEMORY, STEP_SD = jax.random.key(0), 200, 500, 400, 0.95, 0.3
NUTS_SERIES, NUTS_STEPS = 10, 1000  # of warm-up, and again of sampling
TRUTH = Case(lambda z: dist.Normal(MEMORY * z, STEP_SD), lambda z: dist.Poisson(jnp.exp(z)))


def model(y: Array, step_sd: Any = STEP_SD) -> None:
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


def time_nuts(y: np.ndarray) -> tuple[float, np.ndarray]:
    """Seconds for each series, and the means of the first 400 effective draws."""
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


def main() -> None:
    training, unseen = TRUTH.simulate(STEPS, SERIES)
    exact, rows = TRUTH.exact(unseen[:, :NUTS_SERIES]).smoothed, {}
    for name, step_sd in {"AutoVKF, globals known": STEP_SD, "AutoVKF, globals learned": None}.items():
        svi = SVI(model, guide := AutoVKF(model), optax.adam(0.01), Trace_ELBO())
        params = svi.run(KEY, 500, training[:, :20], step_sd, progress_bar=False).params
        draw = partial(guide.sample_posterior, KEY, params, step_sd=step_sd, sample_shape=(DRAWS,))
        jax.block_until_ready(draw(training))  # compiles; the timed call still reads and searches its own data
        start = time.perf_counter()
        draws = jax.block_until_ready(draw(unseen))["z"]
        rows[name] = time.perf_counter() - start, draws[..., :NUTS_SERIES].mean(0)
    seconds, means = time_nuts(unseen[:, :NUTS_SERIES])
    rows["NUTS"] = SERIES * seconds, means
    print("| Method | Seconds | Times faster than NUTS | RMS error of the mean, in sds |")
    for name, (seconds, means) in rows.items():
        print(f"| {name} | {seconds:.1f} | {rows['NUTS'][0] / seconds:.1f} | {rms_error(means, exact):.3f} |")


if __name__ == "__main__":
    main()
