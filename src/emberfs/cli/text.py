"""Text for people: names that cannot steer a terminal, and sizes."""

import os
import re
import sys
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import zip_longest

from emberfs.errors import SetupError

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_UNITS = "KMGTP"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([KMGTP])I?)?B?", re.IGNORECASE | re.ASCII)
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}


def printable(text: str) -> str:
    """Spells out control characters, and the bytes of a name that are not UTF-8."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _escape(each) for each in text)


def _escape(character: str) -> str:
    code = ord(character)
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
        return _ESCAPES.get(character, f"\\x{code & 0xFF:02x}")
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def show_name(name: str | bytes | os.PathLike[str]) -> str:
    """Backslashes are doubled, so that no two names look alike."""
    return printable(os.fsdecode(name).replace("\\", "\\\\"))


def tell(kind: str, message: str) -> None:
    """One line on standard error, if there is anyone to read it."""
    with suppress(OSError):
        if sys.stderr:
            print(f"{kind}: {printable(message)}", file=sys.stderr, flush=True)


def parse_size(text: str) -> int:
    """Units are powers of 1024, however they are spelled."""
    match = _SIZE.fullmatch(text.strip())
    if match:
        power = _UNITS.index(match[2].upper()) + 1 if match[2] else 0
        size_bytes = int(Decimal(match[1]) * 1024**power)
        if 0 < size_bytes < 2**63:
            return size_bytes
    raise SetupError(f"{text!r} is not a size; write one above zero, such as 512MiB or 2G")


def show_size(size_bytes: int) -> str:
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, len(_UNITS))
    if not power:
        return f"{size_bytes} B"
    return f"{size_bytes / 1024**power:.1f}".removesuffix(".0") + f" {_UNITS[power - 1]}iB"


def parse_seconds(text: str) -> int:
    match = re.fullmatch("([0-9]{1,6}) *([smhd])", text.strip().lower())
    if not match or not int(match[1]):
        raise SetupError(f"{text!r} is not a length of time; write one such as 30m, 12h or 90d")
    return int(match[1]) * _UNIT_SECONDS[match[2]]


def show_seconds(seconds: float) -> str:
    """Roughly."""
    if seconds < 100:
        return f"{max(round(seconds), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_columns(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> None:
    """Never wrapped or cut, so that a row stays one line for grep."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        cells = [
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        ]
        if len(row) - 1 not in right:
            cells[-1] = row[-1]
        print("  ".join(cells))


def show_time(time_ns: int) -> str:
    seconds = time_ns // 10**9
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return f"@{seconds}"
