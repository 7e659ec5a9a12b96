"""Takes secrets out of this process's command line, which every user of the machine can read."""

import os
import re
from contextlib import suppress
from pathlib import Path

_SECRET = re.compile(rb"(?<=\0--token[\0=])[^\0]+|(?<=\0--engine[\0=])[^\0]*(?:@|password)[^\0]*")
_ARGUMENTS_FIELD = 48
"""Of /proc/PID/stat: the address at which the command line starts."""


def hide_from_process_list() -> None:
    """Python works on its own copy of the arguments, so the kernel's can be overwritten."""
    with suppress(OSError):  # A sandbox may lack these files, and then shows no such list either.
        found = list(_SECRET.finditer(Path("/proc/self/cmdline").read_bytes()))
        if not found:
            return
        fields_from_third = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start = int(fields_from_third[_ARGUMENTS_FIELD - 3])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            for secret in found:
                os.pwrite(memory.fileno(), b"*" * len(secret[0]), start + secret.start())
