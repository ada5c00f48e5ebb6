"""Forward-mode derivatives for a function that defines only reverse-mode ones, as `odeint` and any `custom_vjp` do."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from numpyro_vkf.errors import ModelError
from numpyro_vkf.program.sources import is_float

_LARGEST_JACOBIAN = 2**22  # numbers


def _push_forward(pull_back: Callable, outputs: dict[int, Array], tangents: dict[int, Array]) -> dict[int, Array]:
    """The transpose of `pull_back`. One that JAX cannot transpose, such as an adjoint solver, is run on each output."""
    try:
        return jax.linear_transpose(pull_back, outputs)((tangents,))[0]
    except (NotImplementedError, AssertionError, ValueError, TypeError):
        pass
    flat, unravel = ravel_pytree(outputs)
    tangent = ravel_pytree(tangents)[0]
    if flat.size * tangent.size > _LARGEST_JACOBIAN:
        raise ModelError(
            f"One call of `odeint` or a `custom_vjp` function takes {tangent.size} numbers to {flat.size}, "
            f"so its Jacobian is over the limit of {_LARGEST_JACOBIAN:,}. Call it for one step at a time, in a scan."
        )
    rows = jax.vmap(lambda row: ravel_pytree(pull_back(unravel(row)))[0])(jnp.eye(flat.size))
    return unravel(jnp.matmul(rows, tangent, precision="highest"))


def call_with_forward_mode(function: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> list[Any]:
    """`function(*operands)`, with a forward-mode derivative that follows from its reverse-mode one."""

    @jax.custom_jvp
    def call(operands: list[Any]) -> list[Any]:
        return list(function(*operands))

    @partial(call.defjvp, symbolic_zeros=True)  # it has no derivative in the constants that it closes over
    def derivative(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[list[Any], list[Any]]:
        def of_floats(floats: dict[int, Array]) -> tuple[dict[int, Array], list[Any]]:
            results = list(function(*(dict(enumerate(primals[0])) | floats).values()))
            return {i: x for i, x in enumerate(results) if is_float(jax.typeof(x))}, results

        moves = {i: x for i, x in enumerate(tangents[0]) if type(x) is not SymbolicZero and is_float(jax.typeof(x))}
        floats, pull_back, results = jax.vjp(of_floats, {i: primals[0][i] for i in moves}, has_aux=True)
        pushed = _push_forward(pull_back, floats, moves)
        return results, [
            pushed[i] if i in pushed else np.zeros(x.shape, jax.dtypes.float0) for i, x in enumerate(results)
        ]

    return call(list(operands))
