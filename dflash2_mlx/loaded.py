"""The model that a config describes: loading it, and the settings of its replies."""

import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .chat.reasoning import ReasoningRules
from .chat.template import ChatTemplate, check_variables
from .checks import check_utf8, whole_number
from .config import SMALL_MODEL, ModelConfig, Say, as_flag, is_template_text
from .decoding.decoder import Decoder
from .decoding.known_decoders import new_decoder
from .decoding.settings import (
    MAX_TREE_ROWS,
    ChunkPlan,
    Settings,
    requested_block_size,
    settings_from,
)
from .drafter.formats.checkpoint import Bits
from .errors import DFlashError, warn
from .images.reader import ImageReader
from .loading.capacity import Capacity
from .loading.known_pairs import pair_of
from .loading.load import Opened, open_models
from .loading.target_files import TargetFiles
from .ranks.launcher import launched
from .system.files import check_present
from .system.memory import wired_limit
from .target.options import CacheOptions, check_cache
from .target.parts import find_parts

_BITS: dict[str | None, Bits] = {None: "auto", "4": 4, "8": 8, "none": None}
_NEEDED_BY = {
    "temp": ["top_p", "top_k", "min_p", "xtc_probability"],
    "min_p": ["min_tokens_to_keep"],
    "xtc_probability": ["xtc_threshold"],
    "repetition_penalty": ["repetition_context_size"],
    "presence_penalty": ["presence_context_size"],
    "frequency_penalty": ["frequency_context_size"],
}


@dataclass(frozen=True)
class LoadedModel:
    config: ModelConfig
    decoder: Decoder
    tokenizer: TokenizerWrapper
    files: TargetFiles

    @cached_property
    def values(self) -> dict[str, Any]:
        """The config's values, and where it has none, those that the model's files suggest."""
        # As in mlx-lm, XTC never excludes a line break or an end token.
        special = [*self.tokenizer.encode("\n"), *self.tokenizer.eos_token_ids]
        return self.files.sampling_values() | self.config.values | {"xtc_special_tokens": special}

    @cached_property
    def images(self) -> ImageReader:
        return ImageReader(self.decoder.vision, self.config.max_image_pixels)

    @property
    def reasoning(self) -> ReasoningRules:
        budget = None if self.config.reasoning_budget == -1 else self.config.reasoning_budget
        return ReasoningRules(budget, closes_at_end_token=not self.config.allow_end_in_reasoning)

    def settings(self) -> Settings:
        settings = settings_from(**self.values)
        settings = settings.for_model(self.tokenizer, bool(self.decoder.proposer))
        self.decoder.check(settings)
        if settings.exact and (fault := self.decoder.exactness(cache_options(self.config)).fault):
            self.config.refuse(["exact"], f"cannot be honoured: {fault}")
            warn(f"This model goes without --exact: {fault}.")
            return replace(settings, exact=None)
        return settings

    def chunk_plan(self, tokens: int) -> ChunkPlan:
        """How to read a conversation of that length that has the memory to itself. If it does not
        fit, a warning says so."""
        return Capacity.of(
            self.decoder.model,
            self.decoder.drafter,
            self.files.context_limit,
            cache_options(self.config),
            max_context=tokens,
            cache_bytes=0,
            prefill_step_size=self.config.prefill_step_size,
            image_bytes=self.images.reserved_bytes,
        ).chunk_after

    def template(self) -> ChatTemplate:
        variables, limit = self.config.template_variables, self.files.context_limit
        template = ChatTemplate(self.tokenizer, variables, limit, self.images)
        self.check_effort(template)
        return template

    def check_effort(self, template: ChatTemplate) -> None:
        if self.config.reasoning_effort and not (template.effort.switch or template.effort.dial):
            self.config.refuse(["reasoning_effort"], "needs a model whose template takes one")

    def warn_of_idle_flags(self, among: list[str] | None = None) -> None:
        """Warns of flags that have no effect, given the model's own values too."""
        for needed, names in _NEEDED_BY.items():
            for name in (name for name in names if name in (among or names)):
                if self.config.values.get(name) and not self.values.get(needed):
                    warn(f"{as_flag(name)} has no effect unless {as_flag(needed)} is above 0.")


@dataclass(frozen=True)
class OpenedModel:
    """A model that has passed every check of its files, and whose weights are not yet read."""

    config: ModelConfig
    networks: Opened
    files: TargetFiles

    def load(self, say: Say) -> LoadedModel:
        """Reads the model and its drafter. With none, drafts are copied from the context."""
        config, tokenizer, drafters = self.config, self.networks.tokenizer, self.networks.read()
        decoder = new_decoder(self.networks.network, drafters[0] if drafters else None)
        if config.wants_drafter and not drafters:
            config = _without_drafter(config, decoder, self.files, say)
        return LoadedModel(config, decoder, tokenizer, self.files)


def load_model(
    config: ModelConfig, say: Say, tokenizer_config: dict[str, Any] | None = None
) -> LoadedModel:
    return open_model(config, say, tokenizer_config).load(say)


def open_model(
    config: ModelConfig,
    say: Say,
    tokenizer_config: dict[str, Any] | None = None,
    downloads: bool = True,
) -> OpenedModel:
    names = [] if config.draft_model is None else [config.draft_model]
    networks, files = open_networks(config, names, say, tokenizer_config, downloads=downloads)
    for token in config.extra_eos_token:
        _add_end_token(networks.tokenizer, token)
    return OpenedModel(config, networks, files)


def open_networks(
    config: ModelConfig,
    drafter_names: list[str],
    say: Say,
    tokenizer_config: dict[str, Any] | None = None,
    if_no_drafter: Callable[[], None] = lambda: None,
    downloads: bool = True,
) -> tuple[Opened, TargetFiles]:
    """Opens the model and the named drafters. With no names, a known drafter if there is one.

    `if_no_drafter` may refuse to go on without one, before any weights are fetched.
    """
    check_values(config)
    if not launched():
        config.refuse(["pipeline"], "needs several ranks, started by mlx.launch")
    wired_limit.is_left_alone = config.no_wired_limit
    caching = cache_options(config)

    def check_choice(empty: nn.Module | None, has_drafter: bool) -> None:
        if empty is not None:
            check_cache(empty, caching)
        if config.wants_drafter and not has_drafter:
            config.refuse(["draft_bits", "proposal"], "needs a drafter, named with --draft-model")
            if_no_drafter()

    files = TargetFiles(SMALL_MODEL if config.model is None else config.model, downloads=downloads)
    opened = open_models(
        files,
        (drafter_names or None) if config.wants_drafter else [],
        draft_bits=_BITS[config.draft_bits],
        tuned=not config.no_tuned,
        dtype=config.dtype,
        pipeline=config.pipeline,
        cache_options=caching,
        announce=say if config.model else lambda _: None,
        announce_always=say,
        check_choice=check_choice,
        adapter_path=config.adapter_path,
        tokenizer_config=_own_template(config.chat_template) or tokenizer_config,
        model_config={"quantize_activations": True} if config.quantize_activations else None,
        trust_remote_code=config.trust_remote_code,
    )
    if not any(isinstance(module, nn.QQLinear) for module in opened.network.modules()):
        config.refuse(["quantize_activations"], "needs a model in nvfp4 or mxfp8")
    if config.dtype is None and find_parts(opened.network).dtype == mx.bfloat16:
        _suggest_float16(say)
    return opened, files


def cache_options(config: ModelConfig) -> CacheOptions:
    names = config.values.keys() & {field.name for field in fields(CacheOptions)}
    return CacheOptions(**{name: config.values[name] for name in names})


def check_values(config: ModelConfig) -> None:
    """Refuses all that can be refused without a model."""
    check_variables(config.chat_template_config or {})
    block_size = requested_block_size(config.block_size, config.num_draft_tokens)
    if block_size != "auto" and config.proposal in ("tree", "auto"):
        whole_number("With a tree, --block-size", block_size, 1, MAX_TREE_ROWS)
    settings_from(**config.values)


def _own_template(template: str | None) -> dict[str, Any] | None:
    """`--chat-template`, as an option of the tokenizer."""
    if not template:
        return None
    if not is_template_text(template):
        check_present(path := Path(template).expanduser())
        template = path.read_text("utf-8-sig", errors="surrogateescape")
    check_utf8("The chat template", template)
    return {"chat_template": template, "chat_template_type": None}


def _suggest_float16(say: Say) -> None:
    if chip := re.match(r"Apple M[12]\b", str(mx.device_info().get("device_name"))):
        say(
            f"The model is in bfloat16, which the {chip[0]} has no hardware for. "
            "Try --dtype float16: it should be faster, above all on long prompts."
        )


def _without_drafter(
    config: ModelConfig, decoder: Decoder, files: TargetFiles, say: Say
) -> ModelConfig:
    block_size = requested_block_size(config.block_size, config.num_draft_tokens)
    if block_size == 1:
        return config
    if block_size == "auto" and (fault := decoder.target.verdicts.fault):
        say(f"Decoding plainly, as this model cannot verify drafts: {fault}.")
        return config
    if pair_of(files.repository, files.config)[0]:  # a warning has said why it cannot be used
        say("Drafts are copied from the context instead.")
    else:
        say(
            "No drafter is known for this model, so drafts are copied from the context. "
            "Name one with --draft-model; `dflash2 models` lists some."
        )
    return replace(config, proposal="copy")


def _add_end_token(tokenizer: TokenizerWrapper, token: str) -> None:
    is_id = token.isdecimal() and int(token) < len(tokenizer)
    ids = [int(token)] if is_id else tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1 and token in (vocabulary := tokenizer.get_vocab()):
        ids = [vocabulary[token]]
    if len(ids) != 1:
        raise DFlashError(f"--extra-eos-token {token!r} is not one token of this model. Check it.")
    tokenizer.eos_token_ids.add(ids[0])
