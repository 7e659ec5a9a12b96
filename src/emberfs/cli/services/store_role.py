"""Keeps managers and meta servers out of each other's embedded store."""

import os
from contextlib import suppress
from pathlib import Path

from emberfs.errors import SetupError
from emberfs.kv.embedded import EmbeddedStore

_FIRST_KEYS = {"manager": b"M/cluster", "meta": b"#format"}
_OWNERS = {"manager": "the managers'", "meta": "the meta servers'"}


def open_embedded(directory: Path, role: str) -> EmbeddedStore:
    store = EmbeddedStore(directory)
    owners = [each for each, key in _FIRST_KEYS.items() if store.holds(key)]
    if not owners:
        # Both kinds may be starting on an empty directory at once, and only one can make the link.
        with suppress(OSError):
            os.symlink(role, directory / "role")
        with suppress(OSError):
            owners = [each for each in _OWNERS if each == os.readlink(directory / "role")]
    if owners and role not in owners:
        raise SetupError(
            f"{directory} holds {_OWNERS[owners[0]]} store; "
            f"give {_OWNERS[role]} store a directory of its own"
        )
    return store
