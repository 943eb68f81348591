"""A syntax pass with `device`, `constant` and `threadgroup` kept apart, as Metal keeps them."""

import shutil
import subprocess
from dataclasses import replace
from functools import partial

import mlx.core as mx
import pytest

from dflash2_mlx.kernels.choice import METAL
from dflash2_mlx.kernels.examples import (
    AttentionShapes,
    Shapes,
    attention_examples,
    binary_tree,
    delta_examples,
    examples,
)
from dflash2_mlx.kernels.forest import Forest
from dflash2_mlx.kernels.gated_delta import METAL_DELTA, DeltaShapes
from dflash2_mlx.kernels.sight import Quantization, Sight
from dflash2_mlx.kernels.tree_attention import tree_attention
from tests.metal_on_cpu.build import SOURCES
from tests.metal_on_cpu.trace import Launch, primitives
from tests.metal_on_cpu.translate import translate

from .arrays import QWEN, QWEN_ATTENTION, QWEN_DELTA

CLANG = shutil.which("clang++")
pytestmark = pytest.mark.skipif(CLANG is None, reason="only clang has address spaces in C++")

# Inputs of fewer than 8 elements arrive in `constant` memory, the rest in `device` memory.
TINY = Shapes(1, 2, 1, 2, 4, 2, 2, mx.float32, mx.float16)


def complaints(launch: Launch) -> str:
    flags = ["-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Wno-unknown-attributes"]
    # Every clang has `_Float16` for this target.
    flags += ["--target=aarch64-none-elf", "-DCHECK_ADDRESS_SPACES", f"-I{SOURCES}"]
    command, text = [CLANG, *flags, "-xc++", "-"], translate(launch).text
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    # A warning counts if it is about the kernel's own text, which `translate` names for it.
    return result.stderr if result.returncode or launch.name in result.stderr else ""


def launches(name: str, shapes: Shapes) -> list[Launch]:
    calls = examples(shapes)[name]
    return [Launch.of(found) for call in calls for found in primitives(vars(METAL)[name], *call)]


@pytest.mark.parametrize("shapes", [QWEN, TINY], ids=["device", "constant"])
@pytest.mark.parametrize("name", vars(METAL))
def test_clang_has_no_complaint(name, shapes):
    assert {complaints(launch) for launch in launches(name, shapes)} == {""}


@pytest.mark.parametrize(
    "shapes", [QWEN_DELTA, DeltaShapes(1, 1, 1, 2, mx.float16, 2)], ids=["device", "constant"]
)
def test_clang_has_no_complaint_about_the_gated_delta(shapes):
    for name, calls in delta_examples(shapes, [[[-1]], [[-1], [-1, 0]]]).items():
        found = [each for call in calls for each in primitives(getattr(METAL_DELTA, name), *call)]
        assert {complaints(Launch.of(each)) for each in found} == {""}


@pytest.mark.parametrize(
    ("shapes", "context", "rows"),
    [(QWEN_ATTENTION, 300, 8), (AttentionShapes(1, 1, 64, mx.float32), 1, 2)],
    ids=["device", "constant"],
)
def test_clang_has_no_complaint_about_attention(shapes, context, rows):
    (call,) = attention_examples(shapes, [Sight(Forest([binary_tree(rows)]), [context])])
    kernels = primitives(tree_attention, *call)[1:3]
    assert [complaints(Launch.of(each)) for each in kernels] == ["", ""]


def test_clang_has_no_complaint_about_exact_attention_in_8_bits():
    sight = Sight(Forest([binary_tree(8)]), [300])
    (call,) = attention_examples(QWEN_ATTENTION, [sight], Quantization(64, 8))
    launch = Launch.of(primitives(partial(tree_attention, exact=True), *call)[1])
    assert complaints(launch) == ""
    assert launch.source.count("[[buffer(") <= 31


def test_a_pointer_into_the_wrong_space_is_caught():
    launch = launches("walk", TINY)[0]
    planted = "const device float* heat = temperatures; const int lane"
    source = launch.source.replace("const int lane", planted)
    assert "cannot initialize a variable" in complaints(replace(launch, source=source))
