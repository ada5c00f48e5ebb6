"""What each stage of the default guide adds, on series that it never saw.

    python -m benchmarks.ablation [CASE ...]

The measure is the gap between the ELBO and the exact log evidence, from a grid. It equals the KL divergence from the
guide to the posterior. The stages are:

    mode        a Gaussian at the mode, with its curvature there (a kink's is a secant across the noise's own scale)
    one step    one fixed correction: every term is refitted over that Gaussian's covariance
    Gaussian    such steps until they converge, which is what the guide gives before any training
    LSTM        the guide after 1,000 steps of Adam(0.01) on 40 other series

Each of those takes one path. The last two are then measured with resampling, and the last columns say how many paths,
as a power of two from 8 up, the Gaussian needs to be as close as the LSTM.
"""

import argparse
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.util import log_density

from benchmarks.scalar_models import CASES, Case
from numpyro_vkf import AutoVKF
from numpyro_vkf.approximation.gaussian import Approximation
from numpyro_vkf.approximation.linearisation import Target, initial_covariances, linearise, next_covariances
from numpyro_vkf.approximation.newton import LinearisationPoint, newton_step
from numpyro_vkf.diagnostics.fit import find_fit
from numpyro_vkf.posterior import Posterior
from numpyro_vkf.variational.family import ResamplingPlan, Variational, sampler, standard_noise
from numpyro_vkf.variational.path import Conditional, condition, draw_path
from numpyro_vkf.variational.resampling import ROUND, resampled_log_weights

STEPS, SERIES, DRAWS, PATHS = 100, 40, 1000, 16


@jax.jit
def before_convergence(target: Target, gaussian: LinearisationPoint) -> tuple[Conditional, Conditional]:
    """The Gaussian at the mode, and the one that a single correction makes of it."""
    narrow = jax.tree.map(lambda x: jnp.full_like(x, 0.03**2), gaussian.covariances)
    mode = jax.lax.fori_loop(0, 100, lambda _, now: newton_step(target, now._replace(covariances=narrow)), gaussian)
    own_scale = jax.tree.map(lambda x: x.clip(max=1.0), initial_covariances(target, mode.path))
    linearised = linearise(target, mode.path, own_scale)
    posterior = linearised.linear.shifted(-linearised.linear.potentials.gradient).smooth().posterior
    covariances, chols = own_scale, posterior.marginal_cholesky()
    for _ in range(20):  # undoes the damping; the posterior is not updated in between
        covariances, _ = next_covariances(linearised, covariances, chols)
    at_mode = Conditional(mode.path, posterior, None)
    return at_mode, condition(target, mode._replace(covariances=covariances, chols=chols))


@jax.jit
def mean_log_weight(q: Variational, approximation: Approximation, keys: Array) -> Array:
    """The ELBO of a series, on average, under q's plan for resampling."""
    sample = sampler(q, approximation)
    return jax.lax.map(lambda key: resampled_log_weights(q, sample(standard_noise(q, key)), key)[0], keys).mean()


def row(model: Case) -> list[str]:
    training, unseen = model.simulate(STEPS, SERIES)
    guide = AutoVKF(model)
    svi = SVI(model, guide, optax.adam(0.01), Trace_ELBO())
    state = svi.init(jax.random.key(1), training)
    trained = svi.run(jax.random.key(1), 1000, training, init_state=state, progress_bar=False).params
    evidence, keys = model.exact(unseen).log_evidence.mean(), jax.random.split(jax.random.key(2), DRAWS)
    plain, lstm = (
        find_fit(guide, x, (unseen,), None, None, 1, False).posterior for x in (svi.get_params(state), trained)
    )
    target, approximation = plain.q.at_centre(), plain.approximation()

    @jax.jit
    def stage_gap(conditional: Conditional) -> Array:
        def elbo(key: Array) -> Array:
            path, log_q, _ = draw_path(target, conditional, None, jax.random.normal(key, target.ssm.shape))
            return log_density(model, (unseen,), {}, target.ssm.site_values({}, path, key).values)[0] - log_q.sum()

        return evidence - jax.lax.map(elbo, keys).mean() / SERIES

    def gap(posterior: Posterior, paths: int) -> float:
        """With that many paths for every series, in the guide's own blocks."""
        blocks = plan.blocks if (plan := posterior.proposal[0].plan) else np.ones(SERIES, np.float32)
        q = replace(posterior.q, plan=ResamplingPlan(np.full(SERIES, paths // ROUND, np.int32), blocks))
        return evidence - float(mean_log_weight(q, approximation, keys[: max(50, DRAWS * ROUND // max(paths, ROUND))]))

    untrained = {paths: gap(plain, paths) for paths in (1, 8, 16, 32, 64, 128, 256, 512)}

    def paths_to_match(wanted: float) -> str:
        return next((str(paths) for paths, found in untrained.items() if found <= wanted), f"over {max(untrained)}")

    alone, resampled = gap(lstm, 1), gap(lstm, PATHS)
    gaps = [*map(stage_gap, before_convergence(target, approximation.point)), untrained[1], alone, untrained[PATHS]]
    return [*(f"{x:.3f}" for x in [*gaps, resampled]), paths_to_match(alone), paths_to_match(resampled)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    print(f"ELBO gap in nats per series of {STEPS} steps")
    stages = f"mode | one step | Gaussian | LSTM | Gaussian, {PATHS} paths | LSTM, {PATHS} paths"
    print(f"| case | {stages} | paths to match the LSTM | to match it with {PATHS} |\n" + "|---" * 9 + "|")
    for name in parser.parse_args().cases or CASES:
        print(f"| {name} | {' | '.join(row(CASES[name]))} |", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
