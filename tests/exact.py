"""Exact posteriors from NumPyro's own log density of a model, with nothing of the package."""

import itertools

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy.special import logsumexp, softmax

from benchmarks.grid import Moments


def gaussian_posterior(model, shapes, *args):
    """Each site's moments, and the log evidence, where the log density is quadratic in the latent sites of `shapes`.

    Deterministic sites must be affine in them.
    """
    with jax.enable_x64():
        zeros, unravel = ravel_pytree({name: np.zeros(shape) for name, shape in shapes.items()})

        def log_joint(x):
            return log_density(model, args, {}, unravel(x))[0]

        def sites(x):
            trace = handlers.trace(handlers.substitute(model, unravel(x))).get_trace(*args)
            return {name: x["value"] for name, x in trace.items() if name in shapes or x["type"] == "deterministic"}

        @jax.jit
        def expansion(x):
            return log_joint(x), jax.grad(log_joint)(x), jax.hessian(log_joint)(x), sites(x), jax.jacfwd(sites)(x)

        constant, gradient, hessian, values, slopes = jax.device_get(expansion(zeros))
    covariance = np.linalg.inv(-hessian)
    mean = covariance @ gradient
    found = {
        name: Moments(values[name] + slope @ mean, np.sqrt(np.sum(slope @ covariance * slope, -1)))
        for name, slope in slopes.items()
    }
    return found, constant + 0.5 * gradient @ mean + 0.5 * np.linalg.slogdet(2 * np.pi * covariance)[1]


def enumerated_posterior(model, options, shapes, *args):
    """Every value of the discrete sites of `shapes`, by site; their probabilities; and the log evidence."""
    sizes = [int(np.prod(shape)) for shape in shapes.values()]
    flat = np.array(list(itertools.product(range(options), repeat=sum(sizes))))
    parts = np.split(flat, np.cumsum(sizes)[:-1], 1)
    values = {name: part.reshape(len(flat), *shapes[name]) for name, part in zip(shapes, parts)}
    log_joint = np.float64(jax.jit(jax.vmap(lambda values: log_density(model, args, {}, values)[0]))(values))
    return values, softmax(log_joint), logsumexp(log_joint)


def over_a_grid(model, name, grid, *args):
    """The moments of the one latent site, on an even `grid` of its values."""
    weights = softmax(np.float64(jax.jit(jax.vmap(lambda x: log_density(model, args, {}, {name: x})[0]))(grid)))
    return Moments(mean := weights @ grid, np.sqrt(weights @ (grid - mean) ** 2))
