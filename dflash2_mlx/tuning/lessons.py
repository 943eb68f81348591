"""A line of the user's data as the target reads it, and the target's work that makes examples."""

from collections.abc import Generator, Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any

import mlx.core as mx
import numpy as np

from ..chat.template import ChatTemplate
from ..decoding.decoder import Decoder
from ..decoding.prefix import Prefix
from ..decoding.prompt import Prompt, encode_raw
from ..decoding.sequence import Batch, Sequence
from ..decoding.settings import Settings
from ..errors import DFlashError
from ..overlap import common_length
from ..target.block import Rows
from ..target.options import CacheOptions
from .data import Line, blaming
from .examples import MOST_ANCHORS, Example, Recorder

MOST_TOKENS = 32_768  # that are read of one line
# A further reply starts only while the others' caches are smaller: about 8 of Qwen3.8's.
_MOST_BYTES = 1.5e9
_ROWS_WITH_LOGITS = 128
# A line that is held back is read twice, so it is asked an early question if a late one is long.
_LONG_QUESTION, _OPENING_OF_A_TEXT = 4096, 256


class Lesson:
    def __init__(self, line: Line, template: ChatTemplate, most_tokens: int) -> None:
        """Refuses what the template does. Of a longer line, the first `most_tokens` count."""
        self._line, self._template, self._most_tokens = line, template, most_tokens
        with blaming(line.place):
            whole = self._whole()
        self.tokens = whole[:most_tokens]
        is_answered = not line.messages or line.messages[-1]["role"] == "assistant"
        self.needs_reply = not is_answered and len(whole) <= most_tokens

    @property
    def written(self) -> list[range]:
        """The stretches of its tokens that stand for the model's own: a text, or each reply."""
        if not self._line.messages:
            return [range(len(self.tokens))]
        ends, tokens = self._template.tokenizer.eos_token_ids, self.tokens
        starts = [common_length(question, tokens) for question in self._questions]
        return [
            range(start, next((at for at in range(start, limit) if tokens[at] in ends), limit))
            for start, limit in zip(starts, [*starts[1:], len(tokens)], strict=False)
        ]

    @property
    def question(self) -> list[int]:
        """A prompt from it, for measuring real cycles."""
        questions = [*self._questions, *([self.tokens] if self.needs_reply else [])]
        if not questions:
            return self.tokens[: min(_OPENING_OF_A_TEXT, 1 + len(self.tokens) // 2)]
        return max(
            (own for own in questions if len(own) <= _LONG_QUESTION), key=len, default=questions[0]
        )

    @cached_property
    def _questions(self) -> list[list[int]]:
        """The prompt for each of its replies."""
        messages = list(self._line.messages)
        replies = [at for at, each in enumerate(messages) if at and each["role"] == "assistant"]
        asked = (
            self._rendered(messages[:at])
            for at in replies
            if messages[at - 1]["role"] != "assistant"
        )
        with blaming(self._line.place):
            return list(takewhile(lambda tokens: len(tokens) <= self._most_tokens, asked))

    def _whole(self) -> list[int]:
        tokenizer, messages = self._template.tokenizer, list(self._line.messages)
        if not messages:
            return encode_raw(tokenizer, self._line.text)
        if not tokenizer.has_chat_template:
            raise DFlashError('The model has no chat template, so it can learn only from "text".')
        # A template writes a call in full only when its result follows.
        calls = (messages[-1]["role"] == "assistant" and messages[-1].get("tool_calls")) or []
        results = [
            {"role": "tool", "tool_call_id": call.get("id"), "content": ""} for call in calls
        ]
        return self._rendered(messages + results)

    def _rendered(self, messages: list[dict[str, Any]]) -> list[int]:
        return self._template.prompt(messages, self._line.tools).tokens


class Teacher:
    """Runs the target. Its generators yield after each pass, with an example if one is ready."""

    def __init__(
        self, decoder: Decoder, recorder: Recorder, settings: Settings, width: int
    ) -> None:
        """It writes up to `width` replies at once."""
        self._decoder, self._recorder, self._settings = decoder, recorder, settings
        self._width = width
        self.tokens = self.cycles = 0  # of the replies so far, without each one's first token

    def teach(self, lessons: Iterable[Lesson]) -> Iterator[Example | None]:
        """Follows what is written in the lessons, and replies to those that end in a question."""
        return self._run((each.tokens, each.written, each.needs_reply) for each in lessons)

    def answer(self, questions: Iterable[list[int]]) -> Iterator[Example | None]:
        return self._run((tokens, [], True) for tokens in questions)

    def _run(self, work: Iterable[tuple[list[int], list[range], bool]]) -> Iterator[Example | None]:
        decoder, batch = self._decoder, list[Sequence]()
        for tokens, written, needs_reply in work:
            prefix = decoder.new_prefix(CacheOptions())
            for stretch in written:
                yield from self._follow(
                    prefix, tokens, stretch.start, min(stretch.stop, len(tokens) - 1)
                )
            if needs_reply:
                batch.append(sequence := decoder.start(prefix, Prompt(tokens), self._settings))
                while sequence.is_reading:
                    decoder.read(sequence)
                    yield None
                self._recorder.start(prefix)
            while len(batch) == self._width or sum(s.prefix.nbytes for s in batch) > _MOST_BYTES:
                batch = yield from self._cycle(batch)
        while batch:
            batch = yield from self._cycle(batch)

    def _cycle(self, batch: Batch) -> Generator[Example | None, None, Batch]:
        """Gives those that go on."""
        # Nothing is left running, as a step of training may come next.
        self._decoder.step(batch, look_ahead=False)
        yield None
        for sequence in batch:
            if sequence.error:
                raise sequence.error
            if sequence.finish_reason:
                self.tokens += sequence.generated - 1
                self.cycles += sequence.cycles
                yield self._recorder.take_reply(sequence)
        return [sequence for sequence in batch if not sequence.finish_reason]

    def _follow(
        self, prefix: Prefix, tokens: list[int], start: int, stop: int
    ) -> Iterator[Example | None]:
        """Reads up to `stop`, and from `start` on notes what the target would have written.

        The text itself may be another model's, or a person's.
        """
        target = prefix.target
        target.reserve(prefix.cache, len(tokens))
        while (done := len(prefix.tokens)) < start:
            limits = self._settings.chunk_after(done)
            chunk = tokens[done : min(done + limits.rows, start)]
            features = target.read(prefix.cache, mx.array(chunk), None, limits)
            prefix.extend(chunk, features, upcoming=start - done - len(chunk))
            yield None
        while (first := len(prefix.tokens)) < stop:
            self._recorder.start(prefix)
            picks: list[int] = []
            end = min(stop, first + MOST_ANCHORS)
            while chunk := tokens[len(prefix.tokens) : end][:_ROWS_WITH_LOGITS]:
                (verified,) = target.verify([Rows(prefix.cache, mx.array(chunk))])
                picks += np.array(verified.logits.argmax(-1)).tolist()
                target.keep({prefix.cache: range(len(chunk))})
                prefix.extend(chunk, verified.features)
                yield None
            yield self._recorder.take(prefix, first, picks)
