"""From a config to a running server."""

import math
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import cast

import mlx.nn as nn
from rich.filesize import decimal as size

from dflash2_mlx.chat.reading.call_format import CallFormat, named_format
from dflash2_mlx.config import (
    NEED_A_TEMPLATE,
    ModelConfig,
    Say,
    ServerConfig,
    SocketConfig,
)
from dflash2_mlx.drafter.network import DraftNetwork
from dflash2_mlx.engine.disk.archive import Archive
from dflash2_mlx.engine.disk.fingerprint import Fingerprint, fingerprint
from dflash2_mlx.engine.disk.folder import Folder
from dflash2_mlx.engine.disk.migration import adopt_format_1
from dflash2_mlx.engine.disk.opening import (
    expire_old_shares,
    open_archive,
    open_archive_of_ranks,
    prepared_folder,
)
from dflash2_mlx.engine.loop import Engine
from dflash2_mlx.engine.rota import Rota
from dflash2_mlx.errors import DFlashError, warn
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.images.vision import vision_of
from dflash2_mlx.loaded import LoadedModel, cache_options, open_model
from dflash2_mlx.loading.capacity import Capacity, advice
from dflash2_mlx.loading.target_files import TargetFiles
from dflash2_mlx.ranks.rank import joined_rank
from dflash2_mlx.ranks.replay import LeadingTarget
from dflash2_mlx.sampling.sampler import Sampler
from dflash2_mlx.system.files import read_json
from dflash2_mlx.system.memory import weight_bytes
from dflash2_mlx.tuning.learner import Learner, bytes_for_learning
from dflash2_mlx.tuning.tunable import Tunable

from .app import App, answering
from .ask import Weights
from .catalog import Catalog
from .http.guards import Access
from .http.listening import base_url, is_loopback
from .pool import Pool, Unread
from .served import Defaults, Served

_PENALTIES = [
    "repetition_penalty",
    "repetition_context_size",
    "presence_penalty",
    "frequency_penalty",
]
_USUAL_LEARN_GB = 1


@contextmanager
def loaded_server(config: ServerConfig, listener: socket.socket, say: Say) -> Iterator[Pool]:
    """Answers on the listener, with 503 until the default model has loaded. The caller then runs
    the pool, on this thread."""
    pool, url = _pool_for(config), base_url(listener)
    app = App(pool, access_to(listener, config.socket))
    with answering(app, listener):
        say(f"Listening on {url}. Loading the model.")
        with pool.started(say):
            for line in _introduction(pool.catalog, url):
                say(line)
            yield pool


def _pool_for(config: ServerConfig) -> Pool:
    if (rank := joined_rank()) is None:
        return Pool(Catalog(config.models, config.others), open_served)
    ranks = rank.place.size
    if len(config.models) > 1:
        raise DFlashError(
            f"A server on {ranks} ranks has one model, but these are named: "
            f"{', '.join(config.models)}. Give --config a file with one, or `--config none`."
        )
    if config.default.idle_unload not in (None, math.inf):
        raise DFlashError(f"--idle-unload cannot unload a model that {ranks} ranks share. Drop it.")
    pool = Pool(Catalog(config.models, None), open_served, ranks)
    rank.link.on_failure.append(pool.fail)
    return pool


def _introduction(catalog: Catalog, url: str) -> list[str]:
    served = catalog.default.served
    assert served
    context = f"a context of {served.max_context:,} tokens"
    lines = [f"Serving {served.name} at {url}/v1, with {context}. To chat, open {url}/"]
    if served.tokenizer.has_chat_template:
        if effort := served.template.default_effort:
            lines += [f"The default reasoning effort is {effort}. --reasoning-effort sets another."]
        lines += [about_tools(served)]
    for slot in catalog.named[1:]:
        if (beside := catalog.fitting_beside(slot)) is not None:
            lines += [_about_room(slot.name, served.name, catalog.default in beside)]
    return lines


def _about_room(name: str, default: str, fits: bool) -> str:
    if fits:
        return f"{name} is loaded when it is asked for, and can stay beside {default}."
    return (
        f"{name} does not fit beside {default}, so a request for one unloads the other. "
        "A lower max-context for the one with the longer context may let both stay."
    )


def access_to(listener: socket.socket, config: SocketConfig) -> Access:
    if config.api_key is None and not is_loopback(listener):
        warn(f"Anyone who can reach {base_url(listener)} can use the model. Set --api-key.")
    hosts = (*config.allowed_hosts, config.host.lower())
    return Access(config.api_key, tuple(config.allowed_origins), hosts, is_loopback(listener))


def about_tools(served: Served) -> str:
    if fault := served.format.tools_fault:
        return f"Tools do not work. {fault}"
    return f"Tools work. The format of calls is {served.format.layout.call_format}."


def open_served(config: ModelConfig, say: Say, downloads: bool) -> Unread:
    """Checks all of a model that can be checked before its weights are read."""
    calls = None if config.tool_call_format is None else named_format(config.tool_call_format)
    folder = prepared_folder(config)
    opened = open_model(config, say, downloads=downloads)
    network, drafter = opened.networks.network, next(iter(opened.networks.outlines), None)
    images = ImageReader(vision_of(network), config.max_image_pixels)
    learning = bytes_for_learning(drafter, _learn_budget(config)) if config.learn and drafter else 0
    capacity = _plan(config, opened.files, network, drafter, images, learning)()

    def load(name: str, rota: Rota) -> Served:
        return assemble(opened.load(say), say, folder, calls, name, rota)

    return Unread(capacity, weight_bytes(network, drafter), load)


def assemble(
    model: LoadedModel,
    say: Say,
    folder: Folder | None = None,
    calls: CallFormat | None = None,
    name: str = "dflash2",
    rota: Rota | None = None,
) -> Served:
    """Gives a loaded model an engine, which saves prompts in `folder` if there is one."""
    config, decoder, defaults = model.config, model.decoder, _defaults(model)
    if config.max_live > 1 and not decoder.target.verdicts.packs:
        say("This model cannot decode several replies in one pass, so they take turns.")
    if model.images.fault and config.max_image_pixels:
        warn(f"--max-image-pixels has no effect. {model.images.fault}")
    _ = decoder.target.reader  # now, and not in the first request
    decoder.target.prepare_for(cache_options(config))
    learner = _learner(model, say) if config.learn else None
    capacity = _capacity(model, say, learner.most_bytes if learner else 0)
    model.images.limit_detail(capacity.spare_bytes)
    archive = _archive(model, folder, say)
    limits = config.max_live, config.max_waiting, config.prompt_cache_size
    engine = Engine(decoder, cache_options(config), capacity, *limits, archive, learner, rota)
    weights = Weights(config.adapter_path, decoder.drafter.origin if decoder.drafter else None)
    served = Served(
        engine, model.tokenizer, capacity.max_context, name, defaults, model.images, calls, weights
    )
    _check_template(model, served)
    served.grammars.prepare()
    return served


def _defaults(model: LoadedModel) -> Defaults:
    settings = model.settings()
    model.warn_of_idle_flags(among=["xtc_threshold"])  # a request can wake any other
    return Defaults(
        settings,
        cast(Sampler, settings.sampler),
        template_variables=model.config.template_variables,
        reasoning=model.reasoning,
        exactness=model.decoder.exactness(cache_options(model.config)),
        **{name: model.values[name] for name in _PENALTIES if name in model.values},
    )


def _learner(model: LoadedModel, say: Say) -> Learner | None:
    try:
        tunable, budget = Tunable(model), _learn_budget(model.config)
    except DFlashError as error:
        if "learn" not in model.config.inherited:
            raise
        say(f"This model does not learn. {error}")
        return None
    say(
        f"While the server is idle, the drafter learns from {size(budget)} of recent replies. "
        f"What it learns is stored in {tunable.pair.folder}, and can reveal their text."
    )
    return Learner(tunable, budget)


def _learn_budget(config: ModelConfig) -> int:
    return int((config.learn_gb or _USUAL_LEARN_GB) * 1e9)


def _capacity(model: LoadedModel, say: Say, learning_bytes: int) -> Capacity:
    config, files, network = model.config, model.files, model.decoder.model
    plan = _plan(config, files, network, model.decoder.drafter, model.images, learning_bytes)
    capacity = plan()
    if config.max_context is None:
        caching = cache_options(config)
        for line in advice(network, caching, plan, capacity.max_context, files.context_limit):
            say(line)
    return capacity


def _plan(
    config: ModelConfig,
    files: TargetFiles,
    network: nn.Module,
    drafter: DraftNetwork | None,
    images: ImageReader,
    learning_bytes: int,
) -> Callable[..., Capacity]:
    """`Capacity.of` with the config's values."""
    context, limit = config.max_context, files.context_limit
    if context and limit and "max_context" in config.inherited:
        context = min(context, limit)
    return partial(
        Capacity.of,
        network,
        drafter,
        limit,
        cache_options=cache_options(config),
        max_context=context,
        cache_bytes=None if config.prefix_cache_gb is None else int(config.prefix_cache_gb * 1e9),
        prefill_step_size=config.prefill_step_size,
        image_bytes=images.reserved_bytes,
        learning_bytes=learning_bytes,
    )


def _archive(model: LoadedModel, folder: Folder | None, say: Say) -> Archive | None:
    target, name = model.decoder.target, model.files.repository.name
    if folder is None:
        if isinstance(target, LeadingTarget):
            target.rank.ask(expire_old_shares, is_slow=True)
        return None
    arguments = model.config, folder, _claim(model, folder), name, say
    if isinstance(target, LeadingTarget):
        return open_archive_of_ranks(target, *arguments)
    return open_archive(*arguments)


def _claim(model: LoadedModel, folder: Folder) -> Fingerprint:
    """The model's fingerprint, which its points of an earlier format are given too."""
    config, files, caching = model.config, model.files, cache_options(model.config)
    adapter = config.adapter_path and read_json(Path(config.adapter_path, "adapter_config.json"))
    settings = [files.config, adapter, config.quantize_activations, version("mlx-lm")]
    code = []
    if name := files.config.get("model_file"):  # it may import its neighbours
        paths = {files.fetch() / name, *files.fetch().glob("*.py")}
        code = [path.read_bytes().hex() for path in sorted(paths)]
    own = fingerprint(model.decoder, caching, [settings, code])
    with suppress(OSError):  # the next start tries again
        adopt_format_1(folder, own, model.decoder, caching, settings)
    return own


def _check_template(model: LoadedModel, served: Served) -> None:
    """Tries the template now, or a bad flag would fail every request."""
    if not served.tokenizer.has_chat_template:
        model.config.refuse(NEED_A_TEMPLATE, "needs a chat template")
        warn("This model has no chat template, so only /v1/completions will work.")
    elif served.template.variables or model.config.chat_template:
        served.template.prompt([{"role": "user", "content": "Hello"}])
        model.check_effort(served.template)
    if served.format.tools_fault:
        model.config.refuse(["tool_call_format"], "needs a --chat-template that shows tools")
