import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.infer import Trace_ELBO
from numpyro.infer.util import log_density

from benchmarks.scalar_models import CASES
from numpyro_vkf import AutoVKF
from numpyro_vkf.variational.family import Noise
from tests.helpers import KEY, elbo, fit, local_level, noisy_walk, untrained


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
    params = scrambled(fit(model, y)[1]) | {"auto_weight_variance": 0.0}  # one path
    guide = AutoVKF(model)

    def draw(noise):
        monkeypatch.setattr("numpyro_vkf.guide.standard_noise", lambda q, _: Noise(q.centre, jnp.zeros((1, 0)), noise))
        log_q, trace = log_density(handlers.seed(guide, KEY), (y,), {}, params)
        return trace["pushes"]["value"], log_q

    noise = jax.random.normal(KEY, (7, 1, 2))
    jacobian, log_q = jax.jit(jax.jacfwd(draw, has_aux=True))(noise)
    expected = dist.Normal().log_prob(noise[1:, 0, 1]).sum() - np.linalg.slogdet(jacobian[:, 1:, 0, 1])[1]
    assert float(log_q) == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize(("name", "share"), [("laplace-observations", 0.75), ("sparse-counts", 0.9)])
def test_it_removes_most_of_the_divergence_on_unseen_series(name, share):
    """The two ends of the README's 78% to 94%, by the method of `benchmarks.ablation` with fewer draws."""
    model = CASES[name]
    training, unseen = model.simulate(100, 40)
    guide, params = fit(model, training, steps=1000)
    evidence, keys = model.exact(unseen).log_evidence.sum(), jax.random.split(KEY, 400)

    @jax.jit
    def losses(params):
        return jax.lax.map(lambda key: Trace_ELBO().loss(key, params, model, guide, unseen), keys)

    before, after = (
        evidence + np.float64(losses(x)).mean()
        for x in ({name: untrained(guide).get(name, x) for name, x in params.items()}, params)
    )
    assert -0.05 * before < after < (1 - share) * before
