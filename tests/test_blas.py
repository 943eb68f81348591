import os
import subprocess
import sys

import pytest

# Where libmlx's writable data points at OpenBLAS's product, and whether a product is still right.
SCRIPT = """
import ctypes, mlx.core as mx, numpy as np
from dflash2_mlx.system import blas

def slots():
    wanted, found = blas._address(blas._openblas().scipy_cblas_sgemm), 0
    for line in open("/proc/self/maps"):
        if line.endswith("/libmlx.so\\n") and " rw" in line:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            found += (np.frombuffer(ctypes.string_at(start, end - start), np.uintp) == wanted).sum()
    return found

before = slots()
blas.use_openblas()
a, b = np.random.default_rng(0).standard_normal((2, 70, 90), np.float32)
print(before, slots(), np.allclose(mx.array(a) @ mx.array(b).T, a @ b.T, atol=1e-4))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only the Linux wheel has the slow BLAS")
def test_openblas_takes_over_after_mlx_was_imported():
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert output.split() == ["0", "1", "True"]
