"""The Kalman references, against a dense joint Gaussian and against statsmodels."""

import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from numpyro_vkf.reference import kalman_filter, kalman_smoother
from tests.dense import dense_posterior, random_system

pytestmark = pytest.mark.quick


def named(m0, P0, A, Q, H, R):
    names = ["initial_mean", "initial_covariance", "transition_matrix", "transition_covariance"]
    return dict(zip([*names, "observation_matrix", "observation_covariance"], [m0, P0, A, Q, H, R]))


@pytest.mark.parametrize("seed", range(4))
def test_against_a_dense_gaussian(seed):
    y, *system = random_system(seed, steps=8, states=seed + 1, outputs=2)
    smoothed, filtered = kalman_smoother(y, **named(*system)), kalman_filter(y, **named(*system))
    mean, covariance, evidence = dense_posterior(y, *system)
    np.testing.assert_allclose(smoothed.mean, mean, atol=1e-9)
    np.testing.assert_allclose(smoothed.sd.ravel() ** 2, np.diag(covariance), atol=1e-9)
    assert smoothed.log_likelihood == pytest.approx(evidence)
    so_far = dense_posterior(np.where(np.arange(8)[:, None] <= 5, y, np.nan), *system)
    np.testing.assert_allclose(filtered.mean[5], so_far[0][5], atol=1e-9)
    assert filtered.log_predictive[:6].sum() == pytest.approx(so_far[2])


def test_against_statsmodels_with_offsets():
    y, m0, P0, A, Q, H, R = random_system(0, steps=40, states=3, outputs=2)
    drift, bias = np.array([0.1, -0.2, 0.3]), np.array([1.0, -1.0])
    ours = kalman_smoother(y, **named(m0, P0, A, Q, H, R), transition_offset=drift, observation_offset=bias)

    def time_last(matrices, ahead=0):
        return np.moveaxis(np.roll(matrices, -ahead, 0), 0, -1).copy()

    theirs = KalmanSmoother(2, 3)
    theirs.bind(y.copy())
    theirs["design"], theirs["obs_cov"], theirs["obs_intercept"] = time_last(H), time_last(R), bias
    theirs["transition"], theirs["state_cov"], theirs["state_intercept"] = time_last(A, 1), time_last(Q, 1), drift
    theirs["selection"] = np.eye(3)
    theirs.initialize_known(A[0] @ m0 + drift, A[0] @ P0 @ A[0].T + Q[0])
    result = theirs.smooth()
    np.testing.assert_allclose(ours.mean, result.smoothed_state.T, atol=1e-8)
    np.testing.assert_allclose(ours.covariance, np.moveaxis(result.smoothed_state_cov, -1, 0), atol=1e-8)
    np.testing.assert_allclose(ours.log_predictive, result.llf_obs, atol=1e-8)


def test_a_batch_is_its_members_and_an_ambiguous_shape_is_refused():
    y, m0, P0, *matrices = random_system(0, steps=6, states=2, outputs=2)
    batch = np.stack([y, -y, 2 * y], 1)
    together = kalman_smoother(batch, **named(m0, P0, *(matrix[:, None] for matrix in matrices)))
    np.testing.assert_allclose(together.mean[:, 1], kalman_smoother(-y, **named(m0, P0, *matrices)).mean)
    with pytest.raises(ValueError, match="axis.*for time and each batch axis"):
        kalman_filter(batch, **named(m0, P0, *matrices))
