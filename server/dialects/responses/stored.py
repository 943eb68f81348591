"""The latest responses and their histories, in memory, for requests that name one."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from pydantic_core import from_json, to_json

from dflash2_mlx.engine.job import Retention

from ... import limits
from ...ask import Object
from ...errors import ApiError
from ...http.attachments import PartedJson

_GONE = "The server keeps only its latest responses, until it stops."

Save = Callable[[str, bytes], None]  # takes a response's id and JSON


class _Stored(NamedTuple):
    """A response and its history, as JSON, so that their size is known."""

    # Every item before the response, those of earlier turns too: text and attachments by turns.
    input: list[bytes]
    response: bytes
    retention: Retention

    @property
    def size(self) -> int:
        """Without its attachments."""
        return sum(map(len, self.input[::2])) + len(self.response)


class _Attachments:
    """One copy of each image or file, however many histories hold it."""

    def __init__(self) -> None:
        self.size = 0
        self._copies: dict[bytes, bytes] = {}
        self._holders: Counter[bytes] = Counter()

    def hold(self, data: bytes) -> bytes:
        """The copy to keep."""
        if data not in self._copies:
            self._copies[data] = data
            self.size += len(data)
        data = self._copies[data]
        self._holders[data] += 1
        return data

    def release(self, data: bytes) -> None:
        self._holders[data] -= 1
        if not self._holders[data]:
            del self._holders[data], self._copies[data]
            self.size -= len(data)


class Store:
    """Any thread may use it. The least recently used response goes first."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, _Stored] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()
        self._attachments = _Attachments()

    def saver(self, items: list[Object], retention: Retention) -> Save:
        """What stores the response to these items, once it is finished.

        Of their images it keeps as many as a request's body could have brought.
        """
        parted = PartedJson(limits.ATTACHED_BYTES)
        parted.add(to_json(items))
        history = parted.finish()
        for attachment in history[1::2]:
            hash(attachment)  # bytes remember it, and `_put` runs on the event loop
        if parted.text_bytes > limits.BODY_BYTES:
            message = f"The history to store is over {limits.BODY_BYTES // 2**20} MiB. Shorten it."
            raise ApiError(413, "body_too_large", message)
        return lambda response_id, body: self._put(response_id, _Stored(history, body, retention))

    def response(self, response_id: str) -> bytes:
        if not (stored := self._find(response_id)):
            raise _not_found("Response", response_id)
        return stored.response

    def delete(self, response_id: str) -> None:
        """Removes a response, and the saved points of its conversation. It waits for the disk."""
        with self._lock:
            if not (stored := self._stored.pop(response_id, None)):
                raise _not_found("Response", response_id)
            self._release(stored)
        stored.retention.delete()

    def retention(self, previous_id: str | None, items: list[Object]) -> Retention:
        """That of the conversation that a request continues or refers to, or else a new one.

        A deleted one is never cached, so the turns that go on from it get a new one too.
        """
        referred = (_response_of(str(item.get("id"))) for item in items)
        found = filter(None, map(self._find, [previous_id or "", *referred]))
        linked = [stored.retention for stored in found]
        own = next((each for each in linked if not each.is_deleted), Retention())
        for other in set(linked) - {own}:
            own.follow(other)
        return own

    def history(self, response_id: str) -> list[Object]:
        """The items of a conversation, up to the end of that response."""
        if not (stored := self._find(response_id)):
            raise ApiError(
                400,
                "previous_response_not_found",
                f"Previous response with id {response_id!r:.100} not found. {_GONE} "
                "Send the whole history as `input`.",
                "previous_response_id",
            )
        return from_json(b"".join(stored.input)) + from_json(stored.response)["output"]

    def resolved(self, item: Object) -> Object:
        """The item itself, or the output item that it refers to."""
        if item.get("type") != "item_reference" and item.keys() != {"id"}:
            return item
        wanted = str(item.get("id"))
        stored = self._find(_response_of(wanted))
        for each in from_json(stored.response)["output"] if stored else ():
            if each["id"] == wanted:
                return each
        remedy = "Set `store: false` in the client, which then sends whole items."
        raise _not_found("Item", wanted, "input", remedy)

    def _find(self, response_id: str) -> _Stored | None:
        with self._lock:
            if response_id in self._stored:
                self._stored.move_to_end(response_id)
            return self._stored.get(response_id)

    def _put(self, response_id: str, stored: _Stored) -> None:
        with self._lock:
            stored.input[1::2] = map(self._attachments.hold, stored.input[1::2])
            self._stored[response_id] = stored
            self._bytes += stored.size
            while (
                self._bytes > limits.STORED_BYTES
                or self._attachments.size > limits.STORED_ATTACHED_BYTES
                or len(self._stored) > limits.STORED_RESPONSES
            ):
                self._release(self._stored.popitem(last=False)[1])

    def _release(self, stored: _Stored) -> None:
        self._bytes -= stored.size
        for attachment in stored.input[1::2]:
            self._attachments.release(attachment)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so that a reference to it can be looked up."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _response_of(item: str) -> str:
    return "resp_" + item.partition("_")[2].rpartition("_")[0]


def _not_found(what: str, wanted: str, param: str | None = None, remedy: str = "") -> ApiError:
    message = f"{what} with id {wanted!r:.100} not found. {_GONE} {remedy}"
    return ApiError(404, "not_found", message.rstrip(), param)
