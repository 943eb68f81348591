"""`dflash2 generate`"""

import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..chat.images import SentImage, sent_files
from ..chat.length import check_text
from ..chat.reading.format import reply_format
from ..chat.template import opening_messages
from ..checks import check_utf8
from ..config import NEED_A_TEMPLATE
from ..decoding.prompt import Prompt, encode_raw
from ..errors import DFlashError
from ..generation import start_alone, stream_reply
from ..loaded import LoadedModel, cache_options, load_model
from ..target.options import CacheFile, read_cache_file
from .flags import model_config, refuse_typed
from .printing import note, note_small_pair, print_reply, prompt_progress

# Several times the longest context of any model.
_MAX_PROMPT_BYTES = 32 * 2**20


def run(args: Namespace) -> None:
    if args.ignore_chat_template:
        refuse_typed(args, NEED_A_TEMPLATE, "has no use with --ignore-chat-template")
    text = _prompt_text(args.prompt)
    cached, images = _cache_file(args), sent_files(args.image or ())
    config = model_config(args, model=cached.model if cached else args.model)
    note_small_pair(args, config)
    model = load_model(config, partial(note, args), cached.tokenizer_config if cached else None)
    decoder, tokenizer = model.decoder, model.tokenizer

    prompt, rendered = _prompt(args, model, text, images)
    used = len(prompt.tokens) + (cached.length if cached else 0)
    model.warn_of_idle_flags()
    settings = model.settings().within(model.files.context_limit, used)
    settings = replace(settings, chunk_plan=model.chunk_plan(used))
    if rendered is not None:
        settings = model.reasoning.applied_to(settings, reply_format(tokenizer), rendered)
    entries = cached.entries if cached else None
    with prompt_progress(args) as progress:
        sequence = start_alone(decoder, prompt, settings, cache_options(config), entries)
        with closing(stream_reply(decoder, sequence, tokenizer, progress)) as reply:
            print_reply(args, reply)


def _prompt_text(prompt: str) -> str:
    if prompt == "-":
        data = sys.stdin.buffer.read(_MAX_PROMPT_BYTES + 1) if sys.stdin else b""
        if len(data) > _MAX_PROMPT_BYTES:
            raise DFlashError("Standard input is over 32 MiB, more than any context. Shorten it.")
        prompt = data.decode("utf-8-sig", errors="surrogateescape")
    if not prompt:
        raise DFlashError("The prompt is empty. Give --prompt some text.")
    check_utf8("The prompt", prompt)
    return prompt


def _cache_file(args: Namespace) -> CacheFile | None:
    if args.prompt_cache_file is None:
        return None
    refuse_typed(args, ["system_prompt"], "cannot come before a cached prompt")
    refuse_typed(args, ["image"], "cannot follow a cached prompt")
    cached = read_cache_file(Path(args.prompt_cache_file).expanduser())
    if args.model not in (None, cached.model):
        raise DFlashError(
            f"{args.prompt_cache_file} is for {cached.model}, not {args.model}. Drop --model."
        )
    return cached


def _prompt(
    args: Namespace, model: LoadedModel, text: str, images: list[SentImage]
) -> tuple[Prompt, str | None]:
    """The prompt to read, and the conversation's text if a template wrote it."""
    tokenizer, continues = model.tokenizer, args.prompt_cache_file is not None
    if args.ignore_chat_template or not tokenizer.has_chat_template:
        refuse_typed(args, NEED_A_TEMPLATE, "needs a chat template, and this model has none")
        check_text(tokenizer, text, model.files.context_limit)
        tokens = encode_raw(tokenizer, text, continues)
        if not images:
            return Prompt(tokens), None
        read = [model.images.read(each.place, each.data) for each in images]
        tokens, placed = model.images.placed(tokens, read)
        return Prompt(tokens, images=placed), None

    # A cache file ends inside the user's message, so the template's text before that is cut.
    marker = "<end of the cached prompt>" if continues else ""
    question = {"role": "user", "content": [*images, marker + text]}
    messages = [*opening_messages(args.system_prompt), question]
    if args.prefill_response is not None:
        messages.append({"role": "assistant", "content": args.prefill_response})
    template = model.template()
    prompt = template.prompt(messages)
    tokens = template.encode(prompt.text.partition(marker)[2]) if continues else prompt.tokens
    return Prompt(tokens, images=prompt.images), prompt.text
