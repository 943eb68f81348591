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
from mlx_lm.tokenizer_utils import TokenizerWrapper
from rich.console import Console
from rich.table import Table

from ..checks import MAX_BLOCK_SIZE, number, whole_number
from ..decoding.decoder import Decoder
from ..decoding.settings import Settings
from ..engine.capacity import Capacity
from ..errors import DFlashError
from ..kernels.launch import on_metal
from ..system.files import write_whole
from ..system.memory import wired_limit
from ..target.caches.options import CacheOptions
from ..tools.bench.anatomy import dissect
from ..tools.bench.arms import (
    GREEDY,
    SAMPLED,
    Arm,
    our_arm,
    our_batch_arm,
    plain_arm,
    plain_batch_arm,
)
from ..tools.bench.client import local_server
from ..tools.bench.growth import draft_seconds
from ..tools.bench.measure import Run, measure
from ..tools.bench.official import official_arm
from ..tools.bench.passes import CONTEXTS, can_fill, fitting_contexts, pass_costs
from ..tools.bench.prompts import Case, Texts, bundled_texts, encode_cases, in_crowds, read_texts
from ..tools.bench.report import (
    crowd_table,
    growth_table,
    pass_table,
    phase_table,
    position_table,
    server_table,
    speed_table,
)
from ..tools.bench.serving import CLIENTS, ServerBench
from ..tools.bench.summary import summarise
from .load import load_from_flags
from .options import refuse_typed
from .output import note, progress_bar

_INSTALL_OFFICIAL = "pip install --no-deps dflash==0.1.0"
_LONGEST_CONTEXT = 2**21
_CHAT_TOKENS = 4000
_MOST_CLIENTS = 256
_NOT_FOR_PASSES = [
    *["server", "clients", "loops", "block_size", "turn"],
    *["tasks", "prompts", "limit", "sampling", "context"],
]

# Tables to print, and the same for --json.
Report = tuple[list[Table], dict[str, Any]]


def run(args: Namespace) -> None:
    _check_flags(args)
    texts = _texts(args)
    decoder, tokenizer, files = load_from_flags(args)
    if args.server:
        tables, results = _measure_server(args, decoder, tokenizer, texts, files.context_limit)
    elif args.passes is not None:
        tables, results = _measure_passes(args, decoder, files.context_limit)
    else:
        cases = encode_cases(texts, tokenizer, args.context or 0)
        Settings().within(files.context_limit, max(len(case.prompts[0]) for case in cases))
        with wired_limit(decoder.model, decoder.drafter):
            measured = _measure_crowds if args.clients else _measure_loops
            tables, results = measured(args, decoder, tokenizer, cases)
        if not args.clients:
            more_tables, more_results = _measure_passes(args, decoder, files.context_limit)
            tables, results = tables + more_tables, results | more_results
    setting = _setting(decoder)
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    Console(width=200, markup=False, emoji=False).print(*tables)
    if args.json:
        saved = {"setting": setting, "flags": vars(args), **results}
        write_whole(Path(args.json).expanduser(), json.dumps(saved, indent=1) + "\n")


def _measure_loops(
    args: Namespace, decoder: Decoder, tokenizer: TokenizerWrapper, cases: list[Case]
) -> Report:
    drafter = decoder.drafter
    blocks = list(
        dict.fromkeys(args.block_size or ([drafter.config.block_size] if drafter else []))
    )
    arms = _arms(args, decoder, tokenizer, blocks)
    runs = _runs(args, arms, cases)
    rows = summarise(runs, [arm.name for arm in arms])
    tables, results = (
        [speed_table(rows)],
        {"rows": [*map(asdict, rows)], "runs": [*map(asdict, runs)]},
    )
    if drafter is None:
        return tables, results

    one_of_each = list({case.task: case for case in reversed(cases)}.values())
    block_size = max(blocks[0], 2)
    anatomy = dissect(decoder.model, drafter, tokenizer, one_of_each, block_size, args.max_tokens)
    growth = draft_seconds(decoder, block_size)
    tables += [phase_table(anatomy), growth_table(growth), position_table(anatomy)]
    return tables, results | asdict(anatomy) | {"draft_seconds_by_context": growth}


def _measure_passes(args: Namespace, decoder: Decoder, context_limit: int | None) -> Report:
    if not can_fill(decoder.model):
        reason = "Passes cannot be timed by context: this model has a cache that we cannot fill."
        if args.passes is not None:
            raise DFlashError(f"{reason} Use --context, which reads a prompt.")
        note(args, reason)
        return [], {}
    # On a CPU the long contexts take minutes, so there they wait to be asked for.
    wanted = CONTEXTS[:1] if args.passes is None and not on_metal() else args.passes or CONTEXTS
    longest = Capacity.of(decoder.model, decoder.drafter, context_limit, CacheOptions()).max_context
    contexts = fitting_contexts(wanted, longest, args.repeats)
    if contexts[-1] < max(wanted):
        note(args, f"The model and the memory allow passes after {contexts[-1]:,} tokens at most.")
    costs = []
    with wired_limit(decoder.model, decoder.drafter):
        for context in contexts:
            note(args, f"Timing passes after {context:,} tokens.")
            costs += pass_costs(decoder.target, context, args.repeats)
    return [pass_table(costs)], {"passes": [*map(asdict, costs)]}


def _measure_crowds(
    args: Namespace, decoder: Decoder, tokenizer: TokenizerWrapper, cases: list[Case]
) -> Report:
    arms = [
        our_batch_arm(decoder, tokenizer, together=False),
        plain_batch_arm(decoder.model, tokenizer),
        our_batch_arm(decoder, tokenizer, together=True),
    ]
    crowds = [crowd for size in dict.fromkeys(args.clients) for crowd in in_crowds(cases, size)]
    runs = _runs(args, arms, crowds)
    rows = summarise(runs, [arm.name for arm in arms])
    return [crowd_table(rows)], {"rows": [*map(asdict, rows)], "runs": [*map(asdict, runs)]}


def _runs(args: Namespace, arms: list[Arm], cases: list[Case]) -> list[Run]:
    samplings = [s for s in (GREEDY, SAMPLED) if s.name in (args.sampling or [s.name])]
    runs, turn = [], math.inf if args.turn is None else args.turn
    # Refreshed by hand, as a drawing thread would disturb the timing.
    with progress_bar(auto_refresh=False) as bar:
        total = len(arms) * len(cases) * len(samplings) * args.repeats
        task = bar.add_task("Measuring", total=total)
        for finished in measure(arms, cases, samplings, args.max_tokens, args.repeats, turn):
            runs.append(finished)
            bar.update(task, advance=1, refresh=True)
    return runs


def _measure_server(
    args: Namespace,
    decoder: Decoder,
    tokenizer: TokenizerWrapper,
    texts: Texts,
    context_limit: int | None,
) -> Report:
    context, comparisons = args.context or _CHAT_TOKENS, []
    Settings().within(context_limit, context)
    with local_server(decoder, tokenizer, context_limit, CLIENTS) as url:
        bench = ServerBench(decoder, tokenizer, url, list(chain(*texts.values())), args.max_tokens)
        for comparison in bench.comparisons(context, args.repeats):
            note(args, f"Measured: {comparison.name}")
            comparisons.append(comparison)
    return [server_table(comparisons)], {"server": [*map(asdict, comparisons)]}


def _check_flags(args: Namespace) -> None:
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


def _texts(args: Namespace) -> Texts:
    if args.prompts is not None:
        refuse_typed(args, ["tasks"], "chooses among the bundled prompts, not yours")
    texts = bundled_texts() if args.prompts is None else read_texts(Path(args.prompts).expanduser())
    return {task: texts[task][: args.limit] for task in args.tasks or texts}


def _arms(
    args: Namespace, decoder: Decoder, tokenizer: TokenizerWrapper, blocks: list[int]
) -> list[Arm]:
    arms = []
    for loop in dict.fromkeys(args.loops or ["plain", "walk", "auto", "official"]):
        if loop == "plain":
            arms.append(plain_arm(decoder.model, tokenizer))
        elif loop == "auto":
            arms.append(our_arm(decoder, tokenizer, "auto"))
        elif loop == "copy":
            arms.append(our_arm(Decoder(decoder.model), tokenizer, "auto", "copy"))
        elif loop != "official":
            arms += [our_arm(decoder, tokenizer, size, loop) for size in blocks]
        elif official := list(filter(None, (official_arm(decoder, tokenizer, n) for n in blocks))):
            arms += official
        elif args.loops:
            raise DFlashError(
                "The official loop cannot run this drafter and block size, or is not installed: "
                + _INSTALL_OFFICIAL
            )
        elif find_spec("dflash") is None:
            note(args, f"To time the official loop too: {_INSTALL_OFFICIAL}")
    return arms


def _setting(decoder: Decoder) -> dict[str, Any]:
    return {
        "chip": mx.device_info().get("device_name"),
        "system": f"{platform.system()} {platform.mac_ver()[0]}".strip(),
        "dtype": str(decoder.target.parts.dtype).removeprefix("mlx.core."),
        **{name: version(name) for name in ("dflash2-mlx", "mlx", "mlx-lm")},
    }
