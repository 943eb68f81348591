"""The loaded model, as the HTTP side sees it. Nothing here holds an MLX array."""

import time
from dataclasses import replace

from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.chat.reading.call_format import CallFormat
from dflash2_mlx.chat.reading.format import reply_format
from dflash2_mlx.chat.template import ChatTemplate
from dflash2_mlx.engine.loop import Engine
from dflash2_mlx.images.reader import ImageReader
from dflash2_mlx.sampling.grammar import GrammarCompiler

from .ask import Weights
from .defaults import Defaults


class Served:
    def __init__(
        self,
        engine: Engine,
        tokenizer: TokenizerWrapper,
        max_context: int,
        name: str = "dflash2",
        defaults: Defaults | None = None,
        images: ImageReader | None = None,
        call_format: CallFormat | None = None,
        weights: Weights | None = None,
    ) -> None:
        defaults, images = defaults or Defaults(), images or ImageReader()
        self.engine, self.name, self.tokenizer = engine, name, tokenizer
        self.max_context, self.max_jobs = max_context, engine.max_jobs
        self.may_draft = engine.has_drafter or defaults.settings.proposal == "copy"
        settings = replace(defaults.settings, end_tokens=frozenset(tokenizer.eos_token_ids))
        self.defaults = replace(defaults, settings=settings)
        self.template = ChatTemplate(tokenizer, defaults.template_variables, max_context, images)
        self.format = reply_format(tokenizer, call_format)
        self.grammars = GrammarCompiler(tokenizer, engine.vocab_size)
        self.weights = weights or Weights()
        self.created = int(time.time())
