"""`emberfs serve`: one service. A flag overrides its variable, which overrides the TOML file."""

import socket
from pathlib import Path
from typing import Annotated, Any

import typer

from emberfs.cli.options import DEFAULT_PORT, MAX_REPLICAS, ClusterOption, TokenOption, finite
from emberfs.cli.services.config import read_config
from emberfs.cli.services.engine import EMBEDDED, choose_engine
from emberfs.cli.text import parse_seconds, parse_size, printable
from emberfs.errors import SetupError
from emberfs.proto.manager_pb2 import Role

serve = typer.Typer(help="Run one service, set by flags, EMBERFS_* variables or a TOML file.")

VARIABLES: list[str] = []
"""The variables that set up a single service, which `up` must not pass on to all of its own."""
_ANY_PORT = "127.0.0.1:0"


def _setting(name: str, metavar: str | None, meaning: str, **details: Any) -> Any:
    variable = f"EMBERFS_{name.upper().replace('-', '_')}"
    VARIABLES.append(variable)
    return typer.Option(f"--{name}", envvar=variable, metavar=metavar, help=meaning, **details)


def _load_config(context: typer.Context, path: Path | None) -> Path | None:
    if path:
        known = [each.name for each in context.command.params if each.name and not each.is_eager]
        context.default_map = read_config(path, known)
    return path


Config = Annotated[
    Path | None,
    _setting("config", "FILE", "TOML; keys are flag names.", is_eager=True, callback=_load_config),
]
Listen = Annotated[str, _setting("listen", "HOST:PORT", "Where to listen; port 0 picks one.")]
Advertise = Annotated[
    str | None,
    _setting("advertise", "HOST[:PORT]", "Where others reach it. Default: where it listens."),
]
Name = Annotated[str | None, _setting("name", "NAME", "Its id in `status`; unique in the cluster.")]
Engine = Annotated[str, _setting("engine", "URL", "fdb:///FILE, postgresql://... or embedded.")]
StoreDirectory = Annotated[
    Path | None,
    _setting("data-dir", "DIR", "The embedded store, shared by all services of this kind."),
]
ClusterId = Annotated[
    str, _setting("cluster-id", "ID", "Refuse a store that does not already hold this cluster.")
]
DiskDirectory = Annotated[Path, _setting("data-dir", "DIR", "The disk; formatted if empty.")]
Replicas = Annotated[
    int, _setting("replicas", "R", "Copies of each chunk.", min=1, max=MAX_REPLICAS)
]
Disks = Annotated[
    int,
    _setting("disks", "N", "Disks to await before the first chains; 0 is R.", min=0, max=65536),
]
Quorum = Annotated[
    int, _setting("quorum", "N", "Fewest copies that acknowledge a write; 0 is most.", min=0)
]
LeaseSeconds = Annotated[
    float,
    _setting(
        "lease-seconds",
        "N",
        "How long a silent disk is awaited.",
        min=0.1,
        max=600,
        callback=finite,
    ),
]
SessionSeconds = Annotated[
    float,
    # Not among VARIABLES: it means the same to every meta server, so `up` passes it on.
    typer.Option(
        "--session-seconds",
        envvar="EMBERFS_SESSION_SECONDS",
        metavar="N",
        help="How long a silent client keeps its locks and open files.",
        min=1,
        max=3600,
        callback=finite,
    ),
]
HealAfter = Annotated[
    str,
    # This and the next are passed on by `up`, too.
    typer.Option(
        "--heal-after",
        envvar="EMBERFS_HEAL_AFTER",
        metavar="TIME",
        help="How long a disk is down before its replicas are rebuilt elsewhere, as 30s or 2h.",
    ),
]
MoveRate = Annotated[
    str,
    typer.Option(
        "--move-rate",
        envvar="EMBERFS_MOVE_RATE",
        metavar="SIZE",
        help="The most that a disk sends each second to balance or drain. Repair is not limited.",
    ),
]
Capacity = Annotated[
    str | None, _setting("capacity", "SIZE", "The most to store. Default: what the disk has.")
]
Direct = Annotated[bool, _setting("direct", None, "Bypass the page cache (O_DIRECT).")]
Host = Annotated[
    str, _setting("host", "NAME", "The machine that has the disk. Default: the advertised host.")
]
Rack = Annotated[str, _setting("rack", "NAME", "A chain's replicas go to different racks.")]


@serve.command()
def manager(
    data_dir: StoreDirectory = None,
    config: Config = None,
    listen: Listen = f"127.0.0.1:{DEFAULT_PORT}",
    advertise: Advertise = None,
    name: Name = None,
    token: TokenOption = None,
    engine: Engine = EMBEDDED,
    cluster_id: ClusterId = "",
    replicas: Replicas = 3,
    disks: Disks = 0,
    quorum: Quorum = 0,
    lease_seconds: LeaseSeconds = 5.0,
    heal_after: HealAfter = "15m",
    move_rate: MoveRate = "200MiB",
) -> None:
    """Keep the membership, the leases and the chain table."""
    chosen = choose_engine(engine)
    open_store = chosen.opener("manager", data_dir)
    token = (token or "").strip()
    if not token:
        raise SetupError("a manager needs a token; set EMBERFS_TOKEN to a long random secret")
    if 0 < disks < replicas:
        raise SetupError(f"{replicas} replicas need {replicas} disks, not {disks}; raise --disks")
    if quorum > replicas:
        raise SetupError(f"a quorum of {quorum} exceeds the {replicas} replicas; lower --quorum")

    from emberfs.cli.services import wiring
    from emberfs.cli.services.process import Endpoint, run_service
    from emberfs.manager.ownership import digest_token
    from emberfs.manager.settings import ManagerSettings

    settings = ManagerSettings(
        replicas=replicas,
        disks=disks,
        quorum=quorum,
        lease_seconds=lease_seconds,
        cluster_id=cluster_id.strip().lower(),
        token_digest=digest_token(token) if chosen.networked else b"",
        heal_after_seconds=parse_seconds(heal_after),
        move_bytes_per_second=parse_size(move_rate),
    )
    endpoint = Endpoint(Role.MANAGER, name, listen, advertise, token)
    run_service(endpoint, wiring.manager(token, open_store, settings))


@serve.command()
def meta(
    data_dir: StoreDirectory = None,
    config: Config = None,
    listen: Listen = _ANY_PORT,
    advertise: Advertise = None,
    name: Name = None,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    engine: Engine = EMBEDDED,
    session_seconds: SessionSeconds = 30.0,
) -> None:
    """Serve names, attributes and sessions."""
    open_store = choose_engine(engine).opener("meta", data_dir)

    from emberfs.cli.services import wiring
    from emberfs.cli.services.process import Endpoint, run_service
    from emberfs.client.credentials import resolve
    from emberfs.meta.settings import MetaSettings

    addresses, token = resolve(cluster, token)
    endpoint = Endpoint(Role.META, name, listen, advertise, token)
    settings = MetaSettings(session_seconds=session_seconds)
    run_service(endpoint, wiring.meta(addresses, token, open_store, settings))


@serve.command()
def storage(
    data_dir: DiskDirectory,
    config: Config = None,
    listen: Listen = _ANY_PORT,
    advertise: Advertise = None,
    name: Name = None,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    capacity: Capacity = None,
    direct: Direct = False,
    host: Host = "",
    rack: Rack = "",
) -> None:
    """Store chunks on one disk."""
    capacity_bytes = None if capacity is None else parse_size(capacity)
    data_dir = data_dir.resolve()

    from emberfs.cli.services import wiring
    from emberfs.cli.services.process import Endpoint, run_service
    from emberfs.client.credentials import resolve

    addresses, token = resolve(cluster, token)
    if name is None:
        # An empty disk under a known name replaces the old one, so the name follows the place.
        name = printable(f"{socket.gethostname()}:{data_dir}")
    endpoint = Endpoint(Role.STORAGE, name, listen, advertise, token)
    place = _domain("host", host), _domain("rack", rack)
    run_service(endpoint, wiring.storage(addresses, token, data_dir, capacity_bytes, direct, place))


def _domain(kind: str, name: str) -> str:
    """In one letter case, so that two spellings of a host cannot pass for two hosts."""
    if not name.isprintable() or len(name.encode()) > 255:
        raise SetupError(f"{name!r} cannot name a {kind}; use up to 255 bytes of printable text")
    return name.strip().lower()
