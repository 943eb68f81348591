"""`dflash2 serve`, once it has its port: answer 503, load the model, run the engine."""

import logging
import os
import socket
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO, cast

from ..chat.reading.call_format import named_format
from ..checks import check_utf8
from ..engine.capacity import Capacity
from ..engine.loop import Engine
from ..errors import warn
from ..loading.defaults import settings_from
from ..loading.pairing import SMALL_MODEL
from ..sampling.sampler import Sampler
from ..server.app import App
from ..server.ask import Weights
from ..server.defaults import Defaults
from ..server.http.guards import Access
from ..server.http.listening import base_url, is_loopback
from ..server.running import answering
from ..server.served import Served
from ..system.files import check_present
from .disk_flags import open_archive, prepared_folder
from .load import load_from_flags
from .options import (
    cache_options,
    check_effort,
    check_flags,
    generation_values,
    image_reader,
    reasoning_rules,
    refuse_typed,
    spelled_as_flags,
    template_variables,
)
from .output import note
from .server_flags import api_key
from .shutdown import Shutdown
from .small_context import advice

_NEED_A_TEMPLATE = [
    "reasoning_effort",
    "reasoning_budget",
    "chat_template_config",
    "use_default_chat_template",
    "tool_call_format",
]
_PENALTIES = [
    "repetition_penalty",
    "repetition_context_size",
    "presence_penalty",
    "frequency_penalty",
]


def load_and_serve(args: Namespace, listener: socket.socket, shutdown: Shutdown) -> None:
    with loaded_server(args, listener, sys.stderr) as served:
        shutdown.action = served.engine.stop
        if not shutdown.is_asked:  # a library may have swallowed the interrupt
            served.engine.run()


@contextmanager
def loaded_server(args: Namespace, listener: socket.socket, log: TextIO) -> Iterator[Served]:
    """Answers on the listener, with 503 until the caller runs the engine."""
    check_flags(args)
    app, url = App(_access(args, listener)), base_url(listener)
    with _logged_to(log, args.log_level), answering(app, listener):
        note(args, f"Listening on {url}. Loading the model.")
        app.serve(served := _served(args))
        # Before the next line, after which a client may call at once.
        effort = served.tokenizer.has_chat_template and served.template.default_effort
        context = f"a context of {served.max_context:,} tokens"
        note(args, f"Serving {served.name} at {url}/v1, with {context}. To chat, open {url}/")
        if effort:
            note(
                args, f"The default reasoning effort is {effort}. --reasoning-effort sets another."
            )
        if served.tokenizer.has_chat_template:
            note(args, _about_tools(served))
        yield served


def _about_tools(served: Served) -> str:
    if fault := served.format.tools_fault:
        return f"Tools do not work. {fault}"
    return f"Tools work. The format of calls is {served.format.layout.call_format}."


def _access(args: Namespace, listener: socket.socket) -> Access:
    key = api_key(args)
    if key is None and not is_loopback(listener):
        warn(f"Anyone who can reach {base_url(listener)} can use the model. Set --api-key.")
    origins = tuple(chain.from_iterable(args.allowed_origins or ()))
    hosts = (*(args.allowed_hosts or ()), args.host.lower())
    return Access(key, origins, hosts, is_loopback(listener))


def _served(args: Namespace) -> Served:
    calls = None if args.tool_call_format is None else named_format(args.tool_call_format)
    caching, folder = cache_options(args), prepared_folder(args)
    decoder, tokenizer, files = load_from_flags(args, caching, _own_template(args))
    defaults = _defaults(args, generation_values(args, decoder, tokenizer, files))
    decoder.check(defaults.settings)
    if args.max_live > 1 and not decoder.target.verdicts.packs:
        note(args, "This model cannot decode several replies in one pass, so they take turns.")
    cache_bytes = None if args.prefix_cache_gb is None else int(args.prefix_cache_gb * 1e9)
    images = image_reader(args, decoder)
    if images.fault and args.max_image_pixels:
        warn(f"--max-image-pixels has no effect. {images.fault}")
    plan = partial(
        Capacity.of,
        decoder.model,
        decoder.drafter,
        files.context_limit,
        cache_options=caching,
        prefill_step_size=args.prefill_step_size,
        image_bytes=images.reserved_bytes,
    )
    with spelled_as_flags(args):
        capacity = plan(max_context=args.max_context, cache_bytes=cache_bytes)
    images.limit_detail(capacity.spare_bytes)
    if args.max_context is None:
        for line in advice(decoder.model, caching, plan, capacity.max_context, files.context_limit):
            note(args, line)
    archive = open_archive(args, folder, decoder, caching, files) if folder else None
    limits = args.max_live, args.max_waiting, args.prompt_cache_size
    engine = Engine(decoder, caching, capacity, *limits, archive)
    name = os.fsencode(args.model or SMALL_MODEL).decode(errors="replace")
    weights = Weights(args.adapter_path, decoder.drafter.origin if decoder.drafter else None)
    served = Served(engine, tokenizer, capacity.max_context, name, defaults, images, calls, weights)
    _check_template(args, served)
    served.grammars.prepare()
    return served


def _defaults(args: Namespace, values: dict[str, Any]) -> Defaults:
    settings = settings_from(values)
    if args.xtc_threshold and not args.xtc_probability:  # a request can wake any other idle flag
        warn("--xtc-threshold has no effect unless --xtc-probability is above 0.")
    return Defaults(
        settings,
        cast(Sampler, settings.sampler),
        template_variables=template_variables(args),
        reasoning=reasoning_rules(args),
        **{name: values[name] for name in _PENALTIES if name in values},
    )


def _check_template(args: Namespace, served: Served) -> None:
    """Tries the template now, or a bad flag would fail every request."""
    if not served.tokenizer.has_chat_template:
        refuse_typed(args, _NEED_A_TEMPLATE, "needs a chat template")
        warn("This model has no chat template, so only /v1/completions will work.")
    elif served.template.variables or args.chat_template:
        served.template.prompt([{"role": "user", "content": "Hello"}])
        check_effort(args, served.template)
    if served.format.tools_fault:
        refuse_typed(args, ["tool_call_format"], "needs a --chat-template that shows tools")


def _own_template(args: Namespace) -> dict[str, Any] | None:
    """`--chat-template`, as an option of the tokenizer."""
    if not (template := args.chat_template):
        return None
    refuse_typed(args, ["use_default_chat_template"], "has no use with --chat-template")
    if "{{" not in template and "{%" not in template:
        check_present(path := Path(template).expanduser())
        template = path.read_text("utf-8-sig", errors="surrogateescape")
    check_utf8("The chat template", template)
    return {"chat_template": template, "chat_template_type": None}


@contextmanager
def _logged_to(log: TextIO, level: str) -> Iterator[None]:
    handler = logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("dflash2_mlx")  # the engine's lines, and the requests' below it
    earlier_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
