import gc
import os
from importlib.metadata import version

import jax
import pytest

# The suite's time is nearly all compilation. JAX 0.10 still has an older CPU code generator, which takes half as long.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled program holds memory maps, and the whole suite's would pass Linux's limit of 65,530."""
    yield
    jax.clear_caches()
    gc.collect()
