"""One run of tuning: measure, gather examples and learn them by turns, and measure again."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from ..decoding.decoder import Decoder
from ..decoding.settings import MAX_TREE_ROWS
from ..drafter.formats.adapter import Adapter, Factors
from ..drafter.model import Drafter
from ..errors import DFlashError, warn
from ..loaded import LoadedModel
from ..proposers.dflash import DFlashProposer
from .data import Line
from .examples import DiskFullError, Example, Recorder
from .lessons import MOST_TOKENS, Lesson, Teacher
from .shelf import Shelf, Shelved
from .student import Student
from .tunable import Tunable, finished

_MOST_HELD_BACK, _HOLD_BACK_ONE_IN = 24, 5
# Shares of the time: after them, no further question is measured, and no further line is begun.
_MEASURING_ENDS, _GATHERING_ENDS = 0.05, 0.6
_MEASURED_TOKENS, _MEASURED_AT_ONCE, _GATHERED_AT_ONCE = 128, 8, 16
# New text teaches more than old. So the shelf is studied this often while there is more to gather.
_PASSES_WHILE_GATHERING, _MOST_PASSES = 2, 8
_SECOND_MEASURING = 1.2  # the time that is left for it, over the first one's
_CHECKS = 5  # of which factors are the best so far


Stage = Literal["Measuring", "Learning", "Measuring again"]


class Standing(NamedTuple):
    stage: Stage
    share: float  # of the time, which has been used
    tokens: int  # that there are to learn from
    steps: int


@dataclass(frozen=True)
class Outcome:
    before: float  # tokens a cycle, on the replies that were held back
    after: float
    replies: int
    tokens: int  # that were learned from
    steps: int
    adapter: Adapter | None  # None unless it wins


class Run:
    def __init__(
        self,
        model: LoadedModel,
        lines: list[Line],
        folder: Path,
        report: Callable[[Standing], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Refuses a drafter or a line that cannot be used. Examples are kept in `folder`."""
        self.tunable, self._decoder = Tunable(model), model.decoder
        self._folder, self._report, self._clock = folder, report, clock
        settings, template = model.settings(), model.template()
        room = (model.files.context_limit or math.inf) - settings.max_tokens
        if room < 2:
            raise DFlashError("--max-tokens leaves no room in the model's context. Lower it.")
        lessons = [Lesson(line, template, int(min(room, MOST_TOKENS))) for line in lines]
        longest = max(len(lesson.tokens) for lesson in lessons) + settings.max_tokens
        # Its seed only makes two measurements alike, which is not worth the price of exact replies.
        self._settings = replace(settings, chunk_plan=model.chunk_plan(longest), exact=False)
        held_back = min(_MOST_HELD_BACK, len(lessons) // _HOLD_BACK_ONE_IN)
        self._questions = [lesson.question for lesson in lessons[:held_back]]
        self._lessons = lessons[held_back:]
        self._shelf, self._steps, self._files = Shelf(), 0, count()
        self._began, self._seconds = 0.0, math.inf
        self._is_stopped = False

    @property
    def has_learned(self) -> bool:
        return self._steps > 0

    def stop(self) -> None:
        """Ends the learning after the current step. What is best so far is still measured."""
        self._is_stopped = True

    def go(self, seconds: float) -> Outcome:
        self._began, self._seconds = self._clock(), seconds
        tunable, asked = self.tunable, list[list[int]]()

        def while_there_is_time() -> Iterator[list[int]]:
            for question in self._questions:
                if not asked or self._share < _MEASURING_ENDS:
                    asked.append(question)
                    yield question

        held_back: list[Shelved] = []
        before = self._measure(
            "Measuring",
            tunable.drafter,
            while_there_is_time(),
            lambda reply: held_back.append(self._filed(reply)),
        )
        factors = self._learn(held_back, ends=1 - _SECOND_MEASURING * self._share)
        candidate = finished(tunable.with_adapter(adapter := tunable.adapter(factors, "tune")))
        after = self._measure("Measuring again", candidate, asked)

        earlier_gain = tunable.drafter.tuning.gain if tunable.drafter.tuning else 1
        winner = replace(adapter, gain=earlier_gain * after / before) if after > before else None
        return Outcome(before, after, len(asked), self._shelf.tokens, self._steps, winner)

    def _measure(
        self,
        stage: Stage,
        drafter: Drafter,
        questions: Iterable[list[int]],
        keep: Callable[[Example], None] = lambda _: None,
    ) -> float:
        """Tokens a cycle, with trees and copies in the drafter's own block."""
        # A decoder of its own, so that neither drafter profits from what a planner has learned.
        decoder = Decoder(self._decoder.model, drafter, target=self._decoder.target)
        assert isinstance(decoder.proposer, DFlashProposer)
        rows = min(drafter.config.block_size, MAX_TREE_ROWS)
        tokens = min(self._settings.max_tokens, _MEASURED_TOKENS)
        settings = replace(self._settings, block_size=rows, proposal="auto", max_tokens=tokens)
        teacher = Teacher(decoder, Recorder(decoder.proposer), settings, _MEASURED_AT_ONCE)
        has_reply = False
        for example in teacher.answer(questions):
            if example:
                keep(example)
                has_reply = True
            self._tell(stage)
        if not has_reply:
            raise DFlashError(
                "The model's replies to this data are too short to draft. Give other."
            )
        return teacher.tokens / teacher.cycles

    def _learn(self, held_back: list[Shelved], ends: float) -> Factors:
        """Gathers and learns until that share of the time, and gives the best factors."""
        tunable, shelf, began = self.tunable, self._shelf, self._share
        student = Student(finished(tunable.with_adapter(None)), tunable.proposer, tunable.factors)
        teacher = Teacher(self._decoder, tunable.recorder, self._settings, _GATHERED_AT_ONCE)
        gathering = teacher.teach(takewhile(lambda _: self._share < _GATHERING_ENDS, self._lessons))
        is_gathering, checked = True, list[tuple[float, Factors]]()

        def check() -> None:
            walks = (student.accepted(student.drafter, each.fetch()) for each in held_back)
            checked.append((fmean(chain(*chain(*walks))), student.factors))

        def progress() -> float:
            by_time = (self._share - began) / (ends - began) if ends > began else 1
            return by_time if is_gathering else max(by_time, shelf.passes / _MOST_PASSES)

        while not self._is_stopped and (done := progress()) < 1:
            if is_gathering and shelf.passes >= _PASSES_WHILE_GATHERING:
                is_gathering = self._gather(gathering)
            else:
                shelf.teach(student, pace=min(1, 2 * (1 - done)))
                self._steps = student.steps
                if done * _CHECKS >= len(checked) + 1:
                    check()
            self._tell("Learning")
        if not self.has_learned and any(item.passes for item in shelf.items):
            raise DFlashError("Every step of training overflowed. Try --dtype bfloat16.")
        if not self.has_learned and self._share < _GATHERING_ENDS:
            raise DFlashError("The data has no reply or text long enough to learn from. Give more.")
        if not self.has_learned:
            raise DFlashError("The time was over before anything was learned. Raise --minutes.")
        check()
        return max(reversed(checked), key=lambda each: each[0])[1]

    def _gather(self, gathering: Iterator[Example | None]) -> bool:
        """One pass of the target. Says whether more may follow."""
        try:
            if example := next(gathering):
                self._shelf.items.append(self._filed(example))
        except StopIteration:
            return False
        except DiskFullError as error:
            if not self._shelf.items:
                raise
            warn(f"No more text is gathered, and the run goes on with what it has. {error}")
            return False
        return True

    def _filed(self, example: Example) -> Shelved:
        """A large model's examples would not all fit in memory."""
        example.write(path := self._folder / f"{next(self._files)}.safetensors")
        return Shelved(partial(Example.read, path), len(example.tokens))

    @property
    def _share(self) -> float:
        return (self._clock() - self._began) / self._seconds

    def _tell(self, stage: Stage) -> None:
        self._report(Standing(stage, min(self._share, 1), self._shelf.tokens, self._steps))
