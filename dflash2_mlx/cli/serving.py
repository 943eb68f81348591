"""`dflash2 serve`, once it has its port: answer 503, load the model, run the engine."""

import logging
import os
import socket
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

from ..engine.capacity import Capacity
from ..engine.loop import Engine
from ..errors import warn
from ..loading.defaults import settings_from
from ..loading.pairing import SMALL_MODEL
from ..sampling.sampler import Sampler
from ..server.app import App
from ..server.defaults import Defaults
from ..server.http.guards import Access
from ..server.http.listening import base_url, is_loopback
from ..server.http.log import logger
from ..server.running import answering
from ..server.served import Served
from .load import load_from_flags
from .options import (
    cache_options,
    check_flags,
    generation_values,
    refuse_typed,
    spelled_as_flags,
)
from .output import note
from .server_flags import api_key
from .shutdown import Shutdown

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
    with _logged_to(log), answering(app, listener):
        note(args, f"Listening on {url}. Loading the model.")
        app.serve(served := _served(args))
        context = f"a context of {served.max_context:,} tokens"
        note(args, f"Serving {served.name} at {url}/v1, with {context}. To chat, open {url}/")
        yield served


def _access(args: Namespace, listener: socket.socket) -> Access:
    key = api_key(args)
    if key is None and not is_loopback(listener):
        warn(f"Anyone who can reach {base_url(listener)} can use the model. Set --api-key.")
    hosts = (*(args.allowed_hosts or ()), args.host.lower())
    return Access(key, tuple(args.allowed_origins or ()), hosts, is_loopback(listener))


def _served(args: Namespace) -> Served:
    caching = cache_options(args)
    decoder, tokenizer, files = load_from_flags(args, caching)
    defaults = _defaults(args, generation_values(args, decoder, tokenizer, files))
    decoder.check(defaults.settings)
    if args.max_live > 1 and not decoder.target.verdicts.packs:
        note(args, "This model cannot decode several replies in one pass, so they take turns.")
    cache_bytes = None if args.prefix_cache_gb is None else int(args.prefix_cache_gb * 1e9)
    with spelled_as_flags(args):
        capacity = Capacity.of(
            decoder.model,
            decoder.drafter,
            files.context_limit,
            caching,
            args.max_context,
            cache_bytes,
        )
    engine = Engine(decoder, caching, capacity, args.max_live, args.max_waiting)
    name = os.fsencode(args.model or SMALL_MODEL).decode(errors="replace")
    served = Served(engine, tokenizer, capacity.max_context, name, defaults)
    _check_template(args, served)
    served.grammars.prepare()
    return served


def _defaults(args: Namespace, values: dict[str, Any]) -> Defaults:
    settings = settings_from(values)
    if args.xtc_threshold and not args.xtc_probability:  # a request can wake any other idle flag
        warn("--xtc-threshold has no effect unless --xtc-probability is above 0.")
    effort = {"reasoning_effort": args.reasoning_effort} if args.reasoning_effort else {}
    return Defaults(
        settings,
        cast(Sampler, settings.sampler),
        template_variables=(args.chat_template_config or {}) | effort,
        **{name: values[name] for name in _PENALTIES if name in values},
    )


def _check_template(args: Namespace, served: Served) -> None:
    """Tries the template now, or a bad flag would fail every request."""
    if not served.tokenizer.has_chat_template:
        refuse_typed(args, ["reasoning_effort", "chat_template_config"], "needs a chat template")
        warn("This model has no chat template, so only /v1/completions will work.")
    elif served.template.variables:
        served.template.prompt([{"role": "user", "content": "Hello"}])
        if not (served.template.effort.switch or served.template.effort.dial):
            refuse_typed(args, ["reasoning_effort"], "needs a model whose template takes one")


@contextmanager
def _logged_to(log: TextIO) -> Iterator[None]:
    handler = logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
