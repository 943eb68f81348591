"""`dflash2 chat`"""

import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from ..chat.images import sent_files
from ..decoding.stream import GenerationResponse
from ..engine.conversation import Conversation
from ..errors import DFlashError
from ..loaded import cache_options, load_model
from ..system.interrupts import on_interrupt
from ..system.memory import wired_limit
from .flags import model_config
from .keyboard import typed_messages
from .printing import note, note_small_pair, print_reply, prompt_progress

_HELP = "q or Ctrl-D quits, r starts over, h shows this. Ctrl-C stops a reply."


def run(args: Namespace) -> None:
    config, images = model_config(args), sent_files(args.image or ())
    note_small_pair(args, config)
    model = load_model(config, partial(note, args))
    if not model.tokenizer.has_chat_template:
        raise DFlashError(f"{args.model} has no chat template. Use `dflash2 generate` with it.")
    decoder, template = model.decoder, model.template()
    if images:  # a bad one would otherwise fail every message
        template.prompt([{"role": "user", "content": images}])
    model.warn_of_idle_flags()
    new_conversation = partial(
        Conversation,
        decoder,
        template,
        model.settings(),
        cache_options(config),
        model.files.context_limit,
        args.system_prompt,
        model.reasoning,
        images,
        model.chunk_plan,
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
