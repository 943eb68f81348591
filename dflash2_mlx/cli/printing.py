"""The reply goes to stdout; everything else goes to stderr."""

import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..config import SMALL_MODEL, ModelConfig
from ..decoding import stream
from ..decoding.stream import GenerationResponse, summary

_LONG_PROMPT = 1000
_REAL_PAIR = "--model mlx-community/Qwen3.8-27B-4bit --draft-model incoai/Qwen3.8-27B-DFlash2"


def note(args: Namespace, text: str) -> None:
    if vars(args).get("verbose", True):
        print(text, file=sys.stderr)


def note_small_pair(args: Namespace, config: ModelConfig) -> None:
    if config.model is None:
        command = f"dflash2 {args.command} {_REAL_PAIR}"
        command += " --prompt Hello" if args.command == "generate" else ""
        note(args, f"Using the small pair, {SMALL_MODEL}. For the real one: {command}")


def print_reply(args: Namespace, reply: Iterable[GenerationResponse]) -> None:
    last = None
    try:
        for last in reply:
            print(last.text, end="", flush=True)
    finally:
        if last is not None:
            print(flush=True)
    if last is None:
        return
    if last.finish_reason == "length" and last.generation_tokens != args.max_tokens:
        note(args, "The reply stopped at the model's context limit.")
    note(args, summary(last))


def progress_bar(auto_refresh: bool = True) -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        auto_refresh=auto_refresh,
    )


@contextmanager
def lazy_progress(label: str, shown_from: float = 0) -> Iterator[stream.Progress]:
    """A callback for (done, total). Its bar lasts from the first call until the work is done."""
    bar = progress_bar()
    task = bar.add_task(label)

    def stop() -> None:
        if bar.live.is_started:
            bar.stop()

    def report(done: int, total: int) -> None:
        if total >= shown_from:
            bar.update(task, completed=done, total=total)
            if done < total:
                bar.start()
            else:
                stop()

    try:
        yield report
    finally:
        stop()


def prompt_progress(args: Namespace) -> AbstractContextManager[stream.Progress]:
    return lazy_progress("Reading the prompt", _LONG_PROMPT if args.verbose else math.inf)
