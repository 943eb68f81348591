"""One run of the benchmark: it loads the models, and measures what its config asks for."""

import gc
import platform
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import chain
from typing import Any

import mlx.core as mx

from dflash2_mlx.config import ModelConfig, Say
from dflash2_mlx.decoding.known_decoders import new_decoder
from dflash2_mlx.decoding.settings import tokens_left
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.kernels.launch import on_metal
from dflash2_mlx.loaded import LoadedModel, open_networks
from dflash2_mlx.loading.capacity import Capacity
from dflash2_mlx.ranks.launcher import launched
from dflash2_mlx.system.memory import wired_limit
from dflash2_mlx.target.caches import can_fill_with_noise
from dflash2_mlx.target.options import CacheOptions

from .config import BenchConfig
from .loops import Entrant, Loops, Track
from .over_http import CLIENTS, ServerBench, local_server
from .passes import CONTEXTS, fitting_contexts, pass_costs
from .prompts import encode_cases
from .race import short_labels
from .report import Report, pass_table, server_table

_CHAT_TOKENS = 4000


class Benchmark:
    def __init__(self, config: BenchConfig, model: ModelConfig, say: Say, track: Track) -> None:
        self._config, self._say, self._track = config, say, track
        self._texts, names = config.texts(), list(config.draft_model)
        labels = short_labels(names) if len(names) > 1 else [None]
        opened, files = open_networks(model, names, say, None, config.check_without_drafter)
        network, tokenizer, drafters = opened.network, opened.tokenizer, opened.read()
        self._entrants = [
            Entrant(new_decoder(network, drafter), label)
            for drafter, label in zip(drafters, labels, strict=False)
        ] or [Entrant(new_decoder(network))]
        self._model = LoadedModel(model, self._entrants[0].decoder, tokenizer, files)

    def setting(self) -> dict[str, Any]:
        return {
            "chip": mx.device_info().get("device_name"),
            "system": f"{platform.system()} {platform.mac_ver()[0]}".strip(),
            "dtype": str(self._model.decoder.target.parts.dtype).removeprefix("mlx.core."),
            **{name: version(name) for name in ("dflash2-mlx", "mlx", "mlx-lm")},
            **({"ranks": place.size} if (place := launched()) else {}),
        }

    def run(self) -> Report:
        if self._config.server:
            return self._server()
        if self._config.passes is not None:
            return self._passes()
        report = self._loops()
        if not self._config.clients:
            del self._entrants[1:]  # the passes' long contexts count on the room beside one drafter
            gc.collect()
            passes = self._passes()
            report.tables.extend(passes.tables)
            report.results.update(passes.results)
        return report

    def _loops(self) -> Report:
        config, model = self._config, self._model
        cases = encode_cases(self._texts, model.tokenizer, config.context or 0)
        tokens_left(model.files.context_limit, max(len(case.prompts[0]) for case in cases))
        loops = Loops(config, self._entrants, model.tokenizer, cases, self._say, self._track)
        with wired_limit(model.decoder.model, *(each.drafter for each in self._entrants)):
            if config.clients:
                return loops.in_crowds(config.clients, model.files.fetch())
            return loops.side_by_side()

    def _passes(self) -> Report:
        config, decoder, say = self._config, self._model.decoder, self._say
        if not can_fill_with_noise(decoder.model):
            why = "Passes cannot be timed by context: this model has a cache that we cannot fill."
            if config.passes is not None:
                raise DFlashError(f"{why} Use --context, which reads a prompt.")
            say(why)
            return Report([], {})
        # On a CPU the long contexts take minutes, so there they wait to be asked for.
        is_brief = config.passes is None and not on_metal()
        wanted = CONTEXTS[:1] if is_brief else config.passes or CONTEXTS
        limit = self._model.files.context_limit
        longest = Capacity.of(decoder.model, decoder.drafter, limit, CacheOptions()).max_context
        contexts = fitting_contexts(wanted, longest, config.repeats)
        if contexts[-1] < max(wanted):
            say(f"The model and the memory allow passes after {contexts[-1]:,} tokens at most.")
        costs = []
        with wired_limit(decoder.model, decoder.drafter):
            for context in contexts:
                say(f"Timing passes after {context:,} tokens.")
                costs += pass_costs(decoder.target, context, config.repeats)
        return Report([pass_table(costs)], {"passes": [*map(asdict, costs)]})

    def _server(self) -> Report:
        config, model, comparisons = self._config, self._model, []
        context = config.context or _CHAT_TOKENS
        tokens_left(model.files.context_limit, context)
        served = replace(
            model.config,
            max_live=CLIENTS,
            max_image_pixels=0,
            # The model's own penalties would weigh on the server's side alone.
            repetition_penalty=1,
            presence_penalty=0,
            frequency_penalty=0,
        )
        with local_server(replace(model, config=served)) as url:
            texts = list(chain(*self._texts.values()))
            bench = ServerBench(model.decoder, model.tokenizer, url, texts, config.max_tokens)
            for comparison in bench.comparisons(context, config.repeats):
                self._say(f"Measured: {comparison.name}")
                comparisons.append(comparison)
        return Report([server_table(comparisons)], {"server": [*map(asdict, comparisons)]})
