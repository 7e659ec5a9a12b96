"""The choice of the engine behind the managers' and the meta servers' stores."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from emberfs.errors import SetupError

if TYPE_CHECKING:
    from emberfs.kv.interface import Store

EMBEDDED = "embedded"


def choose_engine(url: str) -> Callable[[Path], "Store"]:
    """What opens a store, given the service's data directory. Choosing touches nothing."""
    if url.strip().lower() == EMBEDDED:
        return _open_embedded
    # Only the scheme is repeated: the rest may hold a password.
    scheme, separator, _ = url.partition("://")
    named = f"the engine {scheme}://" if separator else "that engine"
    raise SetupError(f"{named} is not available; leave out --engine to use the embedded one")


def _open_embedded(directory: Path) -> "Store":
    from emberfs.kv.embedded import EmbeddedStore

    return EmbeddedStore(directory)
