"""A syntax pass with `device`, `constant` and `threadgroup` kept apart, as Metal keeps them."""

import shutil
import subprocess
from dataclasses import replace

import mlx.core as mx
import pytest

from dflash2_mlx.kernels.choice import METAL
from dflash2_mlx.kernels.examples import (
    AttentionShapes,
    DeltaShapes,
    Shapes,
    attention_examples,
    examples,
    keep_rows_examples,
    tree_delta_examples,
)
from dflash2_mlx.kernels.keep_rows import keep_rows
from dflash2_mlx.kernels.tree_attention import tree_attention
from dflash2_mlx.kernels.tree_delta import tree_delta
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
    ("shapes", "rows"),
    [(QWEN_DELTA, 8), (DeltaShapes(1, 2, 1, 2, mx.float32), 2)],
    ids=["device", "constant"],
)
def test_clang_has_no_complaint_about_the_tree_kernel(shapes, rows):
    (call,) = tree_delta_examples(shapes, range(-1, rows - 1))
    assert [complaints(Launch.of(found)) for found in primitives(tree_delta, *call)] == [""]


@pytest.mark.parametrize("shapes", [QWEN_DELTA, DeltaShapes(1, 2, 1, 2, mx.float16)], ids=str)
def test_clang_has_no_complaint_about_keeping_rows(shapes):
    found = [each for call in keep_rows_examples(shapes) for each in primitives(keep_rows, *call)]
    assert {complaints(Launch.of(each)) for each in found} == {""}


@pytest.mark.parametrize(
    ("shapes", "context", "rows"),
    [(QWEN_ATTENTION, 300, 8), (AttentionShapes(1, 1, 64, mx.float32), 1, 2)],
    ids=["device", "constant"],
)
def test_clang_has_no_complaint_about_attention(shapes, context, rows):
    call = attention_examples(shapes, context, [rows])[rows, True]
    kernels = primitives(tree_attention, *call)[:2]
    assert [complaints(Launch.of(each)) for each in kernels] == ["", ""]


def test_a_pointer_into_the_wrong_space_is_caught():
    launch = launches("walk", TINY)[0]
    planted = "const device float* heat = temperatures; const int lane"
    source = launch.source.replace("const int lane", planted)
    assert "cannot initialize a variable" in complaints(replace(launch, source=source))
