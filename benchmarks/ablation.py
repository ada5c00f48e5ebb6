"""What each stage of the default guide adds, on series that it never saw.

    python -m benchmarks.ablation [CASE ...]

The measure is the gap between the ELBO and the exact log evidence, from a grid. It equals the KL divergence from the
guide to the posterior. The stages are:

    mode        a Gaussian at the mode, with its curvature there (a kink's is a secant across the noise's own scale)
    one step    one fixed correction: every term is refitted over that Gaussian's covariance
    Gaussian    such steps until they converge, which is what the guide gives before any training
    LSTM        the guide after 1,000 steps of Adam(0.01) on 40 other series
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.util import log_density

from benchmarks.scalar_models import CASES, Case
from numpyro_vkf import AutoVKF
from numpyro_vkf.approximation.linearisation import Target, initial_covariances, linearise, next_covariances
from numpyro_vkf.approximation.newton import LinearisationPoint, newton_step
from numpyro_vkf.approximation.search import search
from numpyro_vkf.frontend.arguments import Arguments
from numpyro_vkf.frontend.parsing import Hints
from numpyro_vkf.variational.path import Conditional, condition, draw_path

STEPS, SERIES, DRAWS = 100, 40, 1000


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
        covariances, _ = next_covariances(linearised.slopes, covariances, chols)
    at_mode = Conditional(mode.path, posterior, None)
    return at_mode, condition(target, mode._replace(covariances=covariances, chols=chols))


def elbo_gaps(model: Case) -> list[tuple[float, float]]:
    """Each stage's gap in nats per series, and its standard error."""
    training, unseen = model.simulate(STEPS, SERIES)
    guide = AutoVKF(model)
    svi = SVI(model, guide, optax.adam(0.01), Trace_ELBO())
    state = svi.init(jax.random.key(1), training)
    trained = svi.run(jax.random.key(1), 1000, training, init_state=state, progress_bar=False).params

    def of_guide(params: dict) -> Callable[[Array], Array]:
        return lambda key: -Trace_ELBO().loss(key, params, model, guide, unseen)

    target = Target(guide.parser.parse(guide.parser.trace(Arguments((unseen,), {})), Hints()).ssm, {})

    def of_stage(conditional: Conditional) -> Callable[[Array], Array]:
        def elbo(key: Array) -> Array:
            path, log_q, _ = draw_path(target, conditional, None, jax.random.normal(key, target.ssm.shape))
            return log_density(model, (unseen,), {}, target.ssm.site_values({}, path, key).values)[0] - log_q.sum()

        return elbo

    stages = before_convergence(target, search(target).best)
    elbos = [*map(of_stage, stages), of_guide(svi.get_params(state)), of_guide(trained)]
    draws = [jax.lax.map(elbo, jax.random.split(jax.random.key(2), DRAWS)) for elbo in elbos]

    evidence = model.exact(unseen).log_evidence.sum()
    return [((evidence - np.float64(x).mean()) / SERIES, float(x.std()) / DRAWS**0.5 / SERIES) for x in draws]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    print(f"ELBO gap in nats per series of {STEPS} steps")
    print("| case | mode | one step | Gaussian | LSTM | LSTM / one step | LSTM / Gaussian | largest s.e. |")
    print("|---" * 8 + "|")
    for name in parser.parse_args().cases or CASES:
        gaps, errors = zip(*elbo_gaps(CASES[name]))
        cells = [
            *(f"{gap:.3f}" for gap in gaps),
            f"{gaps[3] / gaps[1]:.2f}",
            f"{gaps[3] / gaps[2]:.2f}",
            f"{max(errors):.3f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
