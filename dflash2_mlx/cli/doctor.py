"""`dflash2 doctor`"""

from argparse import Namespace
from collections.abc import Iterable

from rich.filesize import decimal as size

from ..errors import DFlashError
from ..kernels.launch import on_metal
from ..ranks.rank import Rank, joined_rank
from ..tools.doctor import Check, attention_table, decoding_checks, kernel_checks, machine
from ..tools.link_speed import link_speed


def run(_: Namespace) -> None:
    if rank := joined_rank():
        _check_link(rank)
        return
    _print_machine()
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


def _print_machine() -> None:
    for name, value in machine().items():
        print(f"{name:18}{value}")


def _check_link(rank: Rank) -> None:
    _print_machine()
    print(f"\nThe link between {rank.place.size} ranks ({rank.place.backend})", flush=True)
    speed = link_speed(rank)
    print(f"{'sum':18}{1000 * speed.sum_seconds:.3f} ms for a cycle's rows")
    print(f"{'hand-off':18}{1000 * speed.hand_off_seconds:.3f} ms with their features")
    print(f"{'bandwidth':18}{size(int(speed.bytes_per_second))}/s for a prompt's chunk")
    print("\nEstimates for the layers of Qwen3.8-27B in 4 bits, at 8 rows")
    print(f"{'one machine':18}{1000 * speed.pass_seconds:,.0f} ms")
    print(f"{'tensor':18}{1000 * speed.tensor_seconds:,.0f} ms")
    print(f"{'pipeline':18}{1000 * speed.pipeline_seconds:,.0f} ms")
    if speed.tensor_seconds < speed.pipeline_seconds:
        print("\nTensor parallelism, the default, suits this link.")
    else:
        print("\nA pipeline suits this link, so give --pipeline. It adds room, and no speed.")
    print("To check a machine's kernels, run `dflash2 doctor` there without mlx.launch.")


def _report(checks: Iterable[Check]) -> list[str]:
    """Prints each as it ends, and gives the names of those that failed."""
    failed = []
    for check in checks:
        print(f"{check.name:18}{'ok' if check.passed else 'FAILED':8}{check.detail}", flush=True)
        if not check.passed:
            failed.append(check.name)
    return failed
