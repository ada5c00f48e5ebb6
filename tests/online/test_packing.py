import jax
import numpy as np
import pytest

from numpyro_vkf.online.packed_step import Packing

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("bits", [32, 64])
def test_every_bit_survives_the_trip_both_ways(bits):
    floats = np.array([[np.nan, -0.0, 1e-40], [np.inf, 0.1, -3.0]], f"float{bits}")
    tree = {
        "count": np.array(-7, np.int32),
        "empty": floats[:, :0],
        "floats": floats.T,
        "marks": np.uint32([2**32 - 1]),
    }
    with jax.enable_x64(bits == 64):
        packing = Packing(tree)
        words = packing.pack_on_host(jax.tree.leaves(tree))
        on_device = jax.jit(packing.unpack)(words)
        on_host = packing.unpack_on_host(np.asarray(jax.jit(packing.pack)(on_device)))
    for found in (on_device, on_host):
        for name, x in tree.items():
            assert (found[name].shape, found[name].dtype, found[name].tobytes()) == (x.shape, x.dtype, x.tobytes())
