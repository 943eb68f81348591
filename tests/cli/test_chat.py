import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest

from dflash2_mlx.decoding.decoder import Decoder

pytestmark = pytest.mark.usefixtures("probed_once")


def counts(err):
    """(tokens generated, prompt tokens read) of each reply."""
    return [(int(a), int(b)) for a, b in re.findall(r"^(\d+) tokens.*prompt (\d+)", err, re.M)]


def test_turns_share_the_cache_until_a_reset(dflash2, pair_flags):
    code, _, err = dflash2("chat", *pair_flags, "-m", 5, stdin=b"one\ntwo\nr\none\nq\nunread\n")
    (_, first), (_, second), (_, after_reset) = counts(err)
    assert code == 0
    assert second < first / 2  # the template's long system turn is not read again
    assert after_reset == first


@pytest.mark.parametrize(
    ("method", "at_call", "begun"), [("read", 1, 0), ("step", 6, 1)], ids=["in prompt", "in reply"]
)
def test_ctrl_c_stops_the_reply_and_not_the_chat(
    dflash2, pair_flags, monkeypatch, method, at_call, begun
):
    real, calls = getattr(Decoder, method), iter(range(1000))

    def interrupting(*arguments):
        if next(calls) == at_call:
            signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(Decoder, method, interrupting)
    flags = ["-m", 40, "--prefill-step-size", 64]
    code, _, err = dflash2("chat", *pair_flags, *flags, stdin=b"one\ntwo\n")
    *stopped, whole = [generated for generated, _ in counts(err)]
    assert (code, len(stopped), whole) == (0, begun, 40)
    assert ("left out of the conversation" in err) == (not begun)
    assert all(1 < generated < 20 for generated in stopped)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_message_past_the_context_does_not_end_the_chat(dflash2, pair_flags):
    code, _, err = dflash2("chat", *pair_flags, "-m", 3, stdin=b"x" * 9000 + b"\nhi\n")
    assert code == 0
    assert "context holds 8,192" in err
    assert [generated for generated, _ in counts(err)] == [3]


@pytest.mark.parametrize("ending", ["\n", ""])
def test_a_paste_of_several_lines_is_one_message(ending):
    script = "from dflash2_mlx.cli.keyboard import typed_messages as each\n"
    script += "for message in each(''): print('got', repr(message), flush=True)"
    terminal, its_end = pty.openpty()
    process = subprocess.Popen([sys.executable, "-c", script], stdin=its_end, stdout=its_end)
    shown = b""

    def type_after(seen, text):
        nonlocal shown
        while seen not in shown:
            assert select.select([terminal], [], [], 30)[0], shown
            shown += os.read(terminal, 4096)
        shown = shown.partition(seen)[2]
        os.write(terminal, text.encode())

    try:
        type_after(b">> ", "def f():\n\n    q" + ending)
        type_after(b"q", "" if ending else "\n")
        type_after(rb"got 'def f():\n\n    q'", "next\n")
        type_after(b"got 'next'", "")
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(its_end)
