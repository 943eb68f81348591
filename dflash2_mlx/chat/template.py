"""Messages to a prompt, through the model's chat template."""

import inspect
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import PreTrainedTokenizerBase

from ..checks import check_utf8
from ..decoding.prompt import Prompt
from ..errors import DFlashError
from ..images.layout import PlacedImage
from ..images.reader import ImageReader
from .calls import plain_tools
from .effort import EFFORT_VARIABLES, EffortControls
from .fitting import fitted, fitted_tools
from .images import LEFT_OUT_LINE, ConversationImages
from .length import check_text
from .markers import Markers
from .messages import Message, plain_messages
from .save_points import save_points
from .traits import QUESTION, Traits
from .unread import Unread

# Variables travel as keyword arguments, beside these. One of them takes a template to run.
_NOT_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    "conversations",
    "messages",
}
# Whoever starts the command may give the others, such as `tools`, as mlx-lm allows.
_SET_BY_US = frozenset({"add_generation_prompt", "continue_final_message", "tokenize"})
_NO_PLACE_FOR_IMAGES = "The chat template has no place for images. Use the model's own template."


@dataclass(frozen=True, kw_only=True)
class ChatPrompt(Prompt):
    """A conversation as the model reads it.

    Its save points lie after the system turn, and before the reply's opening.
    """

    text: str  # with the markers in its messages escaped
    continues_answer: bool = False  # it ends inside an answer that the client began
    left_out: tuple[str, ...] = ()  # for the log: each image that became a line of text, and why
    unread: tuple[str, ...] = ()  # and what became of each other kind of part that is not text


@dataclass(frozen=True)
class ChatTemplate:
    """A model's chat template, with our own variables for it.

    mlx-lm adds `enable_thinking` where it is not given: true if the model has think tokens.
    """

    tokenizer: TokenizerWrapper
    variables: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking
    max_context: int | None = None  # a text far beyond it is refused before it is tokenized
    images: ImageReader = field(default_factory=ImageReader)

    def prompt(
        self,
        messages: list[dict],
        tools: list[dict] | None = None,
        *,
        reasoning_effort: str | None = None,
        variables: dict[str, Any] | None = None,
        continues: bool = True,
        opens_reply: bool = True,
        most_tokens: int | None = None,
        check_wanted: Callable[[], None] = lambda: None,
    ) -> ChatPrompt:
        """The prompt for messages in OpenAI's shape.

        `variables` beat the effort, which beats our own. A last message of the assistant's is
        continued, or without `continues` followed by a new one, which only `opens_reply` begins.
        `most_tokens` stands in for `max_context` in refusals. `check_wanted` may raise to stop
        before an image is decoded.
        """
        options = self._options(tools, reasoning_effort, variables or {})
        start, end = self.tokenizer.think_start, self.tokenizer.think_end
        images, unread = ConversationImages(self.images, self.image_fault, check_wanted), Unread()
        history = plain_messages(messages, (start, end) if start else None, images, unread)
        if "tool_calls" in history[-1] and (opens_reply or continues):
            raise DFlashError("The last message has tool calls. Send their results after it.")
        is_begun = continues and history[-1]["role"] == "assistant"
        continued = is_begun and self._field_to_continue(history[-1])
        if is_begun and not continued:
            history = history[:-1] or [{"role": "user", "content": ""}]
        encode = partial(self.encode, most_tokens=most_tokens)

        def rendered() -> tuple[list[Message], str, list[int]]:
            """The history with the images that are kept so far, its text and its tokens."""
            lined = list(map(images.with_lines, history))
            written = self._written(lined, images)
            if continued:  # a client that begins the reply may write its markers
                written[-1] = fitted(lined, self._traits)[-1]
            text = self._apply(
                written,
                add_generation_prompt=opens_reply and not continued,
                continue_final_message=continued,
                **options,
            )
            return lined, text, encode(text)

        images.read()
        history, text, tokens = rendered()
        if not tokens:
            raise DFlashError("The conversation gives an empty prompt. Send some text.")
        if self.max_context and images.in_order(history):
            line = len(encode(f"\n{LEFT_OUT_LINE}\n"))
            if images.make_room(len(tokens), line, self.max_context):
                history, text, tokens = rendered()
            images.check_room(most_tokens or self.max_context)

        def closed(some: list[Message]) -> str:
            return self._try(self._written(some, images), **options)

        points = save_points(history[:-1] if continued else history, text, tokens, closed, encode)
        placed: tuple[PlacedImage, ...] = ()
        if shown := images.in_order(history):
            points = self.images.lengths_once_placed(points, tokens, shown)
            tokens, placed = self.images.placed(tokens, shown)
        return ChatPrompt(
            tokens,
            points,
            placed,
            text=text,
            continues_answer=continued is True,
            left_out=images.left_out,
            unread=unread.notes,
        )

    @property
    def image_fault(self) -> str | None:
        """Why a conversation can have no images, with the remedy."""
        return self.images.fault or (None if self._writes_images else _NO_PLACE_FOR_IMAGES)

    def encode(self, text: str, most_tokens: int | None = None) -> list[int]:
        check_utf8("The conversation", text)
        check_text(self.tokenizer, text, most_tokens or self.max_context)
        return self._markers.encode(text)

    @cached_property
    def effort(self) -> EffortControls:
        return EffortControls.of(self._probe)

    @property
    def default_effort(self) -> str | None:
        """The effort of a request that names none; None if the template has no such level."""

        def text(effort: str | None) -> str:
            return self._probe([QUESTION], **self._options(None, effort, {}))

        return next((level for level in self.effort.distinct if text(level) == text(None)), None)

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self.tokenizer)

    @cached_property
    def _traits(self) -> Traits:
        return Traits.of(self._probe)

    @cached_property
    def _writes_images(self) -> bool:
        text = self._probe([{"role": "user", "content": [{"type": "image"}]}])
        return self.images.vision.placeholder in self._markers.encode(text)

    def _written(self, messages: list[Message], images: ConversationImages) -> list[Message]:
        """The messages as the template gets them."""
        escaped = map(self._markers.escaped_message, fitted(messages, self._traits))
        return list(map(images.with_parts, escaped))

    def _options(self, tools: list[dict] | None, effort: str | None, variables: dict) -> dict:
        check_variables(variables, _NOT_VARIABLES)
        options = self.effort.variables(self.variables, {"reasoning_effort": effort}, variables)
        if tools and not self._traits.tools:
            raise DFlashError(
                "This model's chat template has no place for tools. "
                "Send none, or use a model that was trained to call them."
            )
        if tools:
            options["tools"] = self._markers.escaped(fitted_tools(plain_tools(tools), self._traits))
        if "response_format" in options:  # a schema has descriptions, as a tool does
            options["response_format"] = self._markers.escaped(options["response_format"])
        return options

    def _field_to_continue(self, last: Message) -> bool | str:
        """Which field of the last message the model goes on with, as `continue_final_message` takes
        it: True for the content, False for a new reply."""
        if not last["content"] and last.get("reasoning_content") and self._traits.last_reasoning:
            return "reasoning_content"
        return bool(last["content"])

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        own = {
            name: value for name, value in self.variables.items() if name not in EFFORT_VARIABLES
        }
        opens = messages[-1]["role"] != "assistant"
        return self._try(messages, add_generation_prompt=opens, **own | variables)

    def _try(self, messages: list[Message], /, **options: Any) -> str:
        try:
            return self._apply(messages, **options)
        except DFlashError:
            return ""

    def _apply(self, messages: list[Message], /, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise DFlashError(
                f"The model's chat template refused the conversation: {error!s:.300} "
                "Check the messages and the template's config."
            ) from error


def check_variables(variables: dict[str, Any], reserved: Set[str] = _SET_BY_US) -> None:
    if refused := sorted(reserved & variables.keys()):
        raise DFlashError(f"{refused[0]} is not a variable of the chat template. Remove it.")


def opening_messages(system_prompt: str | None) -> list[Message]:
    return [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
