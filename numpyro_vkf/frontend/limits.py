"""The sizes past which a model is refused, and the slack that the front end allows."""

from numpyro_vkf.errors import ModelError

MAX_STATE = 128  # numbers per series in the state, and in one step's latent sites
MAX_STATIC = 256  # linear parameters per series, where they are kept beside the state
MAX_DENSE = 700  # latent numbers per series, where densities tie them all together
MAX_GLOBALS = 1000
MAX_NONLINEAR_PARAMS, MAX_FILTERED_PARAMS = 16, 3  # numbers per series
MAX_WINDOWS = 4096  # combinations of the regimes that one step's densities depend on

MAX_LAG = 2  # recursions and innovations may be this many steps shorter, as when a first value is given


def too_long_a_loop(name: str) -> ModelError:
    return ModelError(
        f"Site '{name}' is one of many that a Python loop makes, and they hold over the limit of {MAX_DENSE} numbers. "
        "Write the loop with `numpyro.contrib.control_flow.scan`, which has no limit on its length: "
        "`scan(lambda z, y: (sample('z', Normal(z, scale)), None), z0, ys)`."
    )
