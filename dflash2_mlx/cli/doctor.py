"""`dflash2 doctor`"""

from argparse import Namespace
from collections.abc import Iterable

from ..errors import DFlashError
from ..kernels.launch import on_metal
from ..tools.doctor import Check, attention_table, decoding_checks, kernel_checks, machine


def run(_: Namespace) -> None:
    for name, value in machine().items():
        print(f"{name:18}{value}")
    print("\nKernels, at Qwen3.8-27B's shapes and 8 rows")
    if not on_metal():
        print("There is no Metal GPU, so no kernel runs. Only their twins in plain ops are timed.")
    failed = _report(kernel_checks())
    print("\nAttention, at Qwen3.8-27B's shapes")
    if on_metal():
        print(*attention_table(with_kernel="tree_attention" not in failed), sep="\n", flush=True)
    else:
        print("Without Metal, MLX's own attention serves every size.")
    print("\nDecoding, with a tiny random hybrid model")
    failed += _report(decoding_checks())
    if failed:
        raise DFlashError(f"These checks failed: {'; '.join(failed)}. Paste this in an issue.")
    print("\nAll checks passed.")


def _report(checks: Iterable[Check]) -> list[str]:
    """Prints each as it ends, and gives the names of those that failed."""
    failed = []
    for check in checks:
        print(f"{check.name:18}{'ok' if check.passed else 'FAILED':8}{check.detail}", flush=True)
        if not check.passed:
            failed.append(check.name)
    return failed
