"""Resampling of the path, against the exact evidence and marginals from a grid."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy.special import logsumexp

from benchmarks.scalar_models import CASES, Case
from numpyro_vkf.variational.family import ResamplingPlan, sampler, standard_noise
from numpyro_vkf.variational.misfit import NoiseShape
from numpyro_vkf.variational.resampling import resampled_log_weights
from tests.diagnostics.models import fitted_level
from tests.helpers import KEY, assert_close, draw_moments, posterior_of, unfitted


@jax.jit
def weigh(q, approximation, keys):
    draw = sampler(q, approximation)
    return jax.lax.map(lambda key: resampled_log_weights(q, draw(standard_noise(q, key)), key)[0], keys)


def log_weights(q, approximation, count, rounds=None, blocks=None):
    """(draws, series), under the guide's own plan or the one that is given."""
    if rounds is not None:
        q = replace(q, plan=ResamplingPlan(0 * q.plan.rounds + rounds, 0 * q.plan.blocks + blocks))
    return np.float64(weigh(q, approximation, jax.random.split(KEY, count)))


def test_weights_stay_unbiased_with_blocks_and_defensive_noise():
    model = CASES["student-observations"]
    y = model.simulate(64, 3)[0]
    proposal, evidence = posterior_of(*unfitted(model), y).proposal, model.exact(y).log_evidence
    alone, resampled = (log_weights(*proposal, 4000, *plan) - evidence for plan in [(0, 1), (4, 3)])
    np.testing.assert_allclose(logsumexp(resampled, 0) - np.log(len(resampled)), 0, atol=0.08)
    assert (0.4 * alone.mean(0) < resampled.mean(0)).all() and (resampled.mean(0) < 0).all()


def test_blocks_keep_the_bound_tight_on_long_series():
    model = CASES["laplace-observations"]
    y = model.simulate(1500, 2)[0]
    (q, approximation), evidence = posterior_of(*unfitted(model), y).proposal, model.exact(y).log_evidence
    alone, whole, in_blocks = (
        np.mean(evidence - log_weights(q, approximation, 100, *plan)) for plan in [(0, 1), (q.plan.rounds, 1), ()]
    )
    assert 0 < in_blocks < 0.15 * alone and whole > 0.4 * alone


def test_blocks_are_no_shorter_than_the_posteriors_memory():
    def model(y):  # the data pin down only a curved function of the two walks
        rate, logit = (sample(name, dist.GaussianRandomWalk(0.12, len(y))) for name in ("rate", "logit"))
        sample("y", dist.Poisson(40 * jax.nn.sigmoid(logit) * jnp.exp(rate)), obs=y)

    q, approximation = posterior_of(*unfitted(model), np.random.default_rng(0).poisson(20, 100)).proposal
    own, short = (log_weights(q, approximation, 100, *plan).mean() for plan in [(), (q.plan.rounds, 4)])
    assert q.plan.blocks == 1 and own > short + 0.5


def test_a_break_of_uncertain_date_gets_its_marginals():
    model = Case(lambda z: dist.StudentT(2.0, z, 0.1), lambda z: dist.Normal(z, 0.5))
    y = (1.5 * (np.arange(40) > 20) + 0.5 * np.random.default_rng(1).normal(size=40))[:, None]
    assert_close(draw_moments(*unfitted(model), y, count=2000)["z"], model.exact(y).smoothed, mean=0.08, sd=0.08)


@pytest.mark.quick
def test_a_proposal_that_is_exact_or_close_takes_one_path():
    guide, params = fitted_level()
    assert not params["auto_weight_variance"].ndim and posterior_of(guide, params).proposal[0].plan is None
    large_counts = Case(lambda z: dist.Normal(z, 0.1), lambda z: dist.Poisson(jnp.exp(z + 6)))
    assert posterior_of(*unfitted(large_counts), np.full((30, 1), 400)).proposal[0].plan is None


@pytest.mark.quick
def test_resampled_noise_gives_the_lstm_the_gradient_of_its_likelihood():
    random = np.random.default_rng(0)
    coefficients, direction = 0.3 * random.normal(size=(2, 4, 3, 5, 1, 1))
    noise, lean = random.normal(size=(2, 5, 1, 1))
    with jax.enable_x64():
        shaped = NoiseShape(coefficients).apply(noise, lean)[0]

        def log_likelihood(step):
            shape, plain = NoiseShape(coefficients + step * direction), noise
            for _ in range(5):  # Newton's method for the inverse
                now, log_slope = shape.apply(plain, lean)
                plain = plain - (now - shaped) / jnp.exp(log_slope)
            return jnp.sum(-0.5 * plain**2 - shape.apply(plain, lean)[1])

        def applied(coefficients):
            return NoiseShape(coefficients, np.array([True])).apply(noise, lean)

        moved, change = jax.jit(lambda: jax.jvp(applied, (coefficients,), (direction,))[1])()
        assert not moved.any()
        assert change.sum() == pytest.approx(float(log_likelihood(1e-4) - log_likelihood(-1e-4)) / 2e-4, rel=1e-4)
