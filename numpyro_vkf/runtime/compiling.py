"""`jax.jit`, with no more optimisation than the work will repay. On small problems, compiling is most of the time."""

from bisect import bisect
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.metadata import version
from typing import Any, TypeVar, cast

import jax
import numpy as np

from numpyro_vkf.runtime.cache import Cache
from numpyro_vkf.runtime.eager import is_concrete

Function = TypeVar("Function", bound=Callable[..., Any])

# JAX 0.10 still has an older code generator for the CPU, which takes half as long and gives slower code.
_OLDER = {"xla_cpu_use_fusion_emitters": False} if version("jaxlib").startswith("0.10.") else {}
_UNOPTIMISED = _OLDER | {"xla_backend_optimization_level": 0}
_WIDE = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has such registers; XLA's default is 256
_OPTIONS = _UNOPTIMISED, _OLDER, _WIDE, None  # from small work to large, and for an accelerator
_WORK = 3e6, 3e8  # between them: numbers in the arguments, times the runs

# Each new shape of data takes a dozen programs, and hundreds of memory maps. Linux allows a process 65,530.
_programs = Cache[Callable](256)


def jit_for(runs: float | Callable[..., float], static_argnums: Sequence[int] = ()) -> Callable[[Function], Function]:
    """For a function that does its arguments' worth of work about `runs` times. `runs` may be a function of them."""

    def decorate(function: Function) -> Function:
        traced = jax.jit(function, static_argnums=static_argnums)

        def compiled(options: dict[str, Any] | None) -> Callable:
            """JAX keeps machine code for as long as the function lives that it was given, so this is a new one."""
            own = wraps(function)(lambda *args: traced(*args))
            return jax.jit(own, static_argnums=static_argnums, compiler_options=options)

        @wraps(function)
        def call(*args: Any) -> Any:
            leaves = jax.tree.leaves([arg for index, arg in enumerate(args) if index not in static_argnums])
            if not is_concrete(leaves):
                return traced(*args)  # JAX takes compiler options only at the top level
            sizes = tuple(map(np.size, leaves))
            work = sum(sizes) * (runs(*args) if callable(runs) else runs)
            level = bisect(_WORK, work) if jax.default_backend() == "cpu" else -1
            with jax.core.eval_context():
                return _programs.get((function, level, sizes), lambda: compiled(_OPTIONS[level]))(*args)

        return cast(Function, call)

    return decorate


def keep_products_precise() -> None:
    """An accelerator rounds a matrix product to TF32 by default. SVI runs the user's model itself, out of the guide's
    reach, so this changes that default for the process, unless the user has chosen one.
    """
    if jax.default_backend() != "cpu" and jax.default_matmul_precision.value is None:
        jax.config.update("jax_default_matmul_precision", "highest")


jit_once = jit_for(30)
jit_often = jit_for(600)
