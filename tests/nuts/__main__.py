"""Runs NUTS and stores its moments. Do so after any change to a case.

python -m tests.nuts [CASE ...]
"""

import sys

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import MCMC, NUTS

from tests.nuts import CASES, FOLDER

for name in sys.argv[1:] or CASES:
    case = CASES[name]
    args = case.data()
    kernel = NUTS(case.model, target_accept_prob=0.9, **case.options())
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=5000, num_chains=4, chain_method="sequential", progress_bar=False)
    mcmc.run(jax.random.key(0), *args)
    draws = {site: np.asarray(x, float) for site, x in mcmc.get_samples(group_by_chain=True).items()}
    moving = np.concatenate([x.reshape(4, 5000, -1) for x in draws.values()], -1)
    moving = moving[..., moving.std((0, 1)) > 1e-6]
    r_hat, effective = split_gelman_rubin(moving).max(), np.abs(effective_sample_size(moving)).min()
    print(f"{name}: R-hat is at most {r_hat:.3f}, with at least {effective:.0f} effective draws", flush=True)
    assert r_hat < 1.01 and effective > 1000, "too rough to serve as a reference"
    moments = {site: np.float32([x.mean((0, 1)), x.std((0, 1))]) for site, x in draws.items()}
    np.savez(FOLDER / f"{name}.npz", *args, **moments)
