"""The messages that a person types or pastes into a chat."""

import select
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import suppress

_PASTE_SECONDS = 0.05  # nobody types the next line this soon


def typed_messages(reminder: str) -> Iterator[str]:
    """Each line is a message, but on a terminal the lines of one paste stay together.

    Ctrl-C drops what has been typed, and prints `reminder`.
    """
    prompt = ">> " if sys.stdin.isatty() and sys.stdout.isatty() else ""
    if prompt:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing, history and long lines)
    while True:
        try:
            lines = [input(prompt)]
            with suppress(EOFError):
                while sys.stdin.isatty() and _has_more():
                    lines.append(input(".. " if prompt else ""))
        except KeyboardInterrupt:
            print(f"\n{reminder}", file=sys.stderr)
        except UnicodeDecodeError:
            print("dflash2: error: That line is not UTF-8 text.", file=sys.stderr)
        except EOFError:
            return
        else:
            yield "\n".join(lines)


def _has_more() -> bool:
    """Whether input is waiting, even the start of a line, which the usual mode would hide."""
    usual = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    try:
        return bool(select.select([sys.stdin], [], [], _PASTE_SECONDS)[0])
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
