import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from numpyro_vkf.solvers import forward, sample_choices, smooth_windows

pytestmark = [pytest.mark.quick, pytest.mark.small]


@pytest.mark.parametrize(("choices", "order"), [(3, 0), (3, 1), (2, 2)])
def test_against_a_sum_over_every_sequence(choices, order):
    steps, states = 4, choices**order
    potentials = np.random.default_rng(0).normal(size=(steps, 1, states, choices)).astype(np.float32)
    sequences = np.array(list(itertools.product(range(choices), repeat=steps)))
    padded = np.pad(sequences, ((0, 0), (order, 0)))
    windows = sum(padded[:, order - lag :][:, :steps] * choices**lag for lag in range(order + 1))
    log_joint = potentials.reshape(steps, -1)[np.arange(steps), windows].sum(1)
    exact = softmax(log_joint)

    assert forward(potentials).log_normalisers.sum() == pytest.approx(logsumexp(log_joint), abs=1e-5)
    each = [np.bincount(window, exact, states * choices) for window in windows.T]
    np.testing.assert_allclose(smooth_windows(potentials).reshape(steps, -1), each, atol=1e-5)
    drawn, log_probability = sample_choices(np.repeat(potentials, 40_000, 1), jax.random.key(0))
    index = choices ** np.arange(steps)[::-1] @ np.asarray(drawn)
    np.testing.assert_allclose(np.bincount(index, minlength=len(exact)) / 40_000, exact, atol=0.01)
    np.testing.assert_allclose(log_probability, np.log(exact)[index], atol=1e-4)
