import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_vkf.approximation.points import normal_points
from numpyro_vkf.solvers.linalg import invert_upper, semidefinite_cholesky, triangularise
from numpyro_vkf.variational.misfit import yeo_johnson

pytestmark = [pytest.mark.quick, pytest.mark.small]


def gram(x):
    return x.mT @ x


@pytest.mark.parametrize(("rows", "size", "rank"), [(5, 3, 3), (5, 3, 2), (9, 7, 7), (4, 7, 4)])
def test_roots_and_their_derivatives_at_any_rank(rows, size, rank):
    random = np.random.default_rng(0)
    left, right, change = random.normal(size=(2, rows, rank)), *random.normal(size=(2, 2, rank, size))
    expected = jax.jvp(lambda right: gram(left @ right), (right,), (change,))
    for chol in (triangularise, lambda x: triangularise(x, 2), lambda x: semidefinite_cholesky(gram(x))):
        found = jax.jit(lambda chol=chol: jax.jvp(lambda right: gram(chol(left @ right)), (right,), (change,)))()
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_pivot_rows_have_the_derivative_of_a_cholesky_factor():
    matrix, change = np.random.default_rng(0).normal(size=(2, 6, 4))
    found = jax.jvp(lambda x: triangularise(x, 2)[:2], (matrix,), (change,))
    expected = jax.jvp(lambda x: jnp.linalg.cholesky(gram(x)).T[:2], (matrix,), (change,))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("size", [1, 3, 6])
def test_invert_upper(size):
    upper = np.triu(np.random.default_rng(0).normal(size=(2, size, size))) + 4 * np.eye(size)
    np.testing.assert_allclose(invert_upper(jnp.asarray(upper)), np.linalg.inv(upper), atol=1e-6)


def test_normal_points_have_standard_moments():
    points = normal_points(32, 5)
    np.testing.assert_allclose(points.mean(0), 0, atol=1e-12)
    np.testing.assert_allclose(points.T @ points / 32, np.eye(5), atol=1e-12)


def test_yeo_johnson_has_the_slope_it_reports():
    x = jnp.linspace(-4, 4, 9)
    _, log_slope = yeo_johnson(x, 0.7, -0.5)
    np.testing.assert_allclose(
        jax.vmap(jax.grad(lambda x: yeo_johnson(x, 0.7, -0.5)[0]))(x), np.exp(log_slope), rtol=1e-5
    )
