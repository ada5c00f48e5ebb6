"""The smoother and the filter on random stable systems, against a dense joint Gaussian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_vkf.gaussian.factors import Regression, Transition
from numpyro_vkf.gaussian.filter import filter_pairs
from numpyro_vkf.gaussian.smoother import pair_roots, roll_out, smooth
from tests.dense import dense_posterior, random_system

STEPS, OUTPUTS = 12, 2


def as_a_chain(y, m0, P0, A, Q, H, R):
    """Factors on w = (z[t-1], z[t]) around zero, their missing constant, and the transition that copies z[t]."""
    size = len(m0)
    rows, target = np.zeros((STEPS + 1, size + max(size, OUTPUTS), 2 * size)), []
    rows[0, :size, :size] = np.eye(size)  # row 0 has no previous state: these slots are padding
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
    factors = Regression(jnp.asarray(rows[:, None]), jnp.asarray(target[:, None])).around(jnp.zeros(2 * size))
    copy = jnp.broadcast_to(jnp.eye(size, 2 * size, size), (STEPS + 1, 1, size, 2 * size))
    return factors, Transition(copy, jnp.zeros((STEPS + 1, 1, size))), constant


@jax.jit
def solve(factors, transition):
    policy, log_evidence, _ = smooth(factors, transition)
    mean = roll_out(transition, policy.gain, policy.offsets(jnp.zeros_like(factors.gradient)))
    return mean[1:, 0], pair_roots(transition, policy)[1:, 0], log_evidence[0], filter_pairs(factors, transition)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_random_stable_systems(size):
    for seed in range(20):
        system = random_system(seed, STEPS, size, OUTPUTS)
        factors, transition, constant = as_a_chain(*system)
        mean, roots, log_evidence, filtered = jax.device_get(solve(factors, transition))
        exact_mean, covariance, exact_evidence = dense_posterior(*system)
        np.testing.assert_allclose(mean[:, size:], exact_mean, atol=1e-4)
        for t in range(1, STEPS):
            pair = slice((t - 1) * size, (t + 1) * size)
            np.testing.assert_allclose(roots[t] @ roots[t].T, covariance[pair, pair], atol=1e-4)
        assert log_evidence + constant == pytest.approx(exact_evidence, abs=1e-3)
        assert filtered.log_normaliser.sum() + constant == pytest.approx(exact_evidence, abs=1e-3)
        np.testing.assert_allclose(filtered.mean[-1, 0], mean[-1], atol=1e-4)
        np.testing.assert_allclose(filtered.root[-1, 0] @ filtered.root[-1, 0].T, roots[-1] @ roots[-1].T, atol=1e-4)
        assert (np.linalg.svd(filtered.root, compute_uv=False) > 1e-3).all()
