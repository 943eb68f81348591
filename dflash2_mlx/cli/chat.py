"""`dflash2 chat`"""

import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress

from ..chat.conversation import Conversation
from ..chat.template import ChatTemplate
from ..decoding.pair import make_pair
from ..decoding.prefix import Prefix
from ..decoding.responses import GenerationResponse
from ..errors import DFlashError
from ..loading.load import Loaded
from ..system.interrupts import on_interrupt
from ..system.memory import wired_limit
from ..target.caches.cache import TargetCache
from .options import cache_options, check_flags, generation_settings
from .output import note, print_reply, prompt_progress
from .pair import load_from_flags

_HELP = "q or Ctrl-D quits, r starts over, h shows this. Ctrl-C stops a reply."


def run(args: Namespace) -> None:
    check_flags(args)
    loaded = load_from_flags(args, cache_options(args))
    if not loaded.tokenizer.has_chat_template:
        raise DFlashError(f"{args.model} has no chat template. Use `dflash2 generate` with it.")
    conversation = _new_conversation(args, loaded)
    note(args, _HELP)
    with wired_limit(loaded.model, loaded.drafter):
        for line in _lines():
            match line.strip():
                case "q":
                    return
                case "r":
                    conversation = _new_conversation(args, loaded)
                    note(args, "Starting over.")
                case "h" | "":
                    print(_HELP, file=sys.stderr)
                case _:
                    _answer(args, conversation, line)


def _new_conversation(args: Namespace, loaded: Loaded) -> Conversation:
    settings = generation_settings(args, loaded)
    drafter = loaded.drafter if settings.block_size != 1 else None
    pair = None if drafter is None else make_pair(loaded.model, drafter)
    return Conversation(
        ChatTemplate(loaded.tokenizer, args.chat_template_config or {}),
        lambda: Prefix(loaded.model, TargetCache(loaded.model, cache_options(args)), pair),
        settings,
        loaded.context_limit,
        args.system_prompt,
    )


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing, history and long lines)
    while True:
        try:
            line = input(">> " if interactive else "")
        except KeyboardInterrupt:
            print(f"\n{_HELP}", file=sys.stderr)
        except UnicodeDecodeError:
            print("dflash2: error: That line is not UTF-8 text.", file=sys.stderr)
        except EOFError:
            return
        else:
            yield line


def _answer(args: Namespace, conversation: Conversation, text: str) -> None:
    # Ctrl-C only sets a flag, so a reply stops between two passes, with its caches whole.
    interrupted = threading.Event()
    with on_interrupt(interrupted.set), prompt_progress(args) as show:

        def progress(done: int, total: int) -> None:
            if interrupted.is_set():
                raise KeyboardInterrupt
            show(done, total)

        try:
            with closing(conversation.reply(text, progress)) as reply:
                print_reply(args, _until(interrupted, reply))
        except KeyboardInterrupt:
            note(args, "Stopped. That message is left out of the conversation.")
        except DFlashError as error:
            print(f"dflash2: error: {error} To start over, enter r.", file=sys.stderr)


def _until(
    interrupted: threading.Event, reply: Iterator[GenerationResponse]
) -> Iterator[GenerationResponse]:
    for response in reply:
        yield response
        if interrupted.is_set():
            return
