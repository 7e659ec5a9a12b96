"""`emberfs rm` or `emberfs mount` as the user nobody, started by root.

That user may be unable to read this interpreter's files, so what the command needs is loaded first.
"""

import os
import sys
from importlib import import_module

import typer

from emberfs.cli.main import main

NOBODY = 65534

_NEEDED = {
    "rm": ("aio", "cli.rm"),
    "mount": ("cli.mount", "client.credentials", "fuse.lifecycle", "fuse.mount"),
}


def _parse(number: int = 0) -> None:
    """typer loads more of itself when it first converts a value."""


if __name__ == "__main__":
    for module in ("concurrent.futures.thread", "encodings.idna", "uvloop"):
        import_module(module)
    for module in ("cli.failures", *_NEEDED[sys.argv[1]]):
        import_module(f"emberfs.{module}")
    app = typer.Typer(add_completion=False)
    app.command()(_parse)
    app(["--number=1"], standalone_mode=False)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    main()
