"""From the filter's Gaussian over each pair to the model's own sites."""

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_vkf.gaussian.filter import Pairs
from numpyro_vkf.gaussian.linalg import matvec, squared_norm, total, vecmat
from numpyro_vkf.gaussian.mixture import Mixture
from numpyro_vkf.inference.expansion import Target


def site_mixtures(target: Target, pairs: Pairs, noise: Array) -> dict[str, Mixture]:
    """Each site with time first: a Gaussian if it is affine in the pair, or else its values at `noise` (points, d)."""
    chain, (mean, root, _) = target.chain, pairs

    def values(move: Array) -> dict[str, Array]:
        return jax.tree.map(lambda x: x.astype(float), chain.step_values(target.globals_, mean + move))

    centres, slopes = values(jnp.zeros(())), jax.jacfwd(values)(jnp.zeros(mean.shape[-1]))
    points = jax.vmap(lambda point: values(matvec(root, point)))(noise)
    # The model reads a per-series site from row 0, but a filter holds its own value at every step.
    gap = (mean - mean[:1])[..., : chain.constants]
    mixtures = {}
    for name, block, is_affine in chain.step_sites:
        mixture = Mixture(points[name], None)
        if is_affine:
            centre = centres[name] + total(slopes[name][..., : chain.constants] * block.gather(gap))
            mixture = Mixture(centre[None], jnp.sqrt(squared_norm(vecmat(slopes[name], block.gather(root))))[None])
        mixtures[name] = jax.tree.map(lambda x, time=block.axes.time: jnp.moveaxis(x, 1 + time, 1), mixture)
    return mixtures
