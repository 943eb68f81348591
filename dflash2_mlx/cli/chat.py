"""`dflash2 chat`"""

import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from ..decoding.stream import GenerationResponse
from ..engine.conversation import Conversation
from ..errors import DFlashError
from ..system.interrupts import on_interrupt
from ..system.memory import wired_limit
from .keyboard import typed_messages
from .load import load_from_flags
from .options import (
    cache_options,
    chat_template,
    check_flags,
    generation_settings,
    image_files,
    reasoning_rules,
)
from .output import note, print_reply, prompt_progress

_HELP = "q or Ctrl-D quits, r starts over, h shows this. Ctrl-C stops a reply."


def run(args: Namespace) -> None:
    check_flags(args)
    images = image_files(args)
    decoder, tokenizer, files = load_from_flags(args, cache_options(args))
    if not tokenizer.has_chat_template:
        raise DFlashError(f"{args.model} has no chat template. Use `dflash2 generate` with it.")
    template = chat_template(args, decoder, tokenizer, files)
    if images:  # a bad one would otherwise fail every message
        template.prompt([{"role": "user", "content": images}])
    new_conversation = partial(
        Conversation,
        decoder,
        template,
        generation_settings(args, decoder, tokenizer, files),
        cache_options(args),
        files.context_limit,
        args.system_prompt,
        reasoning_rules(args),
        images,
    )
    conversation = new_conversation()
    note(args, _HELP)
    with wired_limit(decoder.model, decoder.drafter):
        for message in typed_messages(_HELP):
            match message.strip():
                case "q":
                    return
                case "r":
                    conversation = new_conversation()
                    note(args, "Starting over.")
                case "h" | "":
                    print(_HELP, file=sys.stderr)
                case _:
                    _answer(args, conversation, message)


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
