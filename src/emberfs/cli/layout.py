"""`emberfs layout`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from emberfs.cli.files.session import TIMEOUT_SECONDS, run_on_each
from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import parse_size, print_columns, show_size
from emberfs.errors import SetupError

if TYPE_CHECKING:
    from emberfs.aio import Client

_MOST = 2**32 - 1  # What a request can carry; the cluster applies the real limits.


def layout(
    path: Annotated[str, typer.Argument(metavar="PATH", help="/path or ember:///path.")],
    chunk_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The pieces that a file is cut into.")
    ] = None,
    stripe: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=_MOST, help="Chains that a file spans.")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(metavar="R", min=1, max=_MOST, help="Copies of each chunk.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = TIMEOUT_SECONDS,
) -> None:
    """Show a layout, or set the one that a directory's new files get."""
    chunk_bytes = None if chunk_size is None else parse_size(chunk_size)
    if chunk_bytes and chunk_bytes > _MOST:
        raise SetupError(f"a chunk of {show_size(chunk_bytes)} is too large; try a few MiB")

    async def apply(fs: "Client", path: str) -> None:
        if chunk_bytes or stripe or replicas:
            await fs.set_layout(path, chunk_bytes=chunk_bytes, stripe=stripe, replicas=replicas)
        found = await fs.layout(path)
        counts = {"stripe": found.stripe, "replicas": found.replicas}
        if as_json:
            print(json.dumps({"chunk_bytes": found.chunk_bytes, **counts}))
        else:
            rows = [[f"{name}:", str(count)] for name, count in counts.items()]
            print_columns([["chunk size:", show_size(found.chunk_bytes)], *rows])

    run_on_each(cluster, token, timeout, [path], apply)
