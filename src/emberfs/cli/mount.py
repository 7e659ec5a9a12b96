"""`emberfs mount`."""

import logging
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from emberfs.address import SCHEME
from emberfs.cli import background
from emberfs.cli.logs import keep_trimmed, log_to_stderr
from emberfs.cli.options import BackgroundOption, ClusterOption, TokenOption, finite
from emberfs.cli.text import printable
from emberfs.fuse.options import MAX_CACHE_SECONDS, MountOptions

log = logging.getLogger(__name__)


def mount(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="The directory to mount on.")],
    cache_seconds: Annotated[
        float,
        typer.Option(
            metavar="N",
            min=0,
            max=MAX_CACHE_SECONDS,
            callback=finite,
            help="Cache names this long; other clients' changes may show that much later.",
        ),
    ] = 0,
    allow_other: Annotated[bool, typer.Option("--allow-other", help="Let other users in.")] = False,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse changes.")] = False,
    metrics: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics there.")
    ] = "",
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background; return once it is mounted.")
    ] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    in_background: BackgroundOption = False,
) -> None:
    """Mount the cluster on PATH, until it is unmounted."""
    from emberfs.client.credentials import resolve

    path = Path(os.path.realpath(path))
    addresses, token = resolve(cluster, token)
    url = SCHEME + ",".join(addresses)
    if detach:
        arguments = ["mount", str(path), f"--cache-seconds={cache_seconds}"]
        arguments += ["--allow-other"] * allow_other + ["--read-only"] * read_only
        arguments += [f"--metrics={metrics}"] * bool(metrics)
        background.start(arguments, {"EMBERFS_CLUSTER": url, "EMBERFS_TOKEN": token})
        _greet(path)
    else:
        options = MountOptions(
            cache_seconds=cache_seconds,
            allow_other=allow_other,
            read_only=read_only,
            source=url,
            metrics=metrics,
        )
        serve_mount(path, addresses, token, options, in_background=in_background)


def serve_mount(
    path: Path, addresses: Sequence[str], token: str, options: MountOptions, *, in_background: bool
) -> None:
    from emberfs.fuse.mount import run

    def on_ready(metrics_address: str) -> None:
        if in_background:
            state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
            log_file = Path(state, "emberfs", "mount.log")
            background.announce_ready(log_file)
            keep_trimmed(log_file)
        else:
            _greet(path)
        log_to_stderr(f"mount:{path}")
        if metrics_address:
            log.info("serving metrics on %s", metrics_address)

    run(path, addresses, token, options, on_ready)


def _greet(path: Path) -> None:
    quoted = printable(shlex.quote(str(path)))
    unmount = "umount" if os.geteuid() == 0 else "fusermount3 -u"
    print(f"Mounted on {quoted}. End it with: {unmount} {quoted}", flush=True)
