import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.infer.util import log_density

from numpyro_vkf import AutoVKF
from numpyro_vkf.inference import posterior
from tests.helpers import KEY, elbo, fit, local_level, noisy_walk


def scrambled(params):
    random = np.random.default_rng(0)
    return {name: value + random.normal(size=value.shape).astype("f") for name, value in params.items()}


def test_no_weights_can_spoil_an_exact_posterior():
    def model(y):
        sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(0.3, len(y))), 0.5), obs=y)

    y = noisy_walk(30)
    guide, params = fit(model, y)
    assert elbo(guide, scrambled(params), y) == pytest.approx(local_level(y, 0.3, 0.5).log_likelihood, abs=1e-3)


def test_the_reported_density_is_that_of_the_draws(monkeypatch):
    """By the change of variables, with arbitrary weights, a positive site and a nonlinear transition."""

    def model(y):
        pushes = sample("pushes", dist.Gamma(4.0, 4.0).expand([len(y)]).to_event(1))
        z = jax.lax.scan(lambda z, push: (jnp.sin(z) + push,) * 2, 0.0, pushes)[1]
        sample("y", dist.Laplace(z, 0.5), obs=y)

    y = 1.5 + noisy_walk(6, 0.1, 0.5)
    params = scrambled(fit(model, y)[1])
    guide = AutoVKF(model)

    def draw(noise):
        monkeypatch.setattr(
            posterior, "standard_noise", lambda p, _: posterior.Noise(p.centre, jnp.zeros((1, 0)), noise)
        )
        log_q, trace = log_density(handlers.seed(guide, KEY), (y,), {}, params)
        return trace["pushes"]["value"], log_q

    noise = jax.random.normal(KEY, (7, 1, 2))
    jacobian, log_q = jax.jit(jax.jacfwd(draw, has_aux=True))(noise)
    expected = dist.Normal().log_prob(noise[1:, 0, 1]).sum() - np.linalg.slogdet(jacobian[:, 1:, 0, 1])[1]
    assert float(log_q) == pytest.approx(float(expected), abs=1e-3)
