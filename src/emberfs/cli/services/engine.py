"""The choice of the engine behind the managers' and the meta servers' stores.

A URL may hold a password, even in a part where it was not meant to be. So no message repeats one,
except for the parts that a successful parse has shown to be something else.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from emberfs.errors import SetupError

if TYPE_CHECKING:
    from emberfs.kv.interface import Store

EMBEDDED = "embedded"
VARIABLE = "EMBERFS_ENGINE"
DEFAULT_PREFIX = "default"

_PREFIX = re.compile(r"[\w.-]{1,32}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Engine:
    url: str = field(repr=False)
    place: str
    """For messages, and the same for two URLs that differ only in how they connect."""
    prefix: str = ""
    connect: Callable[[bytes], "Store"] | None = None
    """Takes what goes before every key. None for the embedded engine."""

    @property
    def networked(self) -> bool:
        return self.connect is not None

    def opener(self, role: str, data_dir: Path | None) -> Callable[[], "Store"]:
        """For a service."""
        from emberfs.kv.closure import UnlessClosed

        open_store = self.raw_opener(role, data_dir)
        # A meta server looks for the closure itself, in a read that it makes anyway.
        return (lambda: UnlessClosed(open_store())) if role == "manager" else open_store

    def raw_opener(self, role: str, data_dir: Path | None) -> Callable[[], "Store"]:
        if connect := self.connect:
            return lambda: connect(f"emberfs/{self.prefix}/{role}/".encode())
        if data_dir is None:
            raise SetupError("the embedded engine needs a directory; pass --data-dir, or --engine")

        from emberfs.cli.services.store_role import open_embedded

        return lambda: open_embedded(data_dir.absolute(), role)


def choose_engine(url: str) -> Engine:
    """Checks all that it can without a connection."""
    url = url.strip()
    if url.lower() == EMBEDDED:
        return Engine(EMBEDDED, EMBEDDED)
    scheme, separator, rest = url.partition("://")
    if not url.isprintable():
        raise SetupError("the engine's URL has a control character; remove or percent-encode it")
    if separator and scheme.lower() == "fdb":
        return _foundationdb(url, rest)
    if separator and scheme.lower() in ("postgresql", "postgres"):
        return _postgresql(url, rest)
    named = f"the engine {scheme}://" if separator and scheme.isalnum() else "that engine"
    raise SetupError(
        f"{named} is unknown; use fdb:///path/to/fdb.cluster, postgresql://HOST/DATABASE "
        f"or {EMBEDDED}"
    )


def _foundationdb(url: str, rest: str) -> Engine:
    from emberfs.kv.foundationdb import FoundationStore, load_binding, read_coordinators

    path, prefix, options = _split(rest)
    path = unquote(path, errors="surrogateescape")
    if not path.startswith("/") or "\0" in path or options:
        raise SetupError(
            "FoundationDB's URL is the absolute path of a cluster file, with no option but prefix; "
            "write it like fdb:///etc/foundationdb/fdb.cluster"
        )
    cluster_file = Path(os.path.normpath(path))
    read_coordinators(cluster_file)
    load_binding()
    place = _place(f"fdb://{cluster_file}", prefix)
    return Engine(url, place, prefix, lambda keys: FoundationStore(cluster_file, keys, place))


def _postgresql(url: str, rest: str) -> Engine:
    try:
        from psycopg import ProgrammingError
        from psycopg.conninfo import conninfo_to_dict
    except ImportError:
        raise SetupError(
            "PostgreSQL's driver psycopg is not installed; run `pip install 'emberfs[postgresql]'`"
        ) from None
    from emberfs.kv.postgresql.store import PostgresStore

    malformed = SetupError(
        "PostgreSQL's URL is malformed, or has an option that libpq does not know; write it like "
        "postgresql://USER:PASSWORD@HOST:5432/DATABASE, with any of @/?&% in a value "
        "percent-encoded"
    )
    # libpq would take the rest of such a password for the host or the database, and print it.
    if re.search("[@/?].*@", rest):
        raise malformed
    address, prefix, options = _split(rest)
    try:
        parsed = conninfo_to_dict(f"postgresql://{address}?{'&'.join(options)}".rstrip("?"))
    except (ProgrammingError, UnicodeError):
        raise malformed from None
    parameters = {name: str(value) for name, value in parsed.items()}
    if not re.fullmatch(r"(\d{0,5},)*\d{0,5}", parameters.get("port", "")):
        raise malformed
    # A password after the wrong separator becomes part of a name, and names are printed.
    names = "".join(parameters.get(name, "") for name in ("host", "dbname", "user"))
    if "password=" in names.lower() or ":" in parameters.get("user", ""):
        raise malformed
    place = _place(_name_database(parameters), prefix)
    return Engine(url, place, prefix, lambda keys: PostgresStore(parameters, keys, place))


def _name_database(parameters: dict[str, str]) -> str:
    def setting(name: str, variable: str) -> str:
        return parameters.get(name) or os.environ.get(variable, "")

    hosts = (setting("host", "PGHOST") or setting("hostaddr", "PGHOSTADDR")).split(",")
    ports = setting("port", "PGPORT").split(",")
    servers = ",".join(
        f"{f'[{host}]' if ':' in host else host}:{ports[min(index, len(ports) - 1)] or 5432}"
        for index, host in enumerate(hosts)
    )
    return f"postgresql://{servers}/{setting('dbname', 'PGDATABASE') or setting('user', 'PGUSER')}"


def _split(rest: str) -> tuple[str, str, list[str]]:
    """What is before the options, the prefix, and the other options."""
    address, _, query = rest.partition("?")
    options = [each for each in query.split("&") if each]
    named = [each.removeprefix("prefix=") for each in options if each.startswith("prefix=")]
    if len(named) > 1 or not all(map(_PREFIX.fullmatch, named)):
        raise SetupError(
            "the engine's prefix is not a name; give one, of 1 to 32 letters, digits or ._-"
        )
    others = [each for each in options if not each.startswith("prefix=")]
    return address, named[0] if named else DEFAULT_PREFIX, others


def _place(database: str, prefix: str) -> str:
    return database if prefix == DEFAULT_PREFIX else f"{database}?prefix={prefix}"
