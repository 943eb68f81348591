"""Against outputs recorded from z-lab's implementation."""

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import load_drafter
from dflash2_mlx.drafter.context import ContextCache
from dflash2_mlx.kernels.choice import METAL, TWINS
from tests.metal_on_cpu import kernels_on_cpu
from tests.support import DATA
from tests.support.drafting import greedy_path, hidden_rows, lattice_of

RECORDING = mx.load(str(DATA / "tiny" / "expected" / "cases.safetensors"))
CASES = sorted({key.split(".")[0] for key in RECORDING if key.startswith("case")})


def check_case(case, chunk, kernels):
    expected = {key.split(".")[1]: v for key, v in RECORDING.items() if key.startswith(f"{case}.")}
    drafter = load_drafter(DATA / "tiny", bits=None)
    features = RECORDING["features"][: expected["context_length"].item()]
    context = ContextCache(drafter.config.windows)
    while len(features) > chunk:
        drafter.read(features[:chunk], context, upcoming=len(features) - chunk)
        features = features[chunk:]

    hidden = hidden_rows(
        drafter, RECORDING["embedding"][expected["block"]], features, context, kernels
    )
    anchor = expected["block"][0].item()
    lattice = lattice_of(drafter, hidden, lambda rows: rows @ RECORDING["head"].T, anchor, kernels)

    np.testing.assert_allclose(hidden, expected["hidden"], rtol=0, atol=1e-4)
    assert mx.sort(lattice.candidates, axis=-1).tolist() == expected["candidates"].tolist()
    assert greedy_path(lattice, kernels) == expected["path"].tolist()


@pytest.mark.parametrize("chunk", [1, 7, 1000])
@pytest.mark.parametrize("case", CASES)
def test_reference_hidden_rows_candidates_and_path(case, chunk):
    check_case(case, chunk, TWINS)


def test_reference_through_the_metal_kernels():
    assert CASES
    with kernels_on_cpu():
        for case in CASES:
            check_case(case, 1000, METAL)
