"""`FilterLoss`: the per-step objective, for the stock `SVI`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro import handlers
from numpyro.infer.elbo import ELBO

from numpyro_vkf.errors import ModelError
from numpyro_vkf.gaussian.filter import absorb, hand_on
from numpyro_vkf.guide import AutoVKF, read_batch
from numpyro_vkf.inference.expansion import expand
from numpyro_vkf.inference.likelihood import step_objectives
from numpyro_vkf.inference.posterior import Posterior
from numpyro_vkf.inference.sweeps import run_filter
from numpyro_vkf.params import posterior_from
from numpyro_vkf.reading.arguments import Arguments


class FilterLoss(ELBO):
    """Trains an `ObservationLSTM` as a filter. The loss is minus the sum, over steps and series, of

        E_q[log p(y[t] | z[t]) + log p(z[t] | z[t-1]) + log q(z[t-1] | y[:t]) - log q(z[t-1], z[t] | y[:t+1])].

    That sum is no bound on the evidence: it can gain by distorting the step before. So no gradient passes through
    q(z[t-1] | y[:t]), and only the encoder is trained. The globals and the model's params stay where `svi.init` or
    `init_params` put them. The default encoder plays no part in the filter, so with it the loss only scores.

    Example::

        guide = AutoVKF(model, encoder=ObservationLSTM(lambda x, y: jnp.stack([y, x], -1)))
        params = SVI(model, guide, optax.adam(0.01), FilterLoss()).run(key, 4000, x, y).params

    Args:
        num_particles: Draws of the globals in each step. The expectation over the path is by quadrature.
    """

    def loss(
        self, rng_key: Array, param_map: dict[str, Any], model: Callable, guide: Any, /, *args: Any, **kwargs: Any
    ) -> Array:
        if not isinstance(guide, AutoVKF):
            raise ModelError(f"FilterLoss needs an AutoVKF, not {type(guide).__name__}. Use `Trace_ELBO` for others.")
        batch_key, rng_key = jax.random.split(rng_key)
        data = handlers.seed(read_batch, batch_key)(guide, Arguments(args, kwargs))
        posterior = posterior_from(data, param_map, guide.encoder, guide.prefix)
        if posterior.chain.coefficients:
            raise ModelError("FilterLoss has nothing to train for a per-series scale or coefficient. Use `Trace_ELBO`.")
        posterior = posterior.for_filter()
        keys = jax.random.split(rng_key, self.num_particles)
        return -self.vectorize_particles_fn(lambda key: _objective(posterior, key), keys).mean()


@jax.jit
def _objective(posterior: Posterior, key: Array) -> Array:
    vector = posterior.globals_at(jax.random.normal(key, posterior.centre.shape))
    target = posterior.target(lax.stop_gradient(vector))
    target = target._replace(globals_=lax.stop_gradient(target.globals_))
    held = lax.stop_gradient(target)
    filtered, path, spreads, *_ = run_filter(held, held.chain.prior_path(held.globals_))

    # With the Gaussians before them held, all steps can be taken again at once, this time with a gradient.
    expansion = expand(target, path, spreads)
    before = jax.vmap(hand_on)(filtered._replace(mean=filtered.mean - path), expansion.transition)
    later = jax.vmap(absorb)(jax.tree.map(lambda x: x[:-1], before), jax.tree.map(lambda x: x[1:], expansion.factors))
    later = later._replace(mean=path[1:] + later.mean)
    pairs = jax.tree.map(lambda first, rest: jnp.concatenate([first[:1], rest]), filtered, later)
    return posterior.chain.scale * step_objectives(posterior.chain, target, pairs).sum()
