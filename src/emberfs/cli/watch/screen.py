"""The terminal, while `top` has it."""

import asyncio
import os
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

# A screen of its own, with no cursor, on which long lines are cut rather than wrapped.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


def is_interactive() -> bool:
    return os.isatty(1) and os.environ.get("TERM") != "dumb"


@contextmanager
def own_screen(on_quit: Callable[[], object]) -> Iterator[None]:
    def on_key() -> None:
        keys = b""
        with suppress(OSError):
            keys = os.read(0, 64)
        if not keys or b"q" in keys.lower():
            on_quit()

    with ExitStack() as undo:
        with suppress(termios.error):  # Then there is no keyboard.
            undo.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
            tty.setcbreak(0)
            loop = asyncio.get_running_loop()
            loop.add_reader(0, on_key)
            undo.callback(loop.remove_reader, 0)
        undo.callback(_write, _LEAVE)
        _write(_ENTER)
        yield


def draw(text: str) -> None:
    _write("\x1b[H" + "\n".join(f"\x1b[K{line}" for line in text.splitlines()) + "\x1b[J")


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()
