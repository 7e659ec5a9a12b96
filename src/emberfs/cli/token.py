"""`emberfs token`."""

import asyncio
import json
import os
import pwd
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import counted, parse_seconds, print_columns, printable, show_time
from emberfs.errors import SetupError
from emberfs.net.tokens import REVOCATION_SECONDS, issue
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Empty, Identity
from emberfs.proto.manager_pb2 import TokenIds, TokenRecord

if TYPE_CHECKING:
    from emberfs.admin.cluster import Cluster

T = TypeVar("T")

token = typer.Typer(help="Create, list and revoke users' tokens. Needs the cluster's own token.")

MAX_ID = (1 << 32) - 2


def _number(meaning: str) -> object:
    return typer.Option(metavar="N", min=0, max=MAX_ID, help=meaning)


@token.command()
def create(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A user here, or with --uid a label.")
    ],
    uid: Annotated[int | None, _number("Default: that of the user NAME.")] = None,
    gid: Annotated[int | None, _number("Default: that of the user NAME, or the uid.")] = None,
    groups: Annotated[
        str | None, typer.Option(metavar="N,N", help="Further groups. Default: those of NAME.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="TIME", help="As 12h or 90d. Default: never.")
    ] = None,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """Print a new token that acts as one user. It is not stored, so it cannot be shown again."""
    if not name.isprintable():
        raise SetupError(f"{name!r} cannot name a token; use printable text")
    identity = _identity(name, uid, gid, groups)
    now = int(time.time())
    end = 0 if expires is None else now + parse_seconds(expires)
    record = TokenRecord(identity=identity, name=name, created=now, expires=end)
    _, secret = _run(cluster, token, timeout, lambda it: it.ask_manager(methods.ADD_TOKEN, record))
    print(issue(secret, identity))


@token.command("list")
def list_tokens(
    as_json: Annotated[bool, typer.Option("--json", help="For scripts.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """List the tokens that are in force, oldest first."""
    records, _ = _run(cluster, token, timeout, _records)
    if as_json:
        print(json.dumps([_document(record) for record in records], indent=2))
        return
    rows = [["ID", "NAME", "UID", "GROUPS", "CREATED", "EXPIRES"]]
    for record in records:
        who = record.identity
        groups = ",".join(map(str, dict.fromkeys([who.gid, *who.groups])))
        times = [
            show_time(at * 10**9) if at else "never" for at in (record.created, record.expires)
        ]
        rows.append([_id_of(record), printable(record.name), str(who.uid), groups, *times])
    print_columns(rows)


@token.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="ID|NAME", help="A name means all that have it.")],
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """End a token. Once this returns, no service accepts it, even for files that are open."""

    async def find_and_revoke(admin: "Cluster") -> int:
        records = await _records(admin)
        found = [record for record in records if _id_of(record) == which.lower()]
        found = found or [record for record in records if record.name == which]
        if not found:
            # It is not repeated, in case it is the token itself.
            raise SetupError("no token has that id or name; see `emberfs token list`")
        ids = TokenIds(ids=[record.identity.token for record in found])
        await admin.ask_manager(methods.REVOKE_TOKENS, ids)
        await asyncio.sleep(REVOCATION_SECONDS)
        return len(found)

    count, _ = _run(cluster, token, timeout, find_and_revoke)
    print(f"Revoked {counted(count, 'token')}.")


def _run(
    url: str | None, secret: str | None, timeout: float, work: Callable[["Cluster"], Awaitable[T]]
) -> tuple[T, str]:
    """The result, and the cluster's token."""
    from emberfs.admin.cluster import Cluster
    from emberfs.client.credentials import resolve
    from emberfs.runtime import Runtime

    addresses, found = resolve(url, secret)

    async def run() -> T:
        async with Cluster(Runtime(), addresses, found, timeout) as admin:
            return await work(admin)

    return asyncio.run(run()), found


async def _records(admin: "Cluster") -> list[TokenRecord]:
    reply = await admin.ask_manager(methods.LIST_TOKENS, Empty())
    return sorted(reply.tokens, key=lambda record: (record.created, record.name))


def _identity(name: str, uid: int | None, gid: int | None, groups: str | None) -> Identity:
    others = [] if groups is None else _parse_groups(groups)
    if uid is None:
        try:
            user = pwd.getpwnam(name)
        except KeyError:
            raise SetupError(f"this machine has no user {name!r}; pass --uid") from None
        uid, gid = user.pw_uid, user.pw_gid if gid is None else gid
        others = os.getgrouplist(name, gid) if groups is None else others
    gid = uid if gid is None else gid
    number = secrets.randbelow((1 << 64) - 1) + 1
    return Identity(token=number, uid=uid, gid=gid, groups=sorted(set(others) - {gid}))


def _parse_groups(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not all(re.fullmatch("[0-9]{1,10}", part) and int(part) <= MAX_ID for part in parts):
        raise SetupError(f"{text!r} is not a list of group ids; write numbers, as in 100,2000")
    return [int(part) for part in parts]


def _id_of(record: TokenRecord) -> str:
    return f"{record.identity.token:016x}"


def _document(record: TokenRecord) -> dict[str, object]:
    return {
        "id": _id_of(record),
        "name": record.name,
        "uid": record.identity.uid,
        "gid": record.identity.gid,
        "groups": list(record.identity.groups),
        "created": record.created,
        "expires": record.expires or None,
    }
