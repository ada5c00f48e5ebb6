"""`filter` against an exact grid filter on unseen series, and `update` against `filter`.

python -m benchmarks.filtering [CASE ...]
"""

import argparse
import time

import jax
import numpy as np
import optax
from numpyro.infer import SVI, Trace_ELBO

from benchmarks.scalar_models import CASES, Case
from numpyro_vkf import AutoVKF

STEPS, SERIES = 200, 10


def measure(model: Case) -> list[str]:
    training, unseen = model.simulate(STEPS, SERIES)
    guide = AutoVKF(model)
    svi = SVI(model, guide, optax.adam(0.01), Trace_ELBO())
    params = svi.get_params(svi.init(jax.random.key(0), training))  # the filter of such a model needs no training
    whole, exact = jax.device_get(guide.filter(params, unseen)), model.exact(unseen)
    error = (whole.mean["z"] - exact.filtered.mean) / exact.filtered.sd
    now, apart, seconds = guide.filter(params, unseen[:1]), [], []
    for step in range(1, STEPS):
        start = time.perf_counter()
        now = guide.update(params, now, unseen[step : step + 1])
        seconds.append(time.perf_counter() - start)
        apart.append(np.abs(np.asarray(now.mean["z"]) - whole.mean["z"][step]) / whole.sd["z"][step])
    return [
        f"{np.sqrt(np.mean(error**2)):.3f}",
        f"{np.exp(np.log(whole.sd['z'] / exact.filtered.sd).mean()):.3f}",
        f"{np.mean(whole.log_predictive.sum(0) - exact.log_evidence) / STEPS:.4f}",
        f"{np.max(apart):.3f}",
        f"{1e3 * np.median(seconds):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    print(f"{SERIES} series of {STEPS} steps. Errors are in exact sds, or in nats per step.")
    print("| case | RMS mean error | sd ratio | log predictive error | largest gap to update | ms per update |")
    print("|---" * 6 + "|")
    for name in parser.parse_args().cases or CASES:
        print(f"| {name} | {' | '.join(measure(CASES[name]))} |", flush=True)


if __name__ == "__main__":
    main()
