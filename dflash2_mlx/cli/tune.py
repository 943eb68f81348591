"""`dflash2 tune`"""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..checks import number, whole_number
from ..drafter.formats.adapter import FILE_NAME, Adapter
from ..errors import DFlashError
from ..loaded import load_model
from ..loading.tuned import remove_stored, stored_folders, tuned_folder
from ..system.interrupts import interrupted_when_terminated, on_interrupt
from ..system.memory import wired_limit
from ..system.store import expanded
from ..tuning.data import read_lines
from ..tuning.tune import Outcome, Run, Standing
from .flags import model_config, refuse_typed
from .printing import note

_USUAL_MINUTES, _USUAL_REPLY = 15, 256


def run(args: Namespace) -> None:
    if args.data is not None:
        return _tune(args)
    others = [name for name in vars(args) if name not in ("command", "list", "remove")]
    refuse_typed(args, others, "is for a run with --data")
    return _list() if args.list else _remove(args.remove)


def _tune(args: Namespace) -> None:
    minutes = _USUAL_MINUTES if args.minutes is None else args.minutes
    max_tokens = _USUAL_REPLY if args.max_tokens is None else args.max_tokens
    number("minutes", minutes, 0.01, 10**4)
    whole_number("max_tokens", max_tokens, 8)
    lines = read_lines(expanded(args.data))
    out = None if args.out is None else expanded(args.out)
    _check_destination(out or tuned_folder())
    # With a seed, a sampled reply is the same before and after.
    config = model_config(args, max_tokens=max_tokens, seed=args.seed or 0)
    model = load_model(config, partial(note, args))

    with (
        interrupted_when_terminated(),
        TemporaryDirectory(prefix="dflash2-") as folder,
        _progress() as report,
    ):
        tuning = Run(model, lines, Path(folder), report)
        if not args.no_tuned:
            _check_what_is_replaced(
                out or tuning.tunable.pair.folder, tuning.tunable.drafter.tuning
            )
        with _stopping(args, tuning), wired_limit(model.decoder.model, model.decoder.drafter):
            outcome = tuning.go(60 * minutes)
    _conclude(outcome, out, tuning.tunable.pair.folder)


def _check_destination(folder: Path) -> None:
    """Now, and not after the work."""
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    try:
        TemporaryFile(dir=existing).close()
    except OSError as error:
        raise DFlashError(
            f"{folder} cannot be written ({error.strerror}). Name another --out."
        ) from None
    if (folder / "config.json").exists():
        raise DFlashError(f"{folder} holds a model or a drafter. Give --out a folder of its own.")


def _check_what_is_replaced(folder: Path, loaded: Adapter | None) -> None:
    """A result is compared only with the adapter that the run starts from."""
    try:
        present = Adapter.read(folder)
    except DFlashError:  # there is none, or none of any use
        return
    if not present.is_same_as(loaded):
        raise DFlashError(
            f"{folder} holds a tuning that this run would replace without a comparison. To go on "
            f"from it, add --draft-model {folder}. Otherwise name another --out."
        )


@contextmanager
def _stopping(args: Namespace, tuning: Run) -> Iterator[None]:
    """The first Ctrl-C ends the learning, and the second the run."""
    presses = []

    def stop() -> None:
        presses.append(True)
        if len(presses) > 1 or not tuning.has_learned:
            raise KeyboardInterrupt
        tuning.stop()
        note(args, "Measuring the best so far. Another Ctrl-C throws it away.")

    with on_interrupt(stop):
        yield


@contextmanager
def _progress() -> Iterator[Callable[[Standing], None]]:
    """A bar on a terminal, and else a line for each tenth of the time."""
    console, told = Console(stderr=True), set()
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Checking the data", total=1)

        def report(now: Standing) -> None:
            text = f"{now.stage}: {now.tokens:,} tokens gathered, {now.steps:,} steps"
            bar.update(task, description=text, completed=now.share)
            if not console.is_terminal and (mark := (now.stage, int(10 * now.share))) not in told:
                told.add(mark)
                console.print(f"{now.share:.0%} {text}", highlight=False)

        yield report


def _conclude(outcome: Outcome, out: Path | None, stored: Path) -> None:
    print(f"Learned from {outcome.tokens:,} tokens, in {outcome.steps:,} steps.")
    print(
        f"Tokens a cycle, on {outcome.replies} replies that were held back: {outcome.before:.2f} "
        f"before, {outcome.after:.2f} after ({outcome.after / outcome.before:.2f} times)."
    )
    if not outcome.adapter:
        print("That is no gain, so nothing is kept. More data or more --minutes may help.")
    elif out:
        outcome.adapter.write(out)
        print(f"Wrote {out / FILE_NAME}. To use it, add --draft-model {out.absolute()}")
    else:
        outcome.adapter.write(stored)
        print(f"Stored as {stored.name}. This model and drafter use it from their next start.")


def _list() -> None:
    if not (folders := stored_folders()):
        print(f"No tuning is stored in {tuned_folder()}")
        return
    table = Table("name", "model", "drafter", "gain", "made by", "on", box=box.MARKDOWN)
    for folder in folders:
        day = time.strftime("%Y-%m-%d", time.localtime((folder / FILE_NAME).stat().st_mtime))
        try:
            own = Adapter.read(folder)
            cells = [own.target.name, own.drafter.name, f"{own.gain:.2f}", own.made_by]
        except DFlashError:
            cells = ["cannot be read", "", "", ""]
        printable = ("".join(filter(str.isprintable, cell)) for cell in (folder.name, *cells, day))
        table.add_row(*map(Text, printable))
    Console(width=240).print(table)


def _remove(name: str) -> None:
    chosen = [folder for folder in stored_folders() if name in (folder.name, "all")]
    if not chosen and name != "all":
        raise DFlashError(
            f"No tuning is stored as {name!r:.40}. `dflash2 tune --list` has the names."
        )
    for folder in chosen:
        remove_stored(folder)
        print(f"Removed {folder}")
