import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import Adam

from benchmarks.gpu import filter_kl
from numpyro_vkf import AutoVKF
from numpyro_vkf.models import simulate_regression, time_varying_regression
from numpyro_vkf.reference import kalman_filter
from tests.helpers import KEY, elbo, fit, unfitted

pytestmark = pytest.mark.small


def log_evidence(x, y, Q):
    x = np.reshape(x, (*y.shape, 1, -1))
    return kalman_filter(
        y[..., None],
        initial_mean=np.ones(x.shape[-1]),
        initial_covariance=2.0,
        transition_matrix=1.0,
        transition_covariance=np.diag(np.atleast_1d(Q)),
        observation_matrix=x,
        observation_covariance=0.1,
    ).log_likelihood.sum()


def test_the_default_guide_is_exact_on_unseen_series_of_any_length_and_number():
    guide, params = fit(time_varying_regression, *simulate_regression(KEY)[:2])
    assert guide.roles == {"z0": "initial", "z": "path"}
    for series, steps in [(40, 200), (1, 2000)]:
        unseen = simulate_regression(jax.random.key(1), series, steps)
        assert filter_kl(guide, params, unseen) < 1e-5
        assert elbo(guide, params, *unseen[:2]) == pytest.approx(log_evidence(*unseen[:2], 0.1), rel=1e-5)


def test_several_regressors():
    Q = np.array([0.1, 0.01, 0.5])
    x, y, z = simulate_regression(KEY, 30, 100, num_regressors=3, Q=Q)
    np.testing.assert_allclose(np.diff(z, axis=0).var((0, 1)), Q, rtol=0.1)
    assert np.var(y - (x * z).sum(-1)) == pytest.approx(0.1, rel=0.1)
    assert elbo(*unfitted(time_varying_regression), x, y, Q=Q) == pytest.approx(log_evidence(x, y, Q), rel=1e-5)


def test_regressors_are_not_mistaken_for_series():
    x, y, _ = simulate_regression(KEY, 1, 10, num_regressors=3)
    with pytest.raises(ValueError, match=r"x\[:, None\]"):
        time_varying_regression(x[:, 0], y[:, 0])


def test_every_matrix_product_in_a_training_step_asks_for_full_precision():
    """A GPU would otherwise use TF32, which breaks the recursions. The model itself has no products."""
    x, y, _ = simulate_regression(KEY, 2, 10, num_regressors=5)
    svi = SVI(time_varying_regression, AutoVKF(time_varying_regression), Adam(0.01), Trace_ELBO(), R=None)
    lines = jax.jit(svi.update).lower(svi.init(KEY, x, y), x, y).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_so_does_every_product_of_the_models_own_that_the_guide_runs():
    def model(y):
        matrix = jnp.array([[1.0, 1.0], [0.0, 1.0]])
        z = sample("z", dist.GaussianStateSpace(len(y), matrix, covariance_matrix=0.1 * jnp.eye(2)))
        sample("y", dist.Normal(jax.jit(jnp.dot)(z, matrix[1]), 1.0), obs=y)

    guide, params = unfitted(model)
    answer = jax.jit(lambda y: (guide.sample_posterior(KEY, params, y), guide.filter(params, y)))
    products = [line for line in answer.lower(jnp.zeros(10)).as_text().splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(("chosen", "expected"), [(None, "highest"), ("tensorfloat32", "tensorfloat32")])
def test_on_an_accelerator_svi_runs_the_model_at_full_precision_unless_the_user_has_chosen(
    chosen, expected, monkeypatch
):
    def model(y):
        sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(jnp.ones(2), len(y))).T @ jnp.ones(2)), obs=y)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.config.update("jax_default_matmul_precision", chosen)
    try:
        fit(model, np.zeros(10))
        assert jax.default_matmul_precision.value == expected
    finally:
        jax.config.update("jax_default_matmul_precision", None)
