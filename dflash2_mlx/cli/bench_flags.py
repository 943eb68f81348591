"""What `dflash2 bench` refuses before it loads a model, and the prompts that it is given."""

from argparse import Namespace
from pathlib import Path

from ..checks import MAX_BLOCK_SIZE, number, whole_number
from ..decoding.settings import Settings
from ..errors import DFlashError
from ..tools.bench.prompts import Texts, bundled_texts, read_texts
from .options import refuse_typed

_LONGEST_CONTEXT = 2**21
_MOST_CLIENTS = 256
_NOT_FOR_PASSES = [
    *["server", "clients", "loops", "block_size", "turn"],
    *["tasks", "prompts", "limit", "sampling", "context"],
]


def check_bench_flags(args: Namespace) -> None:
    if args.passes is not None:
        refuse_typed(args, _NOT_FOR_PASSES, "has no use with --passes")
        for context in args.passes:
            whole_number("--passes", context, 1, _LONGEST_CONTEXT)
    if args.server:
        refuse_typed(
            args, ["loops", "block_size", "sampling", "turn", "clients"], "has no use with --server"
        )
    for clients in args.clients or ():
        refuse_typed(args, ["loops", "block_size"], "has no use with --clients")
        whole_number("--clients", clients, 1, _MOST_CLIENTS)
    whole_number("--max-tokens", args.max_tokens, 2)
    whole_number("--repeats", args.repeats)
    if args.turn is not None:
        number("--turn", args.turn, 0.1)
    for name in ("limit", "context"):
        if vars(args)[name] is not None:
            whole_number(f"--{name}", vars(args)[name], 1, _LONGEST_CONTEXT)
    for block_size in args.block_size or ():
        whole_number("--block-size", block_size, 1, MAX_BLOCK_SIZE)
        if "tree" in (args.loops or ()):
            Settings(block_size, "tree")
    if args.json is not None:
        path = Path(args.json).expanduser()
        if path.is_dir() or not path.parent.is_dir():
            raise DFlashError(f"--json must name a file in an existing folder, not {args.json!r}.")
        if args.prompts and path.resolve() == Path(args.prompts).expanduser().resolve():
            raise DFlashError("--json would replace the --prompts file. Choose another name.")


def check_race_flags(args: Namespace) -> None:
    """Refuses the modes that would leave some of several drafters unused."""
    modes = {
        "--server": args.server,
        "--clients": args.clients,
        "--passes": args.passes is not None,
    }
    for flag, typed in modes.items():
        if typed:
            raise DFlashError(
                f"{flag} cannot race several drafters. Drop it, or name one with --draft-model."
            )
    if args.loops and set(args.loops) <= {"plain", "copy"}:
        raise DFlashError(
            "None of these --loops uses a drafter, so there is nothing to race. "
            "Add walk, tree or auto."
        )


def chosen_texts(args: Namespace) -> Texts:
    if args.prompts is not None:
        refuse_typed(args, ["tasks"], "chooses among the bundled prompts, not yours")
    texts = bundled_texts() if args.prompts is None else read_texts(Path(args.prompts).expanduser())
    return {task: texts[task][: args.limit] for task in args.tasks or texts}
