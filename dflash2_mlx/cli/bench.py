"""`dflash2 bench`"""

import json
import math
import platform
from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import mlx.core as mx
from rich.console import Console
from rich.table import Table

from ..checks import MAX_BLOCK_SIZE, number, whole_number
from ..decoding.settings import Settings
from ..errors import DFlashError
from ..loading.load import Loaded
from ..system.files import write_whole
from ..system.memory import wired_limit
from ..target.parts import find_parts
from ..tools.bench.anatomy import dissect
from ..tools.bench.arms import GREEDY, SAMPLED, Arm, our_arm, plain_arm
from ..tools.bench.client import local_server
from ..tools.bench.growth import draft_seconds
from ..tools.bench.measure import measure
from ..tools.bench.official import official_arm
from ..tools.bench.prompts import Texts, bundled_texts, encode_prompts, read_texts
from ..tools.bench.report import (
    growth_table,
    phase_table,
    position_table,
    server_table,
    speed_table,
)
from ..tools.bench.serving import CLIENTS, ServerBench
from ..tools.bench.summary import summarise
from .options import refuse_typed
from .output import note, progress_bar
from .pair import load_from_flags

_INSTALL_OFFICIAL = "pip install --no-deps dflash==0.1.0"
_LONGEST_CONTEXT = 2**21
_CHAT_TOKENS = 4000

# Tables to print, and the same for --json.
Report = tuple[list[Table], dict[str, Any]]


def run(args: Namespace) -> None:
    _check_flags(args)
    texts = _texts(args)
    loaded = load_from_flags(args)
    tables, results = (_measure_server if args.server else _measure_loops)(args, loaded, texts)
    setting = _setting(loaded)
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    Console(width=200, markup=False, emoji=False).print(*tables)
    if args.json:
        saved = {"setting": setting, "flags": vars(args), **results}
        write_whole(Path(args.json).expanduser(), json.dumps(saved, indent=1) + "\n")


def _measure_loops(args: Namespace, loaded: Loaded, texts: Texts) -> Report:
    assert loaded.drafter is not None
    blocks = list(dict.fromkeys(args.block_size or [loaded.drafter.config.block_size]))
    arms = _arms(args, loaded, blocks)
    prompts = encode_prompts(texts, loaded.tokenizer, args.context or 0)
    Settings().within(loaded.context_limit, max(len(prompt.tokens) for prompt in prompts))
    samplings = [s for s in (GREEDY, SAMPLED) if s.name in (args.sampling or [s.name])]

    runs, total = [], len(arms) * len(prompts) * len(samplings) * args.repeats
    # Refreshed by hand, as a drawing thread would disturb the timing.
    with wired_limit(loaded.model, loaded.drafter), progress_bar(auto_refresh=False) as bar:
        task = bar.add_task("Measuring", total=total + 1)
        turn = math.inf if args.turn is None else args.turn
        for finished in measure(arms, prompts, samplings, args.max_tokens, args.repeats, turn):
            runs.append(finished)
            bar.update(task, advance=1, refresh=True)
        one_of_each = list({prompt.task: prompt for prompt in reversed(prompts)}.values())
        anatomy = dissect(loaded, one_of_each, max(blocks[0], 2), args.max_tokens)
        growth = draft_seconds(loaded, anatomy.block_size)
        bar.update(task, advance=1, refresh=True)

    rows = summarise(runs, [arm.name for arm in arms])
    results = {"rows": [*map(asdict, rows)], "runs": [*map(asdict, runs)], **asdict(anatomy)}
    tables = [
        speed_table(rows),
        phase_table(anatomy),
        growth_table(growth),
        position_table(anatomy),
    ]
    return tables, results | {"draft_seconds_by_context": growth}


def _measure_server(args: Namespace, loaded: Loaded, texts: Texts) -> Report:
    context, comparisons = args.context or _CHAT_TOKENS, []
    Settings().within(loaded.context_limit, context)
    with local_server(loaded, CLIENTS) as url:
        bench = ServerBench(loaded, url, list(chain(*texts.values())), args.max_tokens)
        for comparison in bench.comparisons(context, args.repeats):
            note(args, f"Measured: {comparison.name}")
            comparisons.append(comparison)
    return [server_table(comparisons)], {"server": [*map(asdict, comparisons)]}


def _check_flags(args: Namespace) -> None:
    if args.server:
        refuse_typed(args, ["loops", "block_size", "sampling", "turn"], "has no use with --server")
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


def _texts(args: Namespace) -> Texts:
    if args.prompts is not None:
        refuse_typed(args, ["tasks"], "chooses among the bundled prompts, not yours")
    texts = bundled_texts() if args.prompts is None else read_texts(Path(args.prompts).expanduser())
    return {task: texts[task][: args.limit] for task in args.tasks or texts}


def _arms(args: Namespace, loaded: Loaded, blocks: list[int]) -> list[Arm]:
    arms = []
    for loop in dict.fromkeys(args.loops or ["plain", "walk", "auto", "official"]):
        if loop in ("plain", "auto"):
            arms.append(plain_arm(loaded) if loop == "plain" else our_arm(loaded, "auto"))
        elif loop != "official":
            arms += [our_arm(loaded, size, "tree" if loop == "tree" else None) for size in blocks]
        elif official := list(filter(None, (official_arm(loaded, size) for size in blocks))):
            arms += official
        elif args.loops:
            raise DFlashError(
                "The official loop cannot run this drafter and block size, or is not installed: "
                + _INSTALL_OFFICIAL
            )
        elif find_spec("dflash") is None:
            note(args, f"To time the official loop too: {_INSTALL_OFFICIAL}")
    return arms


def _setting(loaded: Loaded) -> dict[str, Any]:
    return {
        "chip": mx.device_info().get("device_name"),
        "system": f"{platform.system()} {platform.mac_ver()[0]}".strip(),
        "dtype": str(find_parts(loaded.model).dtype).removeprefix("mlx.core."),
        **{name: version(name) for name in ("dflash2-mlx", "mlx", "mlx-lm")},
    }
