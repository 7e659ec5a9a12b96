"""Options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_PORT = 7400
MAX_REPLICAS = 8
"""As in emberfs.chunk, which would make every command wait for NumPy to load."""

ClusterOption = Annotated[
    str | None,
    typer.Option(
        "--cluster",
        envvar="EMBERFS_CLUSTER",
        metavar="URL",
        help="ember://HOST:PORT,... naming the managers. Default: the running local cluster.",
    ),
]
TokenOption = Annotated[
    str | None,
    typer.Option(
        "--token",
        envvar="EMBERFS_TOKEN",
        metavar="TOKEN",
        help="The cluster's or a user's. Prefer the variable or a file: shells remember.",
    ),
]
DirectoryArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="Holds all of a local cluster's state.")
]
# Set only by background.start().
BackgroundOption = Annotated[bool, typer.Option("--background", hidden=True)]


def finite(value: float) -> float:
    """A callback for numbers with a range, which "nan" would slip through."""
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number")
    return value


TimeoutOption = Annotated[
    float,
    typer.Option(
        "--timeout",
        metavar="SECONDS",
        min=0.1,
        max=86400,
        callback=finite,
        help="How long to keep trying a cluster that does not answer.",
    ),
]
