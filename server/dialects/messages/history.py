"""System blocks and turns of blocks, to messages. A string and one text block come out alike."""

from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel

from dflash2_mlx.chat.messages import Part, part_of
from dflash2_mlx.chat.unread import OtherPart, Unread

from ...ask import Object
from ...errors import invalid
from ..fields import Effort, Items
from ..passages import rejoined
from .tools import Toolbox

# Claude Code's first system block. It differs in each conversation, so none would share a prefix.
_BILLING = "x-anthropic-billing-header:"

Content = str | Items[Object]
_Placed = list[tuple[str, Object]]  # blocks, each with where it stands in the request


class TurnConfig(BaseModel):
    effort: Effort | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Content = ""
    output_config: TurnConfig | None = None
    clear_at: Literal["next_user_message", "never"] | None = None


def messages_of(
    system: Content | None, turns: list[Turn], toolbox: Toolbox, unread: Unread
) -> list[Object]:
    texts = [_text(*each, unread) for each in _blocks("system", system or [])]
    opening = rejoined([_without_billing(text) for text in texts])
    messages = [{"role": "system", "content": opening}] if opening else []
    last_question = max((n for n, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown = [
        (turn.role, _blocks(f"messages[{index}].content", turn.content))
        for index, turn in enumerate(turns)
        if turn.clear_at != "next_user_message" or index >= last_question
    ]
    for role, group in groupby(shown, lambda each: each[0]):
        run = [blocks for _, blocks in group]
        if role == "assistant":  # the API joins them, and a client may send a block in each
            messages.append(_reply([block for blocks in run for block in blocks], unread))
        for blocks in run:
            if role == "user":
                messages += _results_and_question(blocks, toolbox)
            elif role == "system" and (text := rejoined([_text(*b, unread) for b in blocks])):
                messages.append({"role": "system", "content": text})
    return messages


def _blocks(where: str, content: Any) -> _Placed:
    if isinstance(content, str):
        return [(where, {"type": "text", "text": content})]
    if not isinstance(content, list):
        raise invalid(where, f"{where} is not text: {content!r:.60}. Send a string, or blocks.")
    return [(f"{where}[{index}]", block) for index, block in enumerate(content)]


def _without_billing(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text


def _reply(blocks: _Placed, unread: Unread) -> Object:
    thoughts, texts, calls = [], [], []
    for where, block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass  # another model's, and encrypted
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": _arguments(block.get("input"))}
                calls.append({"id": block.get("id"), "function": function})
            case _:
                texts.append(_text(where, block, unread))
    return {
        "role": "assistant",
        "content": rejoined(texts),
        "reasoning_content": rejoined(thoughts),
        "tool_calls": calls,
    }


def _arguments(sent: Any) -> Any:
    """A call's input. We and Claude Code each wrap arguments that were no JSON object."""
    match sent:
        case {"INVALID_JSON": str(raw)} | {"__unparsedToolInput": {"raw": str(raw)}}:
            return raw
    return sent


def _results_and_question(blocks: _Placed, toolbox: Toolbox) -> list[Object]:
    results, parts = [], []
    for where, block in blocks:
        if block.get("type") != "tool_result":
            parts += _parts(where, block, toolbox)
            continue
        inner = _blocks(f"{where}.content", block.get("content") or "")
        content = [part for each in inner for part in _parts(*each, toolbox)]
        if block.get("is_error"):
            content.insert(0, "Error:")
        results.append(
            {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
        )
    return [*results, {"role": "user", "content": parts}] if parts or not results else results


def _parts(where: str, block: Any, toolbox: Toolbox) -> list[Part]:
    """A block of a user's or a tool's. What is not text stays, for the template to deal with."""
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [toolbox.definition(name)]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [*_labels(block, "title", "context"), text]
        case {"type": "document", "source": {"type": "content", "content": content}}:
            labels = _labels(block, "title", "context")
        case {"type": "search_result", "content": content}:
            labels = _labels(block, "title", "source")
        case _:
            return [part_of(where, block)]
    return [*labels, *(part for each in _blocks(where, content) for part in _parts(*each, toolbox))]


def _labels(block: Object, *names: str) -> list[str]:
    return [f"{name.capitalize()}: {block[name]}" for name in names if block.get(name)]


def _text(where: str, block: Any, unread: Unread) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
    return unread.text(OtherPart(where, block))
