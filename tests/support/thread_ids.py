"""Spares MLX on Linux the system calls that take over a third of a tiny model's time.

For each task that it queues, MLX asks the kernel for the ids of the process and of the thread, to
learn whether it is on the main thread. We repoint the two slots through which libmlx asks, at
functions that give the same answers from memory.
"""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

_SOURCE = """
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

static __thread long process, thread;

static void forget(void) { process = thread = 0; }

__attribute__((constructor)) static void start(void) { pthread_atfork(0, 0, forget); }

pid_t remembering_getpid(void) { return process ? process : (process = getpid()); }

long remembering_syscall(long number, long a, long b, long c, long d, long e, long f) {
    if (number != SYS_gettid) return syscall(number, a, b, c, d, e, f);
    return thread ? thread : (thread = syscall(SYS_gettid));
}
"""


def remember_thread_ids():
    """Without a C compiler the tests are only slower."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        command = ["cc", "-O2", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", file.name]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        ours, libc = ctypes.CDLL(file.name), ctypes.CDLL(None)
    mx.eval(mx.ones(2) + 1)  # a slot is filled at its first call
    for slots in _writable_words_of_libmlx():
        for name in ("getpid", "syscall"):
            slots[slots == _address(libc[name])] = _address(ours[f"remembering_{name}"])


def _writable_words_of_libmlx():
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, permissions, *_ = line.split()
        if line.endswith("/libmlx.so") and permissions.startswith("rw"):
            start, end = (int(bound, 16) for bound in span.split("-"))
            count = (end - start) // ctypes.sizeof(ctypes.c_size_t)
            yield np.ctypeslib.as_array((ctypes.c_size_t * count).from_address(start))


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value
