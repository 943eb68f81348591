"""Settings of the test processes and their children. Imported before MLX and transformers."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# Recent Apple GPUs otherwise round float32 products, and the tests compare them closely.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

# Nothing is read from or written to a user's own folder. Each test also gets an empty one.
_cache = tempfile.TemporaryDirectory(prefix="dflash2-mlx-cache-")
os.environ["DFLASH2_CACHE_DIR"] = _cache.name
os.environ["DFLASH2_LM_STUDIO_MODELS"] = str(Path(_cache.name, "lm-studio"))
os.environ["DFLASH2_CONFIG"] = "none"

if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # On a CPU, MLX builds compiled functions in the temporary folder, and workers would collide.
    own = Path(tempfile.gettempdir(), f"dflash2-mlx-{os.getuid()}-{worker}")
    own.mkdir(mode=0o700, exist_ok=True)
    os.environ["TMPDIR"] = str(own)

if sys.dont_write_bytecode:
    # Each process would parse transformers again. The sources' own folders still stay clean.
    sys.pycache_prefix = str(Path(__file__).parents[1] / ".pytest_cache" / "bytecode")
    sys.dont_write_bytecode = False
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

if sys.platform == "linux":
    # MLX wakes its CPU thread for each operation. Under this policy a wake-up forces no switch.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
