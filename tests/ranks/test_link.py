"""The link's parts, without other processes."""

import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from dflash2_mlx import DFlashError
from dflash2_mlx.ranks import replay
from dflash2_mlx.ranks.joining import call, take_calls
from dflash2_mlx.ranks.launcher import Place, launched
from dflash2_mlx.ranks.wire import Wire, encoded
from dflash2_mlx.target.image_rows import ImageRows
from dflash2_mlx.target.target import Target

CALL, ANSWER = b"c" * 32, b"a" * 32


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def wires(listener):
    with socket.create_connection(listener.getsockname()) as one, listener.accept()[0] as other:
        yield Wire(one, 5), Wire(other, 5)


@pytest.fixture
def launch(monkeypatch, tmp_path):
    def set_variables(rank, name, hosts, **others):
        (tmp_path / "hosts").write_text(f"{json.dumps(hosts) if hosts else ''}\n")
        for variable, value in {"MLX_RANK": rank, name: tmp_path / "hosts", **others}.items():
            monkeypatch.setenv(variable, str(value))

    return set_variables


def test_the_launchers_variables_give_the_place(launch):
    assert launched() is None
    launch(0, "MLX_HOSTFILE", None)
    assert launched() is None
    launch(1, "MLX_HOSTFILE", [["127.0.0.1:5", "127.0.0.2:6"], ["127.0.0.3:7"]])
    assert launched() == Place(1, 2, "ring", "127.0.0.1")
    devices = [[None, "a", "b"], ["a", None, "b"], ["a", "b", None]]
    launch(2, "MLX_IBV_DEVICES", devices, MLX_JACCL_COORDINATOR="127.0.0.4:32323")
    assert launched() == Place(2, 3, "jaccl", "127.0.0.4")
    launch(2, "MLX_IBV_DEVICES", devices, DFLASH2_RANK0_ADDRESS="127.0.0.5")
    assert launched().address == "127.0.0.5"
    launch(3, "MLX_IBV_DEVICES", devices)
    with pytest.raises(DFlashError, match="describe no group"):
        launched()


def test_other_commands_are_refused_on_several_ranks(launch, dflash2):
    launch(0, "MLX_HOSTFILE", [["127.0.0.1:1"], ["127.0.0.1:2"]])
    code, _, error = dflash2("cache", "clear")
    assert code == 1 and "Run it without mlx.launch" in error


def test_image_rows_cross_the_wire_unchanged(wires):
    rows = {2: mx.random.normal((3, 8)).astype(mx.bfloat16), 7: mx.random.normal((8, 2)).T}
    sent = ImageRows(rows, np.arange(27).reshape(3, 9), (2, 1, 1))
    wires[0].send(encoded(replay._plain_images(sent)))
    got = replay._image_rows(*wires[1].receive())
    assert (got.positions == sent.positions).all() and got.sections == sent.sections
    for start, own in rows.items():
        assert got.features[start].dtype == own.dtype and mx.array_equal(got.features[start], own)


def test_only_plain_data_of_a_limited_size_is_carried(wires):
    for other in (object(), np.arange(3), mx.array(3)):
        with pytest.raises(TypeError):
            encoded(other)
    wires[0].send(struct.pack("!II", 2**31, 0))
    with pytest.raises(ValueError, match="too large"):
        wires[1].receive()


def test_a_caller_without_the_secret_is_told_nothing_and_holds_nobody_up(listener):
    address = listener.getsockname()
    with (
        ThreadPoolExecutor() as pool,
        socket.create_connection(address) as silent,
        socket.create_connection(address, 5) as wrong,
    ):
        joined = pool.submit(take_calls, listener, {1: (CALL, ANSWER)})
        silent.sendall(CALL[:5])
        wrong.sendall(b"x" * 32)
        assert wrong.recv(32) == b""
        with call(*address, CALL, ANSWER) as follower, joined.result(5)[1] as leader:
            assert leader.getpeername() == follower.getsockname()


def test_a_follower_refuses_what_is_not_rank_0(listener):
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(take_calls, listener, {1: (CALL, b"x" * 32)})
        with pytest.raises(ConnectionError, match="not rank 0"):
            call(*listener.getsockname(), CALL, ANSWER)
        joined.result(5)[1].close()


def test_every_call_of_target_is_replayed_or_changes_nothing():
    public = {name for name in vars(Target) if not name.startswith("_")}
    assert not public - set(vars(replay.LeadingTarget)) - replay.READ_ONLY
