"""The benchmark's tables, and the closing lines of a race."""

from collections import defaultdict
from typing import Any, NamedTuple

from rich import box
from rich.table import Column, Table

from .anatomy import Anatomy
from .arms import PLAIN
from .over_http import Comparison
from .passes import PassCost
from .race import Winner
from .summary import Row


class Report(NamedTuple):
    tables: list[Table]
    results: dict[str, Any]  # the same, for --json
    closing_lines: tuple[str, ...] = ()


def speed_table(rows: list[Row]) -> Table:
    figures = ["tokens/s", "ratio", "spread", "acceptance", "first token", "peak", "same text"]
    table = _table(["task", "sampling", "loop"], figures)
    for row in rows:
        table.add_row(
            row.task,
            row.sampling,
            row.arm,
            f"{row.tokens_per_second:.1f}",
            f"{row.ratio:.2f}",
            f"{row.worst_ratio:.2f}-{row.best_ratio:.2f}",
            f"{row.acceptance_length:.2f}",
            f"{row.first_token_seconds:.2f} s",
            f"{row.peak_bytes / 1e9:.2f} GB",
            "-" if row.same_text is None else f"{row.same_text}/{row.runs}",
        )
    return table


def crowd_table(rows: list[Row]) -> Table:
    """The table for `--clients`, from rows in groups that each end with our batch."""
    names = list(dict.fromkeys(row.arm for row in rows))
    ratios = [f"over {name}" for name in names[:-1]]
    table = _table(["load", "sampling"], [*names, *ratios, "acceptance", "same text"])
    for start in range(0, len(rows), len(names)):
        *baselines, ours = group = rows[start : start + len(names)]
        rates = [row.tokens_per_second for row in baselines]
        table.add_row(
            ours.task,
            ours.sampling,
            *(f"{row.tokens_per_second:.1f} tokens/s" for row in group),
            *(f"{ours.tokens_per_second / rate:.2f}" if rate else "-" for rate in rates),
            f"{ours.acceptance_length:.2f}",
            "-" if ours.same_text is None else f"{ours.same_text}/{ours.runs}",
        )
    return table


def phase_table(anatomy: Anatomy) -> Table:
    table = _table(["cycle"], list(anatomy.phase_seconds))
    times = (f"{seconds * 1e3:.1f} ms" for seconds in anatomy.phase_seconds.values())
    table.add_row(f"walk {anatomy.block_size}", *times)
    return table


def growth_table(seconds: dict[int, float]) -> Table:
    table = _table(["context"], [f"{context:,} tokens" for context in seconds])
    table.add_row("draft", *(f"{each * 1e3:.1f} ms" for each in seconds.values()))
    return table


def pass_table(costs: list[PassCost]) -> Table:
    sizes = sorted({cost.rows for cost in costs})
    headings = ["1 row" if size == 1 else f"{size} rows" for size in sizes]
    table = _table(["verify pass, ms", "context"], headings)
    lines: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for cost in costs:
        lines[cost.shape, cost.context][cost.rows] = f"{cost.seconds * 1e3:.1f}"
    for (shape, context), cells in lines.items():
        table.add_row(shape, f"{context:,}", *(cells.get(size, "-") for size in sizes))
    return table


def position_table(anatomy: Anatomy) -> Table:
    positions = anatomy.positions
    table = _table(["position"], [str(number + 1) for number in range(len(positions))])
    table.add_row("accepted", *(f"{p.accepted:.0%}" for p in positions))
    table.add_row("recall at 1", *(f"{p.recall_at_1:.0%}" for p in positions))
    table.add_row(f"recall at {anatomy.candidates}", *(f"{p.recall_at_k:.0%}" for p in positions))
    return table


def server_table(comparisons: list[Comparison]) -> Table:
    table = _table(["server"], ["measured", "baseline", "ratio", "same text"])
    for each in comparisons:
        table.add_row(
            each.name,
            f"{each.value:.2f} {each.unit}",
            f"{each.baseline:.2f} {each.unit}",
            f"{each.value / each.baseline:.3f}" if each.baseline else "-",
            "-" if each.same_text is None else f"{each.same_text}/{each.runs}",
        )
    return table


def winner_lines(rows: list[Row], winners: list[Winner]) -> list[str]:
    """A heading, and a line for each task and sampling of `rows`."""
    verdicts = {(winner.task, winner.sampling): _verdict(winner) for winner in winners}
    untimed = "the replies ended too soon to be timed. Use prompts with longer answers."
    lines = ["The fastest for each task:"]
    for task, sampling in dict.fromkeys((row.task, row.sampling) for row in rows):
        lines.append(f"- {task}, {sampling}: {verdicts.get((task, sampling), untimed)}")
    return lines


def _verdict(winner: Winner) -> str:
    first, second = (
        "plain decoding" if arm == PLAIN else arm for arm in (winner.arm, winner.runner_up)
    )
    text = f"{first} at {winner.tokens_per_second:.1f} tokens/s, {winner.lead:.1%} over {second}."
    if winner.drafter is None:
        text += " No drafter was faster."
    if winner.noise is None:
        text += " One run cannot tell that from noise; raise --repeats."
    elif not winner.clear:
        text += f" That is within this run's noise of {winner.noise:.1%}."
    return text


def _table(labels: list[str], figures: list[str]) -> Table:
    return Table(*labels, *(Column(name, justify="right") for name in figures), box=box.MARKDOWN)
