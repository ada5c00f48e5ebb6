"""A linear-Gaussian chain as one joint Gaussian, in float64 NumPy. Nothing here calls the package."""

import numpy as np
from scipy import stats


def dense_posterior(y, m0, P0, A, Q, H, R):
    """Mean (T, n), covariance (T n, T n) and log evidence of z[1..T], from one joint Gaussian.

    A, Q, H and R have a leading time axis. NaN in y is a gap.
    """
    steps, size = len(y), len(m0)
    from_noise = np.zeros((steps, size, steps + 1, size))
    previous = np.zeros((size, steps + 1, size))
    previous[:, 0] = np.eye(size)
    for t in range(steps):
        previous = np.einsum("ij,jkl->ikl", A[t], previous)
        previous[:, t + 1] += np.eye(size)
        from_noise[t] = previous
    mean = (from_noise[:, :, 0] @ m0).ravel()
    covariance = np.einsum("tikl,klm,sjkm->tisj", from_noise, np.stack([P0, *Q]), from_noise, optimize=True)
    covariance = covariance.reshape(steps * size, -1)
    seen = ~np.isnan(y.ravel())
    design = np.einsum("ts,tij->tisj", np.eye(steps), H).reshape(y.size, -1)[seen]
    noise = np.einsum("ts,tij->tisj", np.eye(steps), R).reshape(y.size, -1)[seen][:, seen]
    marginal = design @ covariance @ design.T + noise
    gain = np.linalg.solve(marginal, design @ covariance).T
    evidence = stats.multivariate_normal(design @ mean, marginal).logpdf(y.ravel()[seen])
    mean = mean + gain @ (y.ravel()[seen] - design @ mean)
    return mean.reshape(steps, size), covariance - gain @ design @ covariance, evidence


def random_system(seed, steps, states, outputs):
    """Data with gaps, and the arguments of `dense_posterior` for a stable system that changes at every step."""
    random = np.random.default_rng(seed)

    def covariances(size, count):
        roots = random.normal(size=(count, size, size))
        return roots @ roots.transpose(0, 2, 1) / size + 0.1 * np.eye(size)

    A = random.normal(size=(steps, states, states))
    A *= 0.95 / np.linalg.norm(A, 2, axis=(1, 2), keepdims=True)
    y = np.where(random.random((steps, outputs)) < 0.25, np.nan, random.normal(size=(steps, outputs)))
    H, m0 = random.normal(size=(steps, outputs, states)), random.normal(size=states)
    return y, m0, covariances(states, 1)[0], A, covariances(states, steps), H, covariances(outputs, steps)
