"""The parallel-in-time forms against the sequential ones, gradients included."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.infer import Trace_ELBO

from numpyro_vkf import AutoVKF
from numpyro_vkf.solvers import LinearGaussianModel, parallel
from numpyro_vkf.solvers.potentials import Potentials, Transition
from tests.helpers import KEY, assert_close, draw_moments, fit, local_level, noisy_walk, untrained

pytestmark = pytest.mark.small


def both_forms(function, *args):
    results = []
    for is_parallel in (False, True):
        with parallel.forcing(is_parallel):
            results.append(jax.device_get(jax.jit(function)(*args)))
    return results


def assert_same(sequential, parallel, tolerance=2e-4):
    for one, other in zip(jax.tree.leaves(sequential), jax.tree.leaves(parallel), strict=True):
        assert np.isfinite(one).all()
        np.testing.assert_allclose(other, one, atol=tolerance * np.abs(one).max())


@pytest.mark.parametrize(("states", "latents"), [(1, 1), (3, 1)])  # in the second, most of the state has no noise
def test_every_pass_and_its_gradient(states, latents):
    random, grid, size = np.random.default_rng(0), (37, 2), states + latents
    rows = 0.5 * random.normal(size=(*grid, size, size)) + np.eye(size)
    rows[1:, :, : states - 1] = 0  # no step pins its whole state down
    potentials = Potentials(random.normal(size=grid), random.normal(size=(*grid, size)), rows)
    transition = Transition(random.normal(size=(*grid, states, size)) / size, random.normal(size=(*grid, states)))
    noise = random.normal(size=(*grid, size))

    def passes(potentials, transition):
        model = LinearGaussianModel(potentials, transition)
        posterior, log_evidence, _ = model.smooth()
        mean, chol, log_normaliser = model.filter()
        path, chols = posterior.sample(noise), posterior.marginal_cholesky()
        results = posterior, log_evidence, path, chols @ chols.mT, mean, chol @ chol.mT, log_normaliser
        return sum(jnp.sum(x * jnp.cos(jnp.arange(x.size)).reshape(x.shape)) for x in jax.tree.leaves(results)), results

    assert_same(*both_forms(jax.grad(passes, (0, 1), has_aux=True), potentials, transition))


def test_the_elbo_and_its_gradient_on_counts_have_no_callback():
    def model(y):
        z = sample("z", dist.GaussianRandomWalk(sample("step_sd", dist.HalfNormal(1.0)), len(y)))
        sample("y", dist.Poisson(jnp.exp(z)), obs=y)

    guide, params = fit(model, y := np.random.default_rng(0).poisson(2.0, 50))
    step = jax.value_and_grad(lambda params: Trace_ELBO().loss(KEY, params, model, guide, y))
    assert "callback" not in str(jax.make_jaxpr(step)(params))
    assert_same(*both_forms(step, params), tolerance=5e-3)


def test_a_long_series_with_a_small_step_matches_kalman():
    def model(y):
        sample("y", dist.Normal(sample("z", dist.GaussianRandomWalk(1e-3, len(y))), 1.0), obs=y)

    y, guide = noisy_walk(20_000, 1e-3, 1.0), AutoVKF(model)
    with parallel.forcing(True):
        draws = draw_moments(guide, untrained(guide), y, count=1000)
        evidence = guide.filter(untrained(guide), y).log_predictive.sum()
    assert_close(draws["z"], exact := local_level(y, 1e-3, 1.0), mean=0.06)
    assert float(evidence) == pytest.approx(exact.log_likelihood, abs=0.05)


def test_the_form_follows_the_device_and_the_shapes(monkeypatch):
    def lowered(steps, width, platform):
        choose = jax.jit(lambda x: parallel.either(steps, width, lambda: jnp.sin(x), lambda: jnp.tanh(x)))
        return "tanh" in choose.trace(1.0).lower(lowering_platforms=(platform,)).as_text()

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert lowered(100_000, 4, "cuda")
    assert not (lowered(100_000, 4, "cpu") or lowered(200, 160_000, "cuda") or lowered(20, 4, "cuda"))
