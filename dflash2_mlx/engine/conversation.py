"""A chat in the terminal, whose turns reuse the caches as the server's requests do."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

from ..chat.events import Event, Reasoning, Text, assistant_message
from ..chat.images import SentImage
from ..chat.messages import Message
from ..chat.reading.format import ReplyReader, reply_format
from ..chat.reasoning import ReasoningRules
from ..chat.template import ChatTemplate, opening_messages
from ..decoding.decoder import Decoder
from ..decoding.settings import ChunkPlan, Settings
from ..decoding.stream import GenerationResponse, Progress, responses
from ..target.options import CacheOptions
from .prefix_cache import PrefixCache


class Transcript:
    """One reply as a person reads it in a terminal, and as a message for the history."""

    def __init__(self, reader: ReplyReader) -> None:
        self._reader = reader
        self._events: list[Event] = []
        self._is_reasoning = self._has_ended = False

    def add(self, token: int, finish_reason: str | None) -> str:
        """Takes the next token, and gives the text to show for it."""
        events = [] if finish_reason == "stop" else self._reader.feed(token)
        if finish_reason:
            self._has_ended = True
            events += self._reader.finish(cut_off=finish_reason == "length")
        self._events += events
        shown = "".join(
            self._tag(isinstance(event, Reasoning)) + event.text
            for event in events
            if isinstance(event, Reasoning | Text)
        )
        return shown + self._tag(False) if finish_reason else shown

    def message(self) -> Message:
        """The reply as a message. One that was stopped early is ended first."""
        held = [] if self._has_ended else self._reader.finish(cut_off=True)
        return assistant_message([*self._events, *held])

    def _tag(self, is_reasoning: bool) -> str:
        if is_reasoning == self._is_reasoning:
            return ""
        self._is_reasoning = is_reasoning
        return "<think>\n" if is_reasoning else "\n</think>\n\n"


class Conversation:
    def __init__(
        self,
        decoder: Decoder,
        template: ChatTemplate,
        settings: Settings,
        cache_options: CacheOptions,
        context_limit: int | None = None,
        system_prompt: str | None = None,
        reasoning: ReasoningRules | None = None,
        images: Sequence[SentImage] = (),
        chunk_plan: Callable[[int], ChunkPlan] | None = None,
    ) -> None:
        """`images` go with the first message. `chunk_plan` takes a prompt's length."""
        self._images, self._chunk_plan = images, chunk_plan
        self._reasoning = reasoning or ReasoningRules()
        self.messages = opening_messages(system_prompt)
        self._decoder, self._template = decoder, template
        self._format = reply_format(template.tokenizer)
        self._settings = decoder.granted(settings, cache_options)
        self._context_limit = context_limit
        self._cache = PrefixCache(
            lambda: decoder.new_prefix(cache_options, only_for=settings), most_entries=1
        )

    def reply(
        self, text: str, progress: Progress | None = None
    ) -> Generator[GenerationResponse, None, None]:
        """Answers `text`. What it yields is for a person to read, with any model's reasoning
        between think tags.

        A reply that is stopped early stays in the history, as far as it got. If it had not begun,
        `text` is forgotten too.
        """
        content = [*self._images, text] if self._images else text
        messages = [*self.messages, {"role": "user", "content": content}]
        prompt = self._template.prompt(messages).cut_for(self._settings)
        tokenizer = self._template.tokenizer
        settings = self._settings.within(self._context_limit, len(prompt.tokens))
        settings = self._reasoning.applied_to(settings, self._format, prompt.text)
        if self._chunk_plan:
            settings = replace(settings, chunk_plan=self._chunk_plan(len(prompt.tokens)))
        entry = self._cache.take(self._cache.find(prompt.key, in_use=[]))
        sequence = entry.start(self._decoder, prompt, settings, fork=None, saves_inside_turns=False)
        transcript = Transcript(self._format.reader(prompt.text))

        has_begun = False
        try:
            with closing(responses(self._decoder, sequence, tokenizer, progress)) as each:
                for response in each:
                    has_begun = True
                    response.text = transcript.add(response.token, response.finish_reason)
                    yield response
        finally:
            if has_begun:
                self.messages = [*messages, transcript.message()]
                self._images = ()
            entry.add(sequence.saved)
            self._cache.give_back(entry)
            while entry.has_spare_point:  # a chat never goes back to an earlier turn
                entry.drop_point()
            self._cache.shrink(sys.maxsize)
            self._decoder.save_costs()
