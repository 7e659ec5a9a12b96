"""Keeps managers and meta servers out of each other's embedded store."""

from contextlib import suppress
from pathlib import Path

from emberfs.errors import SetupError
from emberfs.kv.embedded import EmbeddedStore
from emberfs.manager.state import CLUSTER_KEY
from emberfs.meta import keys

_FIRST_KEYS = {"manager": CLUSTER_KEY, "meta": keys.FORMAT}
_OWNERS = {"manager": "the managers'", "meta": "the meta servers'"}


def open_embedded(directory: Path, role: str) -> EmbeddedStore:
    store = EmbeddedStore(directory)
    (other,) = _FIRST_KEYS.keys() - {role}
    if store.holds(_FIRST_KEYS[role]):
        return store
    # Both kinds may be starting on an empty directory at once, so each signs before it looks.
    signature = directory / f"for-{role}"
    with suppress(OSError):  # A full disk is the store's to report.
        signature.touch(mode=0o600)
    if store.holds(_FIRST_KEYS[other]) or (directory / f"for-{other}").exists():
        signature.unlink(missing_ok=True)
        raise SetupError(
            f"{directory} holds {_OWNERS[other]} store; "
            f"give {_OWNERS[role]} store a directory of its own"
        )
    return store
