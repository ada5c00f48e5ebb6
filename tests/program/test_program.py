"""A traced function keeps its data apart from its structure, at any depth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from numpyro_vkf.program.program import run_compiled, trace

pytestmark = [pytest.mark.quick, pytest.mark.small]

INPUTS = {"x": np.arange(3.0, dtype=np.float32)}


def with_own_derivative(data):
    function = jax.custom_jvp(lambda x: x * data)
    function.defjvp(lambda primals, tangents: (primals[0] * data, tangents[0] * data))
    return function


PLACES = {
    "at the top": lambda x, data: x * data,
    "in a jit": lambda x, data: jax.jit(lambda x: x * data)(x),
    "in a jit in a scan": lambda x, data: lax.scan(lambda x, _: (jax.jit(lambda x: x * data)(x), None), x, length=1)[0],
    "in a checkpoint": lambda x, data: jax.checkpoint(lambda x: x * data)(x),
    "in a cond": lambda x, data: lax.cond(x[0] < 5, jax.jit(lambda x: x * data), lambda x: x, x),
    "in a while loop": lambda x, data: lax.while_loop(
        lambda s: s[0], jax.jit(lambda s: (False, s[1] * data)), (True, x)
    )[1],
    "in a custom derivative": lambda x, data: with_own_derivative(data)(x),
}


def traced(place, data):
    return trace(lambda given: PLACES[place](given["x"], data), INPUTS)


@pytest.mark.parametrize("kind", [np.array, jnp.array, lambda values: values[1]], ids=["NumPy", "JAX", "float"])
@pytest.mark.parametrize("place", PLACES)
def test_other_data_give_another_digest_and_their_own_values_and_slopes(place, kind):
    first, again, other = (kind([1.0, x, 3.0]) for x in (2.2, 2.2, 7.7))
    programs = [traced(place, data) for data in (first, again, other)]
    assert programs[0].digest() == programs[1].digest() != programs[2].digest()
    for program, data in zip(programs, (first, again, other)):
        value, slope = jax.jvp(lambda given, p=program: run_compiled(p, given), (INPUTS,), (INPUTS,))
        np.testing.assert_allclose([value, slope], [INPUTS["x"] * data] * 2, rtol=1e-6)


@pytest.mark.parametrize("place", list(PLACES)[:-1])
def test_other_arrays_and_floats_share_a_graph_and_so_its_compiled_code(place):
    assert traced(place, np.ones(3)).graph == traced(place, np.zeros(3)).graph
    assert traced(place, 0.3).graph == traced(place, 0.4).graph


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("place", PLACES)
def test_an_edit_changes_neither_an_earlier_program_nor_is_it_hidden_from_a_later_one(place, dtype):
    data = np.ones(3, dtype)
    earlier = traced(place, data)
    data *= 5
    np.testing.assert_array_equal(run_compiled(traced(place, data), INPUTS), 5 * INPUTS["x"])
    np.testing.assert_array_equal(run_compiled(earlier, INPUTS), INPUTS["x"])
    np.testing.assert_array_equal(jax.jit(lambda: jnp.sin(0.0) + data)(), data)  # nor from other code


def test_a_while_loop_under_vmap_stops_apart_for_each_member():
    halve = jax.vmap(lambda x: lax.while_loop(lambda x: x > 0.6, lambda x: x / 2, 1.5 * x))
    np.testing.assert_array_equal(
        run_compiled(trace(lambda given: halve(given["x"]), INPUTS), INPUTS), [0, 0.375, 0.375]
    )
