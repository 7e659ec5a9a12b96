"""emberfs as mount(8) runs it: `SOURCE PATH -o OPTIONS`.

The type fuse.emberfs leads here through mount.fuse3, and the type emberfs through a link named
/sbin/mount.emberfs.
"""

import os
from pathlib import Path
from typing import Annotated

import typer

from emberfs.address import parse_cluster_url
from emberfs.cli import background
from emberfs.cli.mount import serve_mount
from emberfs.cli.options import BackgroundOption
from emberfs.client.credentials import read_token_file, resolve
from emberfs.client.failures import TokenError
from emberfs.errors import SetupError
from emberfs.fuse.options import KERNEL_FLAGS, MountOptions

_OPPOSITES = {"rw": "ro", "exec": "noexec", "async": "sync"}
# Meant for mount(8) or systemd, or about what a mount fixes: it is always nosuid, nodev and
# noatime. mount.fuse3 adds suid and dev unasked, so they cannot be refused.
_IGNORED = {"", "defaults", "_netdev", "nofail", "default_permissions", "comment", "loud", "silent"}
_IGNORED |= {
    prefix + name
    for prefix in ("", "no")
    for name in (
        *("auto", "user", "users", "owner", "group", "suid", "dev", "iversion", "mand"),
        *("atime", "diratime", "relatime", "strictatime", "lazytime"),
    )
}


def fstab(
    source: Annotated[str, typer.Argument(metavar="URL")],
    path: Annotated[Path, typer.Argument(metavar="PATH")],
    listed: Annotated[str, typer.Option("-o", metavar="OPTIONS")] = "",
    sloppy: Annotated[bool, typer.Option("-s", help="Ignore unknown options.")] = False,
    fake: Annotated[bool, typer.Option("-f", help="Check the options, and stop.")] = False,
    no_mtab: Annotated[bool, typer.Option("-n", hidden=True)] = False,
    verbose: Annotated[bool, typer.Option("-v", hidden=True)] = False,
    kind: Annotated[str, typer.Option("-t", hidden=True)] = "",
    in_background: BackgroundOption = False,
) -> None:
    """Mount the cluster at URL on PATH, in the background."""
    parse_cluster_url(source)
    options, settings = parse_options(source, listed, sloppy=sloppy)
    path = Path(os.path.realpath(path))
    # mount(8) passes on no environment, so these options stand for their variables.
    os.environ |= {f"EMBERFS_{name.upper()}": value for name, value in settings.items()}
    token_file = settings.get("token_file", "")
    token = read_token_file(token_file)
    try:
        addresses, token = resolve(source, token)
        if in_background:
            serve_mount(path, addresses, token, options, in_background=True)
        elif not fake:
            background.start([source, str(path), "-o", listed, *["-s"] * sloppy], {})
    except TokenError:
        raise SetupError(
            f"the token for {source} is {'wrong' if token_file else 'missing or wrong'};"
            " put the cluster's token in a file, and name that in the option token_file=PATH"
        ) from None


def parse_options(source: str, listed: str, *, sloppy: bool) -> tuple[MountOptions, dict[str, str]]:
    """The mount's options, and the network's. Of two that disagree, the later counts."""
    flags: set[str] = set()
    cache_seconds, metrics = 0.0, ""
    settings: dict[str, str] = {}
    for option in listed.split(","):
        name, _, value = option.partition("=")
        if option in (*KERNEL_FLAGS, "ro", "allow_other"):
            flags.add(option)
        elif option in _OPPOSITES:
            flags.discard(_OPPOSITES[option])
        elif name == "cache_seconds":
            try:
                cache_seconds = float(value)
            except ValueError:
                raise SetupError(f"{option} is not a number; write cache_seconds=30") from None
        elif name == "metrics":
            metrics = value
        elif name in ("token_file", "tls_ca", "tls_cert", "tls_key"):
            if not os.path.isabs(value):
                raise SetupError(f"{option} is not an absolute path; begin it with /")
            settings[name] = value
        elif name in ("transport", "rdma_device", "rdma_port", "rdma_gid"):
            settings[name] = value
        elif name == "token":
            raise SetupError("every user can read a mount's options; use token_file=PATH")
        elif name == "remount":
            raise SetupError("a running mount keeps its options; unmount it and mount it again")
        elif not (sloppy or name in _IGNORED or name.lower().startswith("x-")):
            raise SetupError(
                f"there is no mount option {name}; besides the generic ones there are"
                " token_file=PATH, tls_ca=PATH, transport=KIND, cache_seconds=N, metrics=HOST:PORT"
                " and allow_other"
            )
    options = MountOptions(
        cache_seconds=cache_seconds,
        allow_other="allow_other" in flags,
        read_only="ro" in flags,
        kernel_flags=tuple(flag for flag in KERNEL_FLAGS if flag in flags),
        source=source,
        metrics=metrics,
    )
    return options, settings
