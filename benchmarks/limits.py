"""A training step and a draw at the limits of the state's size, with 100 steps and one unknown scale. Both are warm.

python -m benchmarks.limits
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO

from benchmarks.timing import race
from numpyro_vkf import AutoVKF
from numpyro_vkf.frontend.limits import MAX_STATE, MAX_STATIC

KEY, STEPS, DRAWS = jax.random.key(0), 100, 20


def season(y: Any, size: int) -> None:
    step_sd = sample("step_sd", dist.HalfNormal(1.0))

    def step(effects: Any, y: Any) -> tuple:
        effect = sample("effect", dist.Normal(-effects.sum(), step_sd))
        sample("y", dist.Normal(effect, 0.5), obs=y)
        return jnp.append(effect, effects[:-1]), None

    scan(step, sample("effects0", dist.Normal().expand([size]).to_event(1)), y)


def regression(y: Any, size: int) -> None:
    step_sd, x = sample("step_sd", dist.HalfNormal(0.1)), np.random.default_rng(0).normal(size=(len(y), size))

    def step(previous: Any, now: tuple) -> tuple:
        z = sample("z", dist.Normal(previous, step_sd).to_event(1))
        sample("y", dist.Normal(z @ now[0] / size**0.5, 0.5), obs=now[1])
        return z, None

    scan(step, jnp.zeros(size), (x, y))


def own_effects(y: Any, size: int) -> None:
    step_sd, x = sample("step_sd", dist.HalfNormal(1.0)), np.random.default_rng(0).normal(size=(size, len(y)))
    with plate("series", 2):
        effects = sample("effects", dist.Normal(0.0, 0.1).expand([size]).to_event(1))
        level = sample("level", dist.GaussianRandomWalk(step_sd, len(y)))
        sample("y", dist.Normal(level + effects @ x, 0.5).to_event(1), obs=jnp.stack([y, -y]))


def main() -> None:
    y = np.random.default_rng(1).normal(size=STEPS)
    print("| Model | Size | ms a training step | ms a draw |")
    for model, size in [(season, MAX_STATE), (regression, MAX_STATE), (own_effects, MAX_STATIC)]:
        svi = SVI(model, guide := AutoVKF(model, verify=False), optax.adam(0.01), Trace_ELBO(), y=y, size=size)
        params = svi.get_params(state := svi.init(KEY))
        draw = partial(guide.sample_posterior, KEY, params, sample_shape=(DRAWS,))
        _, seconds = race({"step": partial(jax.jit(svi.update), state), "draws": draw}, rounds=2)
        print(f"| {model.__name__} | {size} | {1e3 * seconds['step']:.0f} | {1e3 * seconds['draws'] / DRAWS:.0f} |")


if __name__ == "__main__":
    main()
