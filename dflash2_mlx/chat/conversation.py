"""A chat whose turns reuse the target's and the drafter's caches."""

from collections.abc import Callable, Generator
from contextlib import closing

from ..decoding.prefix import Prefix, SavedPoint
from ..decoding.responses import GenerationResponse, Progress, responses
from ..decoding.sequence import Sequence
from ..decoding.settings import Settings
from .template import ChatTemplate, opening_messages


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
        self._new_prefix = new_prefix
        self._settings = settings
        self._context_limit = context_limit
        self._prefix = new_prefix()
        self._saved: SavedPoint | None = None

    def reply(
        self, text: str, progress: Progress | None = None
    ) -> Generator[GenerationResponse, None, None]:
        """A reply that is stopped early stays in the history, as far as it got.

        If it had not begun, `text` is forgotten too.
        """
        messages = [*self.messages, {"role": "user", "content": text}]
        rendered = self._template.render(messages)
        prompt = self._template.encode(rendered)
        settings = self._settings.within(self._context_limit, len(prompt))
        self._rewind_to(prompt)
        # The next turn may render this reply differently, and recurrent state cannot be cut
        # back. So save the point before the reply's opening.
        closed = self._template.encode(self._template.render(messages, open_reply=False))
        sequence = Sequence(self._prefix, prompt, settings, min(len(closed), len(prompt) - 1))

        pieces = []
        try:
            with closing(responses(sequence, self._template.tokenizer, progress)) as each:
                for response in each:
                    pieces.append(response.text)
                    yield response
        finally:
            if pieces:
                self._saved = sequence.saved or self._saved
                self.messages = [*messages, self._template.reply_message(rendered, "".join(pieces))]

    def _rewind_to(self, prompt: list[int]) -> None:
        """Leaves the longest prefix at hand that `prompt` extends."""
        read, usable = self._prefix.tokens, prompt[:-1]
        if usable[: len(read)] == read:
            return
        if self._saved and usable[: self._saved.length] == read[: self._saved.length]:
            self._prefix.restore(self._saved)
        else:
            self._prefix, self._saved = self._new_prefix(), None
