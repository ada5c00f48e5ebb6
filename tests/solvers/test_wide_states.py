"""The backward passes for static components and for long seasons, against one joint Gaussian in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_vkf.grid import Scatter
from numpyro_vkf.solvers import LinearGaussianModel, Potentials, Transition
from numpyro_vkf.solvers.linalg import eliminate

pytestmark = pytest.mark.small

STEPS = 14


def random_model(static, moving, latents, seed=0):
    """Two rows a step besides the latent values' own, and none at the last steps, so that messages lack rank."""
    random, size = np.random.default_rng(seed), static + moving + latents
    rows = random.normal(size=(STEPS, 1, latents + 2, size)) / size**0.5
    rows[..., :latents, -latents:] += np.eye(latents)
    rows[-3:, :, latents:] = 0
    matrix = random.normal(size=(STEPS, 1, moving, size)) / size**0.5
    offset = np.pad(random.normal(size=(STEPS, 1, moving)), ((0, 0), (0, 0), (static, 0)))
    potentials = Potentials(np.zeros((STEPS, 1)), random.normal(size=(STEPS, 1, size)), rows)
    return LinearGaussianModel(potentials, Transition(matrix, offset), np.eye(size)[None])


def joint_gaussian(model):
    """Each pair's mean and covariance, and the log evidence."""
    (_, gradient, rows), (matrix, offset), first_rows = model
    size, states, static = matrix.shape[-1], offset.shape[-1], offset.shape[-1] - matrix.shape[-2]
    count = size + (STEPS - 1) * (size - states)
    pairs = [np.eye(size, count + 1)]  # as affine maps of all the free values
    for t in range(STEPS - 1):
        state = np.vstack([pairs[-1][:static], matrix[t, 0] @ pairs[-1]])
        state[:, -1] += offset[t, 0]
        pairs.append(np.vstack([state, np.eye(size - states, count + 1, size + t * (size - states))]))
    stacked = np.vstack([own @ pair for own, pair in zip([first_rows[0], *rows[1:, 0]], pairs)])
    square, linear = stacked.T @ stacked, np.einsum("td,tdc->c", gradient[:, 0], pairs)
    covariance, pull = np.linalg.inv(square[:-1, :-1]), linear[:-1] - square[:-1, -1]
    evidence = (
        linear[-1] + (pull @ covariance @ pull - square[-1, -1] + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    )
    loadings = np.array(pairs)[..., :-1]
    return np.array(pairs) @ np.append(covariance @ pull, 1), loadings @ covariance @ loadings.mT, evidence


@pytest.mark.parametrize("sizes", [pytest.param((5, 2, 1), marks=pytest.mark.quick), (20, 6, 2), (0, 32, 2)])
def test_moments_evidence_and_its_gradient(sizes):
    def solve(model):
        posterior, log_evidence, _ = model.smooth()
        chols = posterior.marginal_cholesky()[:, 0]
        return log_evidence[0], (posterior.mean()[:, 0], chols @ chols.mT, model.filter().log_normaliser.sum())

    model = random_model(*sizes)
    (evidence, (mean, covariances, filtered)), slope = jax.jit(jax.value_and_grad(solve, has_aux=True))(model)
    exact = joint_gaussian(model)
    for found, expected in zip((mean, covariances, evidence, filtered), (*exact, exact[2])):
        np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max())

    direction = random_model(*sizes, seed=1)
    ahead, behind = (
        joint_gaussian(jax.tree.map(lambda x, d, h=h: x + h * d, model, direction))[2] for h in (1e-6, -1e-6)
    )
    found = sum(np.sum(a * b) for a, b in zip(jax.tree.leaves(slope), jax.tree.leaves(direction)))
    assert found == pytest.approx((ahead - behind) / 2e-6, rel=2e-3)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1, 2, 0]])
def test_elimination_keeps_a_small_row_beside_a_large_one(order):
    rows = np.array([[1e4, -1e4], [1e-3, 0.0], [0.0, 2e-3]])[order]
    top, rest = eliminate(jnp.asarray(rows), 1)
    np.testing.assert_allclose(top, [[1e4, -1e4]], rtol=1e-6)
    assert np.sum(rest**2) == pytest.approx(5e-6, rel=1e-4)


def test_ragged_elements_that_are_grouped_by_cell_give_the_same_products():
    random, grid, size = np.random.default_rng(0), (6, 2), 20
    cell = random.integers(0, 11, (5, 8))
    grouped, plain = Scatter.of(cell, grid, size), Scatter(jnp.asarray(cell), grid)
    rows, cells = jnp.asarray(random.normal(size=(5, 8, 2, size))), jnp.asarray(random.normal(size=(*grid, size, 3)))
    assert grouped.members is not None
    np.testing.assert_allclose(grouped.product(rows, cells), plain.product(rows, cells), atol=1e-4)
    np.testing.assert_allclose(grouped.rows(rows).mT @ grouped.rows(rows), plain.total(rows.mT @ rows), atol=1e-4)
