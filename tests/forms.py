"""Ways of writing the same few linear-Gaussian models."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

from tests.helpers import noisy_walk

STEPS, STEP, NOISE, SLOPE = 30, 0.3, 0.5, 0.05
Y = noisy_walk(STEPS)


def observe(level, y):
    sample("y", dist.Normal(numpyro.deterministic("level", level), NOISE), obs=y)


def likelihood_inside(y):
    def step(level, y):
        level = sample("z", dist.Normal(level, STEP))
        observe(level, y)
        return level, None

    scan(step, 0.0, y)


def conditioned_from_outside(y):
    def step(level, _):
        level = sample("z", dist.Normal(level, STEP))
        observe(level, None)
        return level, None

    with handlers.condition(data={"y": jnp.asarray(y)}):
        scan(step, 0.0, None, length=len(y))


def reparametrised_in_a_scope(y):
    def step(level, _):
        with handlers.scope(prefix="walk"), handlers.reparam(config={"z": LocScaleReparam(0)}):
            level = sample("z", dist.Normal(level, STEP))
        return level, level

    observe(scan(step, 0.0, None, length=len(y))[1], y)


def shifted_and_scaled_walk(y):
    walk = sample("walk", dist.GaussianRandomWalk(1.0, len(y)))
    sample("y", dist.Normal(5 + numpyro.deterministic("level", STEP * walk), NOISE), obs=y + 5)


def innovations_summed(y):
    observe(STEP * jnp.cumsum(sample("steps", dist.Normal(), sample_shape=(len(y),))), y)


def first_step_given_apart(y):
    first = sample("first", dist.Normal(0.0, STEP))
    steps = sample("steps", dist.Normal(0.0, STEP).expand([len(y) - 1]).to_event(1))
    _, rest = jax.lax.scan(lambda level, step: (level + step, level + step), first, steps)
    observe(jnp.concatenate([first[None], rest]), y)


def innovations_as_scan_inputs(y):
    with plate("time", len(y)):
        steps = sample("steps", dist.Normal())

    def step(level, inputs):
        level += STEP * inputs[0]
        observe(level, inputs[1])
        return level, None

    scan(step, 0.0, (steps, y))


def first_innovation_as_the_start(y):
    steps = STEP * sample("steps", dist.Normal().expand([len(y)]).to_event(1))
    _, rest = jax.lax.scan(lambda level, step: (level + step, level + step), steps[0], steps[1:])
    observe(jnp.concatenate([steps[:1], rest]), y)


def start_inside_the_sum(y):
    first = sample("first", dist.Normal(0.0, STEP))
    observe(jnp.cumsum(jnp.append(first, sample("steps", dist.Normal(0.0, STEP), sample_shape=(len(y) - 1,)))), y)


def transformed_walk(y):
    walk = dist.GaussianRandomWalk(1.0, len(y))
    observe(sample("walk", dist.TransformedDistribution(walk, dist.transforms.AffineTransform(2.0, STEP))) - 2, y)


def two_chains_added(y):
    def step(level, _):
        level = sample("slow", dist.Normal(level, 0.6 * STEP))
        return level, level

    fast = sample("fast", dist.GaussianRandomWalk(0.8 * STEP, len(y)))
    observe(scan(step, 0.0, None, length=len(y))[1] + fast, y)


LOCAL_LEVELS = [
    likelihood_inside,
    conditioned_from_outside,
    reparametrised_in_a_scope,
    shifted_and_scaled_walk,
    innovations_summed,
    first_step_given_apart,
    innovations_as_scan_inputs,
    first_innovation_as_the_start,
    start_inside_the_sum,
    transformed_walk,
    two_chains_added,
]
TREND = np.array([[1.0, 1.0], [0.0, 1.0]])


def trend_as_a_state_space_site(y):
    scale_tril = jnp.diag(jnp.array([STEP, SLOPE]))
    observe(sample("state", dist.GaussianStateSpace(len(y), TREND, scale_tril=scale_tril))[:, 0], y)


def trend_summed_twice_with_a_lag(y):
    with plate("time", len(y)):
        slope = jnp.cumsum(sample("turns", dist.Normal(0.0, SLOPE)))
        steps = sample("steps", dist.Normal(0.0, STEP))
    observe(jnp.cumsum(jnp.concatenate([jnp.zeros(1), slope[:-1]]) + steps), y)


State = namedtuple("State", "level slope")


def trend_with_a_nested_carry(y):
    def step(carry, _):
        level = sample("z", dist.Normal(carry["state"].level + carry["state"].slope, STEP))
        slope = sample("slope", dist.Normal(carry["state"].slope, SLOPE))
        observe(level, jnp.asarray(y)[carry["count"]])
        return {"state": State(level, slope), "count": carry["count"] + 1}, None

    scan(step, {"state": State(0.0, 0.0), "count": 0}, None, length=len(y))


LOCAL_LINEAR_TRENDS = [trend_as_a_state_space_site, trend_summed_twice_with_a_lag, trend_with_a_nested_carry]


def walks_in_a_plate(y):
    with plate("series", y.shape[1]):
        walk = sample("walk", dist.GaussianRandomWalk(STEP, len(y)))
    sample("y", dist.Normal(walk.T, NOISE), obs=y)


def innovations_in_two_plates(y):
    with plate("series", y.shape[1], dim=-2), plate("time", len(y), dim=-1):
        steps = sample("steps", dist.Normal())
        sample("y", dist.Normal(STEP * jnp.cumsum(steps, -1), NOISE), obs=y.T)


def two_series_plates(y):
    y = y.reshape(len(y), 2, -1)

    def step(level, y):
        with plate("stores", 2, dim=-2), plate("items", y.shape[-1], dim=-1):
            level = sample("level", dist.Normal(level.T, STEP))
            sample("y", dist.Normal(level, NOISE), obs=y)
        return level.T, None

    scan(step, jnp.zeros(y.shape[1:]).T, y)


PANELS = [walks_in_a_plate, innovations_in_two_plates, two_series_plates]


def with_intercepts(y):
    with plate("series", y.shape[1]):
        intercept = sample("intercept", dist.Normal(1.0, 2.0))

    def step(level, y):
        level = sample("level", dist.Normal(level, STEP))  # it broadcasts over the plate without being in it
        sample("y", dist.Normal(intercept + level, NOISE), obs=y)
        return level, None

    scan(step, jnp.zeros(y.shape[1]), y)
