"""A chat whose turns reuse the target's and the drafter's caches."""

from collections.abc import Callable, Generator
from contextlib import closing

from ..decoding.prefix import Prefix, SavedPoint
from ..decoding.responses import GenerationResponse, Progress, responses
from ..decoding.sequence import Sequence
from ..decoding.settings import Settings
from .reading.format import reply_format
from .template import ChatTemplate, opening_messages
from .transcript import Transcript


class Conversation:
    def __init__(
        self,
        template: ChatTemplate,
        new_prefix: Callable[[], Prefix],
        settings: Settings,
        context_limit: int | None = None,
        system_prompt: str | None = None,
    ) -> None:
        self.messages = opening_messages(system_prompt)
        self._template = template
        self._format = reply_format(template.tokenizer)
        self._new_prefix = new_prefix
        self._settings = settings
        self._context_limit = context_limit
        self._prefix = new_prefix()
        self._saved: SavedPoint | None = None

    def reply(
        self, text: str, progress: Progress | None = None
    ) -> Generator[GenerationResponse, None, None]:
        """Each text is for a person to read: any model's reasoning stands between think tags.

        A reply that is stopped early stays in the history, as far as it got. If it had not begun,
        `text` is forgotten too.
        """
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = self._template.prompt(messages)
        settings = self._settings.within(self._context_limit, len(prompt.tokens))
        self._rewind_to(prompt.tokens)
        sequence = Sequence(self._prefix, prompt.tokens, settings, prompt.save_points[-1:])
        transcript = Transcript(self._format.reader(prompt.text))

        has_begun = False
        try:
            with closing(responses(sequence, self._template.tokenizer, progress)) as each:
                for response in each:
                    has_begun = True
                    response.text = transcript.add(response.token, response.finish_reason)
                    yield response
        finally:
            if has_begun:
                self._saved = sequence.saved[-1] if sequence.saved else self._saved
                self.messages = [*messages, transcript.message()]

    def _rewind_to(self, prompt: list[int]) -> None:
        """Leaves the longest prefix at hand that `prompt` extends."""
        read, usable = self._prefix.tokens, prompt[:-1]
        if usable[: len(read)] == read:
            return
        if self._saved and usable[: self._saved.length] == read[: self._saved.length]:
            self._prefix.restore(self._saved)
        else:
            self._prefix, self._saved = self._new_prefix(), None
