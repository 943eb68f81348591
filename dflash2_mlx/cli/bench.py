"""`dflash2 bench`"""

import gc
import json
import platform
from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper
from rich.console import Console

from ..decoding.decoder import Decoder
from ..decoding.settings import Settings
from ..engine.capacity import Capacity
from ..errors import DFlashError
from ..kernels.launch import on_metal
from ..system.files import write_whole
from ..system.memory import wired_limit
from ..target.caches import can_fill_with_noise
from ..target.options import CacheOptions
from ..tools.bench.client import local_server
from ..tools.bench.passes import CONTEXTS, fitting_contexts, pass_costs
from ..tools.bench.prompts import Texts, encode_cases
from ..tools.bench.race import short_labels
from ..tools.bench.report import (
    pass_table,
    server_table,
)
from ..tools.bench.serving import CLIENTS, ServerBench
from .bench_flags import check_bench_flags, check_race_flags, chosen_texts
from .bench_loops import Entrant, Report, measure_crowds, measure_loops
from .load import load_networks
from .output import note

_CHAT_TOKENS = 4000


def run(args: Namespace) -> None:
    check_bench_flags(args)
    if len(args.draft_model or ()) > 1:
        check_race_flags(args)
    texts = chosen_texts(args)
    entrants, tokenizer, context_limit = _load(args)
    decoder = entrants[0].decoder
    if args.server:
        report = _measure_server(args, decoder, tokenizer, texts, context_limit)
    elif args.passes is not None:
        report = _measure_passes(args, decoder, context_limit)
    else:
        cases = encode_cases(texts, tokenizer, args.context or 0)
        Settings().within(context_limit, max(len(case.prompts[0]) for case in cases))
        with wired_limit(decoder.model, *(entrant.drafter for entrant in entrants)):
            if args.clients:
                report = measure_crowds(args, decoder, tokenizer, cases)
            else:
                report = measure_loops(args, entrants, tokenizer, cases)
        if not args.clients:
            del entrants[1:]  # the passes' long contexts count on the room beside one drafter
            gc.collect()
            passes = _measure_passes(args, decoder, context_limit)
            report.tables.extend(passes.tables)
            report.results.update(passes.results)
    _publish(args, _setting(decoder), report)


def _load(args: Namespace) -> tuple[list[Entrant], TokenizerWrapper, int | None]:
    """An entrant for each drafter, or one with none; the tokenizer; and the context limit."""
    names = args.draft_model or []
    labels = short_labels(names) if len(names) > 1 else [None]
    model, tokenizer, drafters, files = load_networks(args, names)
    entrants = [
        Entrant(Decoder(model, drafter), label)
        for drafter, label in zip(drafters, labels, strict=False)
    ]
    return entrants or [Entrant(Decoder(model))], tokenizer, files.context_limit


def _publish(args: Namespace, setting: dict[str, Any], report: Report) -> None:
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    Console(width=200, markup=False, emoji=False).print(*report.tables)
    for line in report.closing_lines:
        print(line)
    if args.json:
        flags = dict(vars(args))
        if len(args.draft_model or ()) == 1:  # a list only in a race
            (flags["draft_model"],) = args.draft_model
        saved = {"setting": setting, "flags": flags, **report.results}
        write_whole(Path(args.json).expanduser(), json.dumps(saved, indent=1) + "\n")


def _measure_passes(args: Namespace, decoder: Decoder, context_limit: int | None) -> Report:
    if not can_fill_with_noise(decoder.model):
        reason = "Passes cannot be timed by context: this model has a cache that we cannot fill."
        if args.passes is not None:
            raise DFlashError(f"{reason} Use --context, which reads a prompt.")
        note(args, reason)
        return Report([], {})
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
    return Report([pass_table(costs)], {"passes": [*map(asdict, costs)]})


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
    return Report([server_table(comparisons)], {"server": [*map(asdict, comparisons)]})


def _setting(decoder: Decoder) -> dict[str, Any]:
    return {
        "chip": mx.device_info().get("device_name"),
        "system": f"{platform.system()} {platform.mac_ver()[0]}".strip(),
        "dtype": str(decoder.target.parts.dtype).removeprefix("mlx.core."),
        **{name: version(name) for name in ("dflash2-mlx", "mlx", "mlx-lm")},
    }
