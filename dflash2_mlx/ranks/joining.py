"""Joining MLX's group, and connecting each follower to rank 0.

Rank 0 shares a port and two secrets for each follower through the group. It listens on one
address, until all have called. A follower sends one secret, and rank 0 answers with the other.
"""

import secrets
import selectors
import signal
import socket
from contextlib import suppress

import mlx.core as mx
import numpy as np

from ..errors import DFlashError
from .launcher import ADDRESS_VARIABLE, Place

JOIN_SECONDS = 55
_CALL_SECONDS = 10
_SECRET_BYTES = 32

Secrets = dict[int, tuple[bytes, bytes]]  # by follower: its call, and rank 0's answer


def join(place: Place) -> tuple[mx.distributed.Group, dict[int, socket.socket]]:
    """The group, and by their ranks the connections: rank 0's to all, or a follower's to rank 0."""
    # MLX waits for an absent rank without limit and lets no Python run, so only a signal ends that.
    signal.alarm(JOIN_SECONDS)
    try:
        group = mx.distributed.init(strict=True, backend=place.backend)
        if place.rank:
            port, known = _shared(group, 0)
            return group, {0: call(place.address, port, *known[place.rank])}
        with socket.create_server((place.address, 0)) as listener:
            return group, take_calls(listener, _shared(group, listener.getsockname()[1])[1])
    except RuntimeError as error:
        raise DFlashError(
            f"Rank {place.rank} could not join the others: {error}. Check the hostfile."
        ) from None
    except OSError as error:
        raise DFlashError(
            f"Rank {place.rank} could not connect through rank 0's address, {place.address}: "
            f"{error}. Name one that every Mac can reach, with mlx.launch --env "
            f"{ADDRESS_VARIABLE}=ADDRESS."
        ) from None
    finally:
        signal.alarm(0)


def _shared(group: mx.distributed.Group, port: int) -> tuple[int, Secrets]:
    """Rank 0's port and secrets, as their sum with the others' zeros."""
    size = 2 * _SECRET_BYTES * group.size()
    own = [port, *(bytes(size) if group.rank() else secrets.token_bytes(size))]
    summed = np.array(mx.distributed.all_sum(mx.array(own), group=group, stream=mx.cpu))
    pairs = summed[1:].astype(np.uint8).reshape(-1, 2, _SECRET_BYTES)
    followers = range(1, group.size())
    return int(summed[0]), {
        rank: (bytes(pairs[rank, 0]), bytes(pairs[rank, 1])) for rank in followers
    }


def call(address: str, port: int, own: bytes, expected: bytes) -> socket.socket:
    connection = socket.create_connection((address, port), _CALL_SECONDS)
    connection.sendall(own)
    with connection.makefile("rb", buffering=0) as file:
        answer = b"".join(file.read(1) or b"" for _ in expected)
    if not secrets.compare_digest(answer, expected):
        connection.close()
        raise ConnectionError("what answers there is not rank 0")
    return connection


def take_calls(listener: socket.socket, known: Secrets) -> dict[int, socket.socket]:
    """Any other caller is told nothing, and holds nobody up."""
    joined: dict[int, socket.socket] = {}
    with selectors.DefaultSelector() as waiting:
        waiting.register(listener, selectors.EVENT_READ)
        while missing := known.keys() - joined.keys():
            if not (ready := waiting.select(2 * _CALL_SECONDS)):
                raise TimeoutError(f"rank {min(missing)} has not called")
            for key, _ in ready:
                if key.fileobj is listener:
                    caller = listener.accept()[0]
                    waiting.register(caller, selectors.EVENT_READ, (caller, bytearray()))
                    continue
                (caller, said), more = key.data, b""
                with suppress(OSError):
                    said += (more := caller.recv(_SECRET_BYTES - len(said)))
                if more and len(said) < _SECRET_BYTES:
                    continue
                waiting.unregister(caller)
                for rank in missing - joined.keys():
                    if secrets.compare_digest(said, known[rank][0]):
                        caller.sendall(known[rank][1])
                        joined[rank] = caller
                if caller not in joined.values():
                    caller.close()
    return dict(sorted(joined.items()))
