"""Compiles a kernel and the runtime into one library, cached by the hash of all that goes in."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

COMPILER = shutil.which("c++")
SOURCES = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dflash2-mlx-tests"

_COMMON = ["-std=c++17", "-fPIC", "-fno-exceptions", f"-I{SOURCES}", "-c", "-xc++", "-"]
# A fortified `longjmp` refuses to jump to another stack, which is how fibers switch.
_RUNTIME = ["-O2", "-U_FORTIFY_SOURCE", *_COMMON]
# The sanitizers' libraries are never linked: `memory.cpp` answers their calls.
_KERNEL = ["-O1", "-fsanitize=thread,bounds", "-Wno-attributes", "-Werror=uninitialized", *_COMMON]


class BuildError(RuntimeError):
    pass


@cache
def load(text: str) -> ctypes.CDLL:
    objects = [_build(text, _KERNEL, ".o"), *_runtime()]
    return ctypes.CDLL(str(_build("", ["-shared", "-Wl,-Bsymbolic", *map(str, objects)], ".so")))


@cache
def _runtime() -> list[Path]:
    return [_build(path.read_text(), _RUNTIME, ".o") for path in sorted(SOURCES.glob("*.cpp"))]


@cache
def _toolchain() -> str:
    version = subprocess.run([COMPILER, "-v"], capture_output=True, text=True, check=True).stderr
    return version + "".join(path.read_text() for path in sorted(SOURCES.glob("*.h")))


def _build(text: str, flags: list[str], suffix: str) -> Path:
    digest = hashlib.sha256(repr((_toolchain(), flags, text)).encode()).hexdigest()
    product = CACHE / f"{digest[:32]}{suffix}"
    if product.exists():
        return product
    CACHE.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so a second test run never sees half a file.
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        draft = Path(folder) / product.name
        command = [COMPILER, *flags, "-o", str(draft)]
        result = subprocess.run(command, input=text, capture_output=True, text=True)
        if result.returncode:
            raise BuildError(result.stderr)
        draft.replace(product)
    return product
