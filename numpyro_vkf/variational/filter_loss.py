"""`FilterLoss`: the per-step objective, for the stock `SVI`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro import handlers
from numpyro.infer.elbo import ELBO

from numpyro_vkf.approximation.iterated_filter import iterated_filter
from numpyro_vkf.approximation.linearisation import linearise
from numpyro_vkf.errors import ModelError
from numpyro_vkf.solvers import predict, update
from numpyro_vkf.variational.family import Variational
from numpyro_vkf.variational.likelihood import step_objectives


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
        if not hasattr(guide, "_training_step"):
            raise ModelError(f"FilterLoss needs an AutoVKF, not {type(guide).__name__}. Use `Trace_ELBO` for others.")
        batch_key, rng_key = jax.random.split(rng_key)
        q = handlers.seed(guide._training_step, batch_key)(param_map, args, kwargs)
        if q.ssm.num_nonlinear_params:
            raise ModelError("FilterLoss has nothing to train for a per-series scale or coefficient. Use `Trace_ELBO`.")
        if q.ssm.shape[0] == 1:
            raise ModelError("FilterLoss needs a continuous path that can be filtered step by step. Use `Trace_ELBO`.")
        q = q.for_filter()
        keys = jax.random.split(rng_key, self.num_particles)
        return -self.vectorize_particles_fn(lambda key: _objective(q, key), keys).mean()


@jax.jit
def _objective(q: Variational, key: Array) -> Array:
    vector = q.globals_at(jax.random.normal(key, q.centre.shape))
    target = q.target(lax.stop_gradient(vector))
    target = target._replace(globals_=lax.stop_gradient(target.globals_))
    held = lax.stop_gradient(target)
    filtered, path, covariances, *_ = iterated_filter(held, held.ssm.prior_path(held.globals_))

    # With their predictions held, all steps can be taken again at once, this time with a gradient.
    potentials, transition, _ = linearise(target, path, covariances).linear
    before = jax.vmap(predict)(filtered._replace(mean=filtered.mean - path), transition)
    later = jax.vmap(update)(jax.tree.map(lambda x: x[:-1], before), jax.tree.map(lambda x: x[1:], potentials))
    later = later._replace(mean=path[1:] + later.mean)
    pairs = jax.tree.map(lambda first, rest: jnp.concatenate([first[:1], rest]), filtered, later)
    return q.ssm.scale * step_objectives(q.ssm, target, pairs).sum()
