"""Where later prompts are likely to part from this one. Recurrent state cannot be cut back."""

from collections.abc import Callable
from itertools import takewhile

from ..overlap import common_length
from .messages import Message
from .traits import MARK

_BARE_HEADER = 8  # tokens; an opening no longer than this holds no system turn

Render = Callable[[list[Message]], str]  # with no reply opened; "" where the template raises
Encode = Callable[[str], list[int]]


def save_points(
    earlier: list[Message], text: str, tokens: list[int], render: Render, encode: Encode
) -> tuple[int, ...]:
    """The lengths at which to save this prompt.

    `earlier` is the messages before the reply. Only the prompt's two ends are encoded again.
    """
    if not earlier:
        return ()
    points = {_before_reply(render(earlier), text, tokens, encode)}
    leading = list(takewhile(lambda message: message["role"] == "system", earlier))
    # System messages after the first often hold what changes, such as the date.
    for system in (leading[:1], leading) if len(leading) > 1 else (leading,):
        # Some templates raise without a user's message, and some put the tools in it.
        head = render([*system, {"role": "user", "content": MARK}]).rpartition(MARK)[0]
        if (point := common_length(encode(head), tokens)) > _BARE_HEADER:
            points.add(point)
    return tuple(sorted(point for point in points if 0 < point < len(tokens)))


def _before_reply(closed: str, text: str, tokens: list[int], encode: Encode) -> int:
    if not closed:
        return 0
    tail = encode(text[common_length(closed, text) :])
    point = len(tokens) - len(tail)
    # A token that spans the boundary is left out, and so is the prompt's last.
    return point if tail and tokens[point:] == tail else point - 1
