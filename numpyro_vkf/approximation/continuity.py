"""Finds out whether a model jumps within its posterior, where a threshold says that it may.

The dependence analysis cannot tell `where(z > 0, z, 0)`, which is continuous, from `where(z > 0, z, 1)`, which is not.
So the arrays in question are followed along some lines through the posterior. A change that their slopes do not
explain is a jump. Gradients miss it, and so would the guide.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_vkf.approximation.linearisation import Target
from numpyro_vkf.errors import ModelError
from numpyro_vkf.outputs import Globals
from numpyro_vkf.solvers.linalg import matvec
from numpyro_vkf.ssm import TRANSITION

_LINES = 6
_REACH, _NODES = 5.0, 161  # in sds to either side, and on each line
_SLACK = 0.25  # of the steepest slope, for the curvature between two nodes


class Jumps(NamedTuple):
    is_seen: Array
    is_flat: Array  # the site has no slope in the path at all, so its data would have no effect


class _Line(NamedTuple):
    """One array along a line so far, element by element."""

    value: Array
    slope: Array  # for each step between nodes
    steepest: Array
    unexplained: Array


def _extend(line: _Line, value: Array, slope: Array) -> _Line:
    change, low, high = value - line.value, jnp.minimum(line.slope, slope), jnp.maximum(line.slope, slope)
    rounding = 64 * jnp.finfo(value.dtype).eps * (jnp.abs(value) + jnp.abs(line.value))
    unexplained = jnp.maximum(low - change, change - high) - rounding
    steepest = jnp.fmax(line.steepest, jnp.abs(slope))
    return _Line(value, slope, steepest, jnp.fmax(line.unexplained, unexplained))


def line_noise(shape: tuple[int, ...]) -> Array:
    """A direction for each line, in sds. It is bounded, so that no line reaches where the posterior never goes."""
    return jax.random.uniform(jax.random.key(0), (_LINES, *shape), minval=-2, maxval=2).clip(-1, 1)


def find_jumps(target: Target, path: Array, chols: Array, directions: Globals) -> dict[str, Jumps]:
    """`chols` are the pairs'. `directions` holds the deviation that `line_noise` gives each uncertain global."""
    ssm = target.ssm
    if not ssm.thresholded:
        return {}
    step = 2 * _REACH / (_NODES - 1)

    def is_leaf(node: Any) -> bool:
        return isinstance(node, _Line)

    def along_line(direction: tuple[Globals, Array]) -> dict[str, Jumps]:
        def arrays(distance: Array) -> dict[str, list[Array]]:
            moved = {name: target.globals_[name] + distance * x for name, x in direction[0].items()}
            return ssm.thresholded_arrays(target.globals_ | moved, path + distance * matvec(chols, direction[1]))

        def advance(lines: Any, distance: Array) -> tuple[Any, None]:
            values, slopes = jax.jvp(arrays, (distance,), (jnp.full_like(distance, step),))
            return jax.tree.map(_extend, lines, values, slopes, is_leaf=is_leaf), None

        distances, shapes = jnp.linspace(-_REACH, _REACH, _NODES), jax.eval_shape(arrays, 0.0)
        blank = jax.tree.map(lambda x: _Line(*(jnp.full(x.shape, v) for v in (np.nan, 0.0, 0.0, 0.0))), shapes)
        return {
            name: Jumps(
                jnp.array([(x.unexplained > _SLACK * x.steepest + 1e-6).any() for x in each]).any(),
                jnp.array([(x.steepest == 0).all() for x in each]).all() & (name in ssm.terms),
            )
            for name, each in lax.scan(advance, blank, distances)[0].items()
        }

    found = lax.map(along_line, (directions, line_noise(path.shape)))
    return {name: Jumps(each.is_seen.any(), each.is_flat.all()) for name, each in found.items()}


def raise_for_jumps(jumps: dict[str, Jumps]) -> None:
    for name in (name for name, found in jumps.items() if found.is_seen or found.is_flat):
        what = "The state that one step hands to the next" if name == TRANSITION else f"The density of site '{name}'"
        raise ModelError(
            f"{what} jumps as the latent values move, or follows them only through jumps: at a threshold, a `floor` "
            "or `sign`, the edge of a support, or a `stop_gradient`. Gradients cannot see that, so the posterior would "
            "be wrong. Use a gradual form, such as `jax.nn.sigmoid((z - threshold) / width)` for `z > threshold`."
        )
