"""Trains on a panel that is sharded over every device that JAX has, and saves what this process holds of the results.

python -m tests.on_devices OUT [COORDINATOR PROCESS]
"""

import sys

import jax

if len(sys.argv) > 2:
    jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[3]), cluster_detection_method="deactivate")

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO

from numpyro_vkf import AutoVKF

STEPS, SERIES, KEY = 15, 24, jax.random.key(0)


def model(y):
    step_sd = sample("step_sd", dist.LogNormal(-1.0, 0.5))

    def step(level, y):
        with plate("series", len(y)):
            level = sample("level", dist.Normal(level, step_sd))
            sample("y", dist.Poisson(jnp.exp(level)), obs=y)
        return level, None

    scan(step, jnp.zeros(y.shape[1]), y)


def main():
    random = np.random.default_rng(0)
    counts = random.poisson(np.exp(0.3 * random.normal(size=(STEPS, SERIES)).cumsum(0))).astype(np.int32)
    sharding = NamedSharding(Mesh(jax.devices(), "series"), PartitionSpec(None, "series"))
    y = jax.make_array_from_callback(counts.shape, sharding, lambda index: counts[index])

    guide = AutoVKF(model, filter_quantiles=())
    svi = SVI(model, guide, optax.sgd(0.01), Trace_ELBO())  # Adam would blow rounding up where a gradient is zero
    state = svi.init(KEY, y)
    update = jax.jit(svi.update).lower(state, y).compile()
    results = {"gathers": update.as_text().count("all-gather")}
    for _ in range(20):
        state, _ = update(state, y)
    params = svi.get_params(state)
    draws = guide.sample_posterior(KEY, params, y, sample_shape=(4,))["level"]
    filtered = guide.filter(params, y).mean["level"]
    for name, value in (params | {"draws": draws, "filtered": filtered}).items():
        results[name] = np.full(value.shape, np.nan)
        for shard in value.addressable_shards:
            results[name][shard.index] = shard.data
    results["series_per_device"] = max(x.addressable_data(0).shape[-1] for x in (draws, filtered))
    np.savez(sys.argv[1], **results)


if __name__ == "__main__":
    main()
