"""The suite's time is nearly all compilation. What is set here also holds for the processes that tests start."""

import gc
import os
from importlib.metadata import version
from pathlib import Path

import pytest

# JAX 0.10 still has an older CPU code generator, which takes half as long.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# NumPyro orders a distribution's arrays by their names' hashes, so workers share compiled code only with one seed.
os.environ.setdefault("PYTHONHASHSEED", "0")

import jax  # it reads those settings as it is imported


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled program holds memory maps, and the whole suite's would pass Linux's limit of 65,530."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(autouse=True)
def optimise_only_for_large_work(request):
    jax.config.update("jax_disable_most_optimizations", request.node.get_closest_marker("small") is not None)
