"""The loops that `dflash2 bench` times side by side, for one drafter, several or none."""

import math
from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from mlx_lm.tokenizer_utils import TokenizerWrapper
from rich.table import Table

from ..decoding.decoder import Decoder
from ..decoding.settings import ProposalKind
from ..drafter.network import DraftNetwork
from ..errors import DFlashError
from ..tools.bench.anatomy import dissect
from ..tools.bench.arms import (
    GREEDY,
    SAMPLED,
    Arm,
    is_dflash,
    our_arm,
    our_batch_arm,
    plain_arm,
    plain_batch_arm,
)
from ..tools.bench.growth import draft_seconds
from ..tools.bench.measure import Run, measure
from ..tools.bench.official import official_arm
from ..tools.bench.prompts import Case, in_crowds
from ..tools.bench.race import find_winners
from ..tools.bench.report import (
    crowd_table,
    growth_table,
    phase_table,
    position_table,
    speed_table,
    winner_lines,
)
from ..tools.bench.summary import summarise
from .output import note, progress_bar

_INSTALL_OFFICIAL = "pip install --no-deps dflash==0.1.0"
_NO_OFFICIAL = (
    "The official loop cannot run this drafter and block size, or is not installed: "
    + _INSTALL_OFFICIAL
)


class Report(NamedTuple):
    tables: list[Table]
    results: dict[str, Any]  # the same, for --json
    closing_lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Entrant:
    """A drafter with its own decoder, or a decoder alone. Only in a race has it a label."""

    decoder: Decoder
    label: str | None = None

    @property
    def drafter(self) -> DraftNetwork | None:
        return self.decoder.drafter

    def labelled(self, text: str) -> str:
        return text if self.label is None else f"{self.label}: {text}"


def measure_loops(
    args: Namespace, entrants: list[Entrant], tokenizer: TokenizerWrapper, cases: list[Case]
) -> Report:
    arms, drafters = _arms(args, entrants, tokenizer)
    runs = _runs(args, arms, cases)
    rows = summarise(runs, [arm.name for arm in arms])
    dissections = [_dissection(args, entrant, tokenizer, cases) for entrant in entrants]
    tables = [speed_table(rows), *(table for each in dissections for table in each.tables)]
    results: dict[str, Any] = {"rows": [*map(asdict, rows)], "runs": [*map(asdict, runs)]}
    results |= next((each.results for each in dissections if each.results), {})
    if len(entrants) == 1:
        return Report(tables, results)

    winners = find_winners(rows, runs, drafters)
    results["winners"] = [*map(asdict, winners)]
    results["drafters"] = [
        {
            "label": entrant.label,
            "arms": [arm for arm, label in drafters.items() if label == entrant.label],
            **dissection.results,
        }
        for entrant, dissection in zip(entrants, dissections, strict=True)
    ]
    return Report(tables, results, tuple(winner_lines(rows, winners)))


def measure_crowds(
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
    return Report([crowd_table(rows)], {"rows": [*map(asdict, rows)], "runs": [*map(asdict, runs)]})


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


def _dissection(
    args: Namespace, entrant: Entrant, tokenizer: TokenizerWrapper, cases: list[Case]
) -> Report:
    decoder, drafter = entrant.decoder, entrant.drafter
    if drafter is None:
        return Report([], {})
    if not is_dflash(drafter):
        reason = "The tables of phases and positions are left out: they need a DFlash drafter."
        note(args, entrant.labelled(reason))
        return Report([], {})
    one_of_each = list({case.task: case for case in reversed(cases)}.values())
    block_size = max(_blocks(args, entrant)[0], 2)
    anatomy = dissect(decoder.model, drafter, tokenizer, one_of_each, block_size, args.max_tokens)
    growth = draft_seconds(decoder, block_size)
    tables = [phase_table(anatomy), growth_table(growth), position_table(anatomy)]
    for table in tables:
        table.columns[0].header = entrant.labelled(str(table.columns[0].header))
    return Report(tables, asdict(anatomy) | {"draft_seconds_by_context": growth})


def _arms(
    args: Namespace, entrants: list[Entrant], tokenizer: TokenizerWrapper
) -> tuple[list[Arm], dict[str, str]]:
    """The arms in the order of --loops, and by an arm's name the label of its drafter."""
    model = entrants[0].decoder.model
    arms, drafters = [], {}
    for loop in dict.fromkeys(args.loops or ["plain", "walk", "auto", "official"]):
        if loop == "plain":
            arms.append(plain_arm(model, tokenizer))
        elif loop == "copy":
            arms.append(our_arm(Decoder(model), tokenizer, "auto", "copy"))
        elif loop == "official" and find_spec("dflash") is None:
            if args.loops:
                raise DFlashError(_NO_OFFICIAL)
            if any(is_dflash(entrant.drafter) for entrant in entrants):
                note(args, f"To time the official loop too: {_INSTALL_OFFICIAL}")
        else:
            for entrant in entrants:
                for arm in _own_arms(args, entrant, tokenizer, loop):
                    arms.append(replace(arm, name=entrant.labelled(arm.name)))
                    if entrant.label is not None:
                        drafters[arms[-1].name] = entrant.label
    return arms, drafters


def _own_arms(
    args: Namespace, entrant: Entrant, tokenizer: TokenizerWrapper, loop: str
) -> list[Arm]:
    if loop == "official":
        return _official_arms(args, entrant, tokenizer)
    if loop == "auto":
        return [our_arm(entrant.decoder, tokenizer, "auto")]
    proposal: ProposalKind = "tree" if loop == "tree" else "walk"
    return [our_arm(entrant.decoder, tokenizer, size, proposal) for size in _blocks(args, entrant)]


def _official_arms(args: Namespace, entrant: Entrant, tokenizer: TokenizerWrapper) -> list[Arm]:
    """The installed package's arms. Without any, the drafter must have other loops to run in."""
    reason = "it runs only DFlash drafters"
    if is_dflash(entrant.drafter):
        arms = [official_arm(entrant.decoder, tokenizer, size) for size in _blocks(args, entrant)]
        if any(arms):
            return [arm for arm in arms if arm]
        if entrant.label is None:
            if args.loops:
                raise DFlashError(_NO_OFFICIAL)
            return []
        reason = "it cannot run this drafter and block size"
    if args.loops and not {"walk", "tree", "auto"} & set(args.loops):
        problem = f"The official loop is this drafter's only one, and {reason}."
        raise DFlashError(entrant.labelled(f"{problem} Add walk, tree or auto to --loops."))
    note(args, entrant.labelled(f"The official loop is left out: {reason}."))
    return []


def _blocks(args: Namespace, entrant: Entrant) -> list[int]:
    own = [] if entrant.drafter is None else [entrant.drafter.config.block_size]
    return list(dict.fromkeys(args.block_size or own))
