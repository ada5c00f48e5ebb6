"""The smoother and the filter on random stable systems, against a dense joint Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_vkf.solvers import (
    Gaussian,
    LinearGaussianModel,
    Potentials,
    PseudoObservations,
    Transition,
    predict,
    update,
)
from tests.dense import dense_posterior, random_system

pytestmark = [pytest.mark.quick, pytest.mark.small]

STEPS, OUTPUTS = 12, 2


def by_hand(y, m0, P0, A, Q, H, R):
    """Potentials on w = (z[t-1], z[t]) around zero, their missing constant, and the transition that copies z[t]."""
    size = len(m0)
    rows, target = np.zeros((STEPS + 1, size + max(size, OUTPUTS), 2 * size)), []
    rows[0, :size, :size] = np.eye(size)  # time 0 has no previous state: these components are padding
    rows[0, size : 2 * size, size:] = first = np.linalg.inv(np.linalg.cholesky(P0))
    target = np.zeros(rows.shape[:2])
    target[0, size : 2 * size] = first @ m0
    diagonals = [np.ones(size), np.diag(first)]
    for t in range(STEPS):
        seen = ~np.isnan(y[t])
        step, noise = (np.linalg.inv(np.linalg.cholesky(x)) for x in (Q[t], R[t][seen][:, seen]))
        rows[t + 1, :size] = step @ np.hstack([-A[t], np.eye(size)])
        rows[t + 1, size : size + seen.sum(), size:] = noise @ H[t][seen]
        target[t + 1, size : size + seen.sum()] = noise @ y[t][seen]
        diagonals += [np.diag(step), np.diag(noise)]
    constant = np.sum(np.log(np.concatenate(diagonals)) - 0.5 * np.log(2 * np.pi))
    potentials = PseudoObservations(jnp.asarray(rows[:, None]), jnp.asarray(target[:, None])).around(
        jnp.zeros(2 * size)
    )
    copy = jnp.broadcast_to(jnp.eye(size, 2 * size, size), (STEPS + 1, 1, size, 2 * size))
    return potentials, Transition(copy, jnp.zeros((STEPS + 1, 1, size))), constant


@jax.jit
def solve(potentials, transition):
    model = LinearGaussianModel(potentials, transition)
    posterior, log_evidence, _ = model.smooth()
    return posterior.mean()[1:, 0], posterior.marginal_cholesky()[1:, 0], log_evidence[0], model.filter()


@pytest.mark.parametrize("size", [1, 2, 5])
def test_random_stable_systems(size):
    for seed in range(20):
        system = random_system(seed, STEPS, size, OUTPUTS)
        potentials, transition, constant = by_hand(*system)
        mean, chols, log_evidence, filtered = jax.device_get(solve(potentials, transition))
        exact_mean, covariance, exact_evidence = dense_posterior(*system)
        np.testing.assert_allclose(mean[:, size:], exact_mean, atol=1e-4)
        for t in range(1, STEPS):
            pair = slice((t - 1) * size, (t + 1) * size)
            np.testing.assert_allclose(chols[t] @ chols[t].T, covariance[pair, pair], atol=1e-4)
        assert log_evidence + constant == pytest.approx(exact_evidence, abs=1e-3)
        assert filtered.log_normaliser.sum() + constant == pytest.approx(exact_evidence, abs=1e-3)
        np.testing.assert_allclose(filtered.mean[-1, 0], mean[-1], atol=1e-4)
        np.testing.assert_allclose(filtered.chol[-1, 0] @ filtered.chol[-1, 0].T, chols[-1] @ chols[-1].T, atol=1e-4)
        assert (np.linalg.svd(filtered.chol, compute_uv=False) > 1e-3).all()


def test_draws_have_the_whole_joint_covariance():
    """A draw is affine in its noise, so its Jacobian is a square root of that covariance."""
    system = random_system(0, STEPS, 2, OUTPUTS)
    potentials, transition, _ = by_hand(*system)

    def draw(noise):
        return LinearGaussianModel(potentials, transition).smooth().posterior.sample(noise)[1:, 0, 2:].ravel()

    loadings = np.float64(jax.jit(jax.jacfwd(draw))(jnp.zeros((STEPS + 1, 1, 4)))).reshape(2 * STEPS, -1)
    np.testing.assert_allclose(loadings @ loadings.T, dense_posterior(*system)[1], atol=1e-4)


def test_update_and_predict_are_the_textbooks():
    """One step of z' = 0.8 z + N(0, 0.3²), with y = z' + N(0, 0.5²) seen to be 2, from z ~ N(1, 0.7²)."""
    rows = jnp.array([[[-0.8 / 0.3, 1 / 0.3], [0.0, 1 / 0.5]]])
    potentials = Potentials(jnp.zeros(1), jnp.array([[0.0, 2 / 0.5**2]]), rows)
    filtered = update(Gaussian(jnp.ones((1, 1)), jnp.full((1, 1, 1), 0.7)), potentials)
    mean, chol = predict(filtered, Transition(jnp.array([[[0.0, 1.0]]]), jnp.zeros((1, 1))))
    variance = 0.8**2 * 0.7**2 + 0.3**2
    gain = variance / (variance + 0.5**2)
    assert (mean.item(), chol.item() ** 2) == pytest.approx((0.8 + gain * (2 - 0.8), (1 - gain) * variance), rel=1e-5)
