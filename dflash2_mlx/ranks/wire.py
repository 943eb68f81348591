"""Messages between two ranks: JSON, in which `bytes` may stand too and travel raw."""

import json
import socket
import struct
import threading
from typing import Any

import numpy as np

_SIZES = struct.Struct("!II")  # of the JSON, and of the raw bytes after it
_MOST_JSON, _MOST_RAW = 2**26, 2**30
_RAW = "raw bytes"


def encoded(message: Any) -> bytes:
    raw = bytearray()

    def as_json(value: Any) -> Any:
        if isinstance(value, np.generic):  # a caller's option may be one
            return value.item()
        if not isinstance(value, bytes):
            raise TypeError(f"a {type(value).__name__} is not plain data")
        start = len(raw)
        raw.extend(value)
        return {_RAW: [start, len(raw)]}

    text = json.dumps(message, default=as_json).encode()
    _check_sizes(len(text), len(raw))
    return _SIZES.pack(len(text), len(raw)) + text + raw


class Wire:
    """One TCP connection. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket, silent_seconds: float) -> None:
        """Either raises `TimeoutError` if no byte moves for `silent_seconds`."""
        connection.settimeout(silent_seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._connection, self._lock = connection, threading.Lock()

    def send(self, data: bytes) -> None:
        with self._lock:
            left = memoryview(data)
            while left:  # `sendall` would limit the time of the whole message
                left = left[self._connection.send(left) :]

    def receive(self) -> Any:
        sizes = _SIZES.unpack(self._read(_SIZES.size))
        _check_sizes(*sizes)
        text, raw = map(self._read, sizes)
        return json.loads(
            text, object_hook=lambda keys: bytes(raw[slice(*keys[_RAW])]) if _RAW in keys else keys
        )

    def _read(self, size: int) -> bytearray:
        left = memoryview(data := bytearray(size))
        while left:
            if not (count := self._connection.recv_into(left)):
                raise ConnectionError("the connection is closed")
            left = left[count:]
        return data


def _check_sizes(text: int, raw: int) -> None:
    if text > _MOST_JSON or raw > _MOST_RAW:
        raise ValueError(f"a message of {text + raw:,} bytes is too large")
