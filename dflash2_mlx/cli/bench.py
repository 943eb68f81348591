"""`dflash2 bench`"""

from argparse import Namespace
from importlib.metadata import version
from importlib.util import find_spec

import mlx.core as mx
from rich.console import Console

from ..checks import whole_number
from ..decoding.settings import requested_block_size
from ..target.parts import find_parts
from ..tools.bench.arms import our_arm, plain_arm
from ..tools.bench.measure import measure
from ..tools.bench.official import official_arm
from ..tools.bench.prompts import bundled_prompts
from ..tools.bench.report import table
from .options import spelled_as_flags
from .output import note, progress_bar
from .pair import load_from_flags


def run(args: Namespace) -> None:
    whole_number("--max-tokens", args.max_tokens, 2)
    whole_number("--repeats", args.repeats)
    with spelled_as_flags(args):
        requested = requested_block_size(args.block_size, None)
    loaded = load_from_flags(args)
    assert loaded.drafter is not None
    block_size = requested or loaded.drafter.config.block_size

    arms = [plain_arm(loaded), our_arm(loaded, block_size)]
    if official := official_arm(loaded, block_size):
        arms.append(official)
    elif find_spec("dflash") is None:
        note(args, "To time the official loop too: pip install --no-deps dflash==0.1.0")
    prompts = bundled_prompts(loaded.tokenizer, args.tasks)

    with progress_bar(auto_refresh=False) as bar:  # a drawing thread would disturb the timing
        task = bar.add_task("Measuring", total=len(arms) * len(prompts) * args.repeats)
        runs = []
        for finished in measure(arms, prompts, args.max_tokens, args.repeats):
            runs.append(finished)
            bar.update(task, advance=1, refresh=True)

    dtype = str(find_parts(loaded.model).dtype).removeprefix("mlx.core.")
    versions = ", ".join(f"{name} {version(name)}" for name in ("dflash2-mlx", "mlx", "mlx-lm"))
    print(f"{mx.device_info().get('device_name')}, {dtype}, greedy; {versions}")
    Console(width=120).print(table(runs, [arm.name for arm in arms]))
