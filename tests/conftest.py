import os
from importlib.metadata import version

# The suite's time is nearly all compilation. JAX 0.10 still has an older CPU code generator, which takes half as long.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
