"""Where each observation falls among the filter's own predictions of it, one step ahead."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_vkf.compiling import jit_for
from numpyro_vkf.gaussian.filter import Pairs
from numpyro_vkf.gaussian.linalg import matvec, select
from numpyro_vkf.inference.expansion import Target, linearise
from numpyro_vkf.inference.posterior import Posterior, draw_coefficients, draw_globals, standard_noise
from numpyro_vkf.inference.start import Start
from numpyro_vkf.inference.sweeps import run_filter

_FILTERS, _DRAWS_EACH = 8, 16


def _redraw(target: Target, path: Array, key: Array, of_latents: bool) -> dict[str, Array]:
    at = linearise(target, path)[0]
    return {
        name: term.family.redraw(at.densities[name], at.coordinates[name], jax.random.fold_in(key, index))
        for index, (name, term) in enumerate(target.chain.terms.items())
        if term.family.is_latent == of_latents and term.placement.has_later_steps
    }


def _predict(target: Target, pairs: Pairs, key: Array) -> dict[str, Array]:
    """How far a prediction lies above each observation. All steps are drawn at once, each from the filter before it."""
    chain, (pair_key, key) = target.chain, jax.random.split(key)
    path = pairs.mean + matvec(pairs.root, jax.random.normal(pair_key, pairs.mean.shape))
    path = path.at[1:, :, : chain.states].set(linearise(target, path)[0].following[:-1])
    # The same random numbers each time, so every pass settles one more of a step's latent values.
    passes = chain.shape[2] - chain.states
    path = lax.fori_loop(0, passes, lambda _, path: chain.move_latents(path, _redraw(target, path, key, True)), path)
    return _redraw(target, path, key, False)


@jit_for(200)
def prediction_ranks(posterior: Posterior, start: Start, key: Array) -> dict[str, Array]:
    """By observed site, (*elements, *event): uniform on (0, 1) if the predictions are calibrated. NaN where masked."""
    posterior, (key, tie_key) = posterior.for_filter(), jax.random.split(key)

    def count(key: Array) -> dict[str, Array]:
        noise = standard_noise(posterior, key)
        shared = draw_globals(posterior, start, noise.globals_)
        coefficients, _ = draw_coefficients(posterior, shared.start, noise.coefficients)
        seen, own = (posterior.target_with(shared.vector, extra, coefficients) for extra in (shared.extra, None))
        pairs = run_filter(seen, seen.chain.prior_path(seen.globals_)).pairs
        above = lax.map(lambda key: _predict(own, pairs, key), jax.random.split(key, _DRAWS_EACH))
        return {name: jnp.stack([(x < 0).sum(0), (x == 0).sum(0)]) for name, x in above.items()}

    chain, ranks = posterior.chain, {}
    typical = start.complete(posterior.at_centre()).evaluate(start.reference.path)
    for name, counts in lax.map(count, jax.random.split(key, _FILTERS)).items():
        (below, ties), term = counts.sum(0), chain.terms[name]
        rank = (below + jax.random.uniform(tie_key, ties.shape) * (ties + 1)) / (_FILTERS * _DRAWS_EACH + 1)
        is_later = term.placement.gather(jnp.ones(chain.shape[:2], bool).at[0].set(False))
        counts = is_later & (term.family.weight(typical.densities[name]) > 0)
        ranks[name] = select(counts, rank, jnp.nan)
    return ranks
