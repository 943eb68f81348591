"""Tuning inside a server: on its own recent replies, in short steps while it is idle."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, Protocol

import mlx.nn as nn
import numpy as np

from ..decoding.sequence import Sequence
from ..drafter.formats.adapter import Adapter
from ..drafter.model import Drafter
from ..errors import DFlashError
from ..loading.tuned import remove_stored
from ..system.memory import trim_buffer_cache, weight_bytes
from .examples import Example
from .shelf import Shelf, Shelved
from .student import Student
from .tunable import Steps, Tunable

_log = logging.getLogger("dflash2_mlx")
_HOLD_BACK_ONE_IN, _MOST_HELD_BACK = 4, 8
# A judgement waits for this many new replies among those, and a busy shelf for this many steps.
_JUDGE_AFTER_REPLIES, _JUDGE_AFTER_STEPS = 4, 200
_BLOCKS_JUDGED = 128  # of each reply
# Chance alone moves a judgement by about a hundredth.
_MARGIN, _LOST_BELOW = 1.02, 0.99
_PASSES = 3
# There is no last step towards which the rate could fall, so it is lower throughout.
_PACE = 0.5


class Learning(NamedTuple):
    """How a server's learning stands."""

    gain: float  # the drafter's tokens a cycle over the stock one's, on replies it has not learned
    replies: int = 0  # that it has taken in
    steps: int = 0
    held_bytes: int = 0
    has_stopped: bool = False  # after an error


class Consent(Protocol):
    @property
    def may_be_written(self) -> bool:
        """Whether a reply may reach the disk, as what is learned from it does."""


class _Reply(NamedTuple):
    shelved: Shelved
    nbytes: int
    consent: Consent


def bytes_for_learning(drafter: nn.Module, budget: int) -> int:
    """The replies, and two more drafters: the stock one and a candidate. That leaves room for the
    optimizer, as they share some weights. A step borrows the memory of a pass."""
    return budget + 2 * weight_bytes(drafter)


class Learner:
    """All its methods are for the thread that runs the model. Any thread may read `status`."""

    def __init__(self, tunable: Tunable, budget: int) -> None:
        """`budget` is in bytes, for the replies' contexts."""
        self._tunable, self._budget = tunable, budget
        self.status = Learning(tunable.drafter.tuning.gain if tunable.drafter.tuning else 1.0)
        self._first = tunable.drafter.tuning
        self._to_learn: deque[_Reply] = deque()
        self._held_back: deque[_Reply] = deque()
        self._unjudged = 0  # of those
        self._shelf = Shelf()
        self._work = self._learning()

    @property
    def most_bytes(self) -> int:
        return bytes_for_learning(self._tunable.drafter, self._budget)

    def watch(self, sequence: Sequence) -> None:
        """Call it before a reply's first cycle."""
        self._tunable.recorder.start(sequence.prefix)

    def take(self, sequence: Sequence, consent: Consent) -> None:
        """Takes in a reply that has ended. It is let go as soon as the consent ends."""
        recorder = self._tunable.recorder
        if self.status.has_stopped or not consent.may_be_written:
            recorder.stop(sequence.prefix)
        elif example := recorder.take_reply(sequence):
            self._shelve(example, consent)

    def step(self) -> None:
        """Does a short piece of work, if there is any."""
        self._let_go()
        try:
            next(self._work, None)
        except Exception as error:  # serving matters more
            _log.error(
                "Learning has stopped: %s", error, exc_info=not isinstance(error, DFlashError)
            )
            self._budget, self.status = 0, self.status._replace(has_stopped=True)
            self._let_go()
        trim_buffer_cache()

    def _shelve(self, example: Example, consent: Consent) -> None:
        # A retry repeats a reply, which must not be both learned and judged by.
        for known in (*self._to_learn, *self._held_back):
            if np.array_equal(known.shelved.fetch().tokens, example.tokens):
                return
        reply = _Reply(Shelved(lambda: example, len(example.tokens)), example.nbytes, consent)
        self.status = self.status._replace(replies=self.status.replies + 1)
        if self.status.replies % _HOLD_BACK_ONE_IN:
            self._to_learn.append(reply)
        else:
            self._held_back.append(reply)
            self._unjudged += 1
        self._let_go()

    def _let_go(self) -> None:
        """Of the replies whose consent has ended, and then of the oldest. Those that are held back
        get up to half the budget, and are learned after all when newer ones come."""
        self._to_learn, self._held_back = (
            deque(reply for reply in replies if reply.consent.may_be_written)
            for replies in (self._to_learn, self._held_back)
        )
        while len(self._held_back) > _MOST_HELD_BACK or _bytes(self._held_back) > self._budget / 2:
            self._to_learn.append(self._held_back.popleft())
        while _bytes(self._to_learn) + _bytes(self._held_back) > self._budget:
            self._to_learn.popleft()
        self._shelf.items = [reply.shelved for reply in self._to_learn]
        held = _bytes(self._to_learn) + _bytes(self._held_back)
        self.status = self.status._replace(held_bytes=held)

    def _learning(self) -> Iterator[None]:
        while not self._to_learn:
            yield
        tunable, judged_at = self._tunable, 0
        stock = yield from tunable.with_adapter(None)
        student = Student(stock, tunable.proposer, tunable.factors)
        while True:
            has_caught_up = self._shelf.passes >= _PASSES
            is_overdue = student.steps - judged_at >= _JUDGE_AFTER_STEPS
            is_due = self._unjudged >= _JUDGE_AFTER_REPLIES and (has_caught_up or is_overdue)
            if is_due and self._held_back:
                self._unjudged, judged_at = 0, student.steps
                yield from self._judge(student, stock)
            elif not has_caught_up:
                self._shelf.teach(student, _PACE)
                self.status = self.status._replace(steps=student.steps)
            yield

    def _judge(self, student: Student, stock: Drafter) -> Steps[None]:
        """Leaves the best of three serving: the stock drafter, the present one, or the student."""
        tunable, replies = self._tunable, [reply.shelved for reply in self._held_back]

        def walk_length(drafter: Drafter) -> Steps[float]:
            lengths: list[float] = []
            for reply in replies:
                for some in student.accepted(drafter, reply.fetch(), _BLOCKS_JUDGED):
                    lengths += some
                    yield
            return fmean(lengths)

        baseline, gain = (yield from walk_length(stock)), 1.0
        if tunable.drafter.tuning:
            gain = (yield from walk_length(tunable.drafter)) / baseline
        if gain < _LOST_BELOW:
            self._go_back(stock, gain)
            gain = 1.0
        self.status = self.status._replace(gain=gain)

        bar = _MARGIN * max(gain, 1) * baseline
        if (yield from walk_length(student.drafter)) > bar:
            # Judged once more as it would serve: merged, and quantized like the present one.
            adapter = tunable.adapter(student.factors, "learn")
            candidate = yield from tunable.with_adapter(adapter)
            if (length := (yield from walk_length(candidate))) > bar:
                self._promote(candidate, replace(adapter, gain=length / baseline))

    def _promote(self, candidate: Drafter, adapter: Adapter) -> None:
        candidate.tuning = adapter
        self._tunable.swap_in(candidate)
        self.status = self.status._replace(gain=adapter.gain)
        _log.info(
            "The drafter has learned from %d replies: it gives %.2f times the stock one's tokens a "
            "cycle on others.",
            *(self.status.replies, adapter.gain),
        )
        stored = self._stored()
        if stored and stored.made_by == "tune" and not stored.is_same_as(self._first):
            _log.warning(
                "What it has learned will not outlast this run, as it was never compared with the "
                "tuning that `dflash2 tune` has stored. A start with that one goes on from it."
            )
            return
        try:
            adapter.write(self._tunable.pair.folder)
        except DFlashError as error:
            _log.warning("What it has learned will not outlast this run. %s", error)

    def _go_back(self, stock: Drafter, gain: float) -> None:
        loser = self._tunable.drafter.tuning
        self._tunable.swap_in(stock)
        _log.info(
            "The stock drafter is back: the tuned one gave %.2f times its tokens a cycle.", gain
        )
        # What `dflash2 tune` made is the user's to remove.
        if (stored := self._stored()) and stored.made_by == "learn" and stored.is_same_as(loser):
            with suppress(OSError):
                remove_stored(self._tunable.pair.folder)

    def _stored(self) -> Adapter | None:
        """Not always the one that serves: that may be from a folder, or older."""
        with suppress(DFlashError):
            return Adapter.read(self._tunable.pair.folder)
        return None


def _bytes(replies: deque[_Reply]) -> int:
    return sum(reply.nbytes for reply in replies)
