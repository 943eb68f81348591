"""The loops that are timed side by side, for one drafter, several or none."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from dflash2_mlx.config import Say
from dflash2_mlx.decoding.decoder import Decoder
from dflash2_mlx.decoding.known_decoders import new_decoder
from dflash2_mlx.decoding.settings import ProposalKind
from dflash2_mlx.drafter.network import DraftNetwork
from dflash2_mlx.errors import DFlashError
from dflash2_mlx.ranks.launcher import launched

from .anatomy import dissect, draft_seconds
from .arms import (
    GREEDY,
    SAMPLED,
    Arm,
    is_dflash,
    our_arm,
    our_batch_arm,
    plain_arm,
    plain_batch_arm,
)
from .config import BenchConfig
from .measure import Run, measure
from .official import official_arm
from .prompts import Workload, in_crowds
from .race import find_winners
from .report import (
    Report,
    crowd_table,
    growth_table,
    phase_table,
    position_table,
    speed_table,
    winner_lines,
)
from .summary import Row, summarise
from .vlm_batch import vlm_batch_arm

_INSTALL_OFFICIAL = "pip install --no-deps dflash==0.1.0"
_NO_OFFICIAL = (
    "The official loop cannot run this drafter and block size, or is not installed: "
    + _INSTALL_OFFICIAL
)

Track = Callable[[Iterable[Run], int], Iterable[Run]]  # shows the progress of that many runs


@dataclass(frozen=True)
class Entrant:
    """A drafter with its own decoder, or a decoder alone. Only in a race has it a label."""

    decoder: Decoder
    label: str | None = None

    @property
    def drafter(self) -> DraftNetwork | None:
        return self.decoder.drafter

    def labelled(self, text: str) -> str:
        return text if self.label is None else f"{self.label}: {text}"


@dataclass(frozen=True)
class Loops:
    config: BenchConfig
    entrants: list[Entrant]
    tokenizer: TokenizerWrapper
    cases: list[Workload]
    say: Say
    track: Track

    def side_by_side(self) -> Report:
        arms, drafters = self._arms()
        rows, runs, results = self._measure(arms, self.cases)
        dissections = list(map(self._dissection, self.entrants))
        tables = [speed_table(rows), *(table for each in dissections for table in each.tables)]
        if len(self.entrants) == 1:
            return Report(tables, results | dissections[0].results)

        winners = find_winners(rows, runs, drafters)
        results["winners"] = [*map(asdict, winners)]
        results["drafters"] = [
            {
                "label": entrant.label,
                "arms": [arm for arm, label in drafters.items() if label == entrant.label],
                **dissection.results,
            }
            for entrant, dissection in zip(self.entrants, dissections, strict=True)
        ]
        return Report(tables, results, tuple(winner_lines(rows, winners)))

    def in_crowds(self, sizes: Sequence[int], folder: Path) -> Report:
        """`folder` is the model's."""
        decoder = self.entrants[0].decoder
        ours = partial(our_batch_arm, decoder, self.tokenizer, exact=self.config.exact)
        arms = [ours(together=False), ours(together=True, drafts=False)]
        if launched():
            self.say("mlx-lm's and mlx-vlm's batches are left out: they need the whole model.")
        else:
            arms.insert(1, plain_batch_arm(decoder.model, self.tokenizer))
            try:
                arms.append(vlm_batch_arm(decoder, self.tokenizer, folder))
            except DFlashError as error:
                self.say(f"mlx-vlm's drafted batch is left out. {error}")
        arms.append(ours(together=True))
        crowds = [crowd for size in dict.fromkeys(sizes) for crowd in in_crowds(self.cases, size)]
        rows, _, results = self._measure(arms, crowds)
        return Report([crowd_table(rows)], results)

    def _measure(
        self, arms: list[Arm], cases: list[Workload]
    ) -> tuple[list[Row], list[Run], dict[str, Any]]:
        config = self.config
        samplings = [s for s in (GREEDY, SAMPLED) if s.name in (config.sampling or [s.name])]
        total = len(arms) * len(cases) * len(samplings) * config.repeats
        turn = config.turn or math.inf
        pending = measure(arms, cases, samplings, config.max_tokens, config.repeats, turn)
        runs = list(self.track(pending, total))
        rows = summarise(runs, [arm.name for arm in arms])
        return rows, runs, {"rows": [*map(asdict, rows)], "runs": [*map(asdict, runs)]}

    def _dissection(self, entrant: Entrant) -> Report:
        decoder, drafter = entrant.decoder, entrant.drafter
        if drafter is None:
            return Report([], {})
        if launched() or not is_dflash(drafter):
            need = "the whole model" if launched() else "a DFlash drafter"
            reason = f"The tables of phases and positions are left out: they need {need}."
            self.say(entrant.labelled(reason))
            return Report([], {})
        one_of_each = list({case.task: case for case in reversed(self.cases)}.values())
        size, tokens = max(self._block_sizes(entrant)[0], 2), self.config.max_tokens
        anatomy = dissect(decoder.model, drafter, self.tokenizer, one_of_each, size, tokens)
        growth = draft_seconds(decoder, size)
        tables = [phase_table(anatomy), growth_table(growth), position_table(anatomy)]
        for table in tables:
            table.columns[0].header = entrant.labelled(str(table.columns[0].header))
        return Report(tables, asdict(anatomy) | {"draft_seconds_by_context": growth})

    def _arms(self) -> tuple[list[Arm], dict[str, str]]:
        """The arms in the order of --loops, and by an arm's name the label of its drafter."""
        decoder = self.entrants[0].decoder
        model, usual = (
            decoder.model,
            ["plain", "walk", "auto", *([] if launched() else ["official"])],
        )
        arms, drafters = [], {}
        for loop in dict.fromkeys(self.config.loops or usual):
            if loop == "plain" and launched():  # mlx-lm's own loop needs the whole model
                arms.append(replace(our_arm(decoder, self.tokenizer, 1), name="undrafted"))
            elif loop == "plain":
                arms.append(plain_arm(model, self.tokenizer))
            elif loop == "copy":
                arms.append(
                    our_arm(new_decoder(model), self.tokenizer, "auto", "copy", self.config.exact)
                )
            elif loop == "official" and find_spec("dflash") is None:
                if self.config.loops:
                    raise DFlashError(_NO_OFFICIAL)
                if any(is_dflash(entrant.drafter) for entrant in self.entrants):
                    self.say(f"To time the official loop too: {_INSTALL_OFFICIAL}")
            else:
                for entrant in self.entrants:
                    for arm in self._own_arms(entrant, loop):
                        arms.append(replace(arm, name=entrant.labelled(arm.name)))
                        if entrant.label is not None:
                            drafters[arms[-1].name] = entrant.label
        return arms, drafters

    def _own_arms(self, entrant: Entrant, loop: str) -> list[Arm]:
        if loop == "official":
            return self._official_arms(entrant)
        ours = partial(our_arm, entrant.decoder, self.tokenizer, exact=self.config.exact)
        if loop == "auto":
            return [ours("auto")]
        proposal: ProposalKind = "tree" if loop == "tree" else "walk"
        return [ours(size, proposal) for size in self._block_sizes(entrant)]

    def _official_arms(self, entrant: Entrant) -> list[Arm]:
        """The installed package's arms. Without any, the drafter needs other loops to run in."""
        loops, reason = self.config.loops, "it runs only DFlash drafters"
        if is_dflash(entrant.drafter):
            sizes = self._block_sizes(entrant)
            arms = [official_arm(entrant.decoder, self.tokenizer, size) for size in sizes]
            if any(arms):
                return [arm for arm in arms if arm]
            if entrant.label is None:
                if loops:
                    raise DFlashError(_NO_OFFICIAL)
                return []
            reason = "it cannot run this drafter and block size"
        if loops and not {"walk", "tree", "auto"} & set(loops):
            problem = f"The official loop is this drafter's only one, and {reason}."
            raise DFlashError(entrant.labelled(f"{problem} Add walk, tree or auto to --loops."))
        self.say(entrant.labelled(f"The official loop is left out: {reason}."))
        return []

    def _block_sizes(self, entrant: Entrant) -> list[int]:
        own = [] if entrant.drafter is None else [entrant.drafter.config.block_size]
        return list(dict.fromkeys(self.config.block_size or own))
