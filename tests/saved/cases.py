"""The guides in this folder, the answers that are asked of each, and the command that saves them in the current format.

    python -m tests.saved.cases

The files stand for what users have saved, so the command never replaces one.
"""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO

from numpyro_vkf import AutoVKF, ObservationLSTM, save, save_filtered

FOLDER, KEY, HISTORY = Path(__file__).parent, jax.random.key(0), 20
WALKS = 0.3 * np.random.default_rng(0).normal(size=(HISTORY + 1, 3)).cumsum(0)
LEVELS = WALKS + 0.5 * np.random.default_rng(1).normal(size=WALKS.shape)
COUNTS = np.random.default_rng(1).binomial(5, 1 / (1 + np.exp(-WALKS)))


def own_scales(y):
    with plate("series", y.shape[1]):
        scale, offset = sample("scale", dist.HalfNormal(0.5)), sample("offset", dist.Normal())
        z = sample("z", dist.GaussianRandomWalk(scale, len(y)))
    sample("y", dist.Normal(offset + z.T, 0.5), obs=y)


def trend(y):
    """Its observations read one of the state's two components."""
    noise = sample("noise", dist.LogNormal(-0.7, 0.2))

    def step(state, y):
        with plate("series", len(y)):
            z = sample("z", dist.Normal(state @ jnp.array([[1.0, 0.0], [1.0, 0.8]]), 0.2).to_event(1))
            sample("y", dist.Normal(z @ jnp.array([1.0, 0.0]), noise), obs=y)
        return z, None

    scan(step, jnp.zeros((y.shape[1], 2)), y)


def own_logistic(y):
    """The link is spelled out, so its form does not show that the offset is linear in the logit."""
    with plate("series", y.shape[1]):
        offset, z = sample("offset", dist.Normal()), sample("z", dist.GaussianRandomWalk(0.3, len(y)))
    sample("y", dist.Binomial(5, probs=1 / (1 + jnp.exp(-offset - z.T))), obs=y)


class Case(NamedTuple):
    model: object
    y: np.ndarray
    options: dict

    def guide(self):
        return AutoVKF(self.model, **self.options)


CASES = {
    "own_scales": Case(own_scales, LEVELS, {}),
    "observation_lstm": Case(trend, LEVELS, {"encoder": ObservationLSTM(lambda y: y[..., None], 4)}),
    "own_logistic": Case(own_logistic, COUNTS, {}),
}


def answers(guide, params, now, y):
    later = guide.update(params, now, y[HISTORY:])
    draws = guide.sample_posterior(KEY, params, y[:HISTORY], sample_shape=(200,))["z"]
    found = {"mean": later.mean["z"], "sd": later.sd["z"], "draws' mean": draws.mean(0), "draws' sd": draws.std(0)}
    return {name: np.asarray(value, float).round(5).tolist() for name, value in found.items()}


def main(version):
    for name, case in CASES.items():
        if (stem := FOLDER / f"{name}_{version}").with_suffix(".json").exists():
            continue
        guide, history = case.guide(), case.y[:HISTORY]
        params = SVI(case.model, guide, optax.adam(0.01), Trace_ELBO()).run(KEY, 300, history).params
        save(f"{stem}.guide.npz", guide, params)
        save_filtered(f"{stem}.filtered.npz", now := guide.filter(params, history))
        stem.with_suffix(".json").write_text(json.dumps(answers(guide, params, now, case.y)) + "\n")


if __name__ == "__main__":
    from numpyro_vkf.storage.archive import FORMAT_VERSION

    main(FORMAT_VERSION)
