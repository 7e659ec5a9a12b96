"""The flags that every command which reaches a cluster has.

Each stands for a variable, which the library and any process that the command starts then read.
"""

import os
from typing import Annotated, Any

import typer

TOKEN_FILE_VARIABLE = "EMBERFS_TOKEN_FILE"
PATHS = ("token_file", "tls_ca", "tls_cert", "tls_key")
_SERVICES_ONLY = ("tls_cert", "tls_key")
_SOURCES = ("DEFAULT", "DEFAULT_MAP", "ENVIRONMENT", "COMMANDLINE")
"""From the weakest to the strongest."""


def _flag(name: str, metavar: str, meaning: str) -> Any:
    variable = f"EMBERFS_{name.upper().replace('-', '_')}"
    return typer.Option(
        f"--{name}", envvar=variable, metavar=metavar, help=meaning, rich_help_panel="Network"
    )


def _declared(
    token_file: Annotated[str, _flag("token-file", "FILE", "Holds the token.")] = "",
    tls_ca: Annotated[str, _flag("tls-ca", "FILE", "Use TLS, and trust this authority.")] = "",
    tls_cert: Annotated[str, _flag("tls-cert", "FILE", "The listener's certificate.")] = "",
    tls_key: Annotated[str, _flag("tls-key", "FILE", "That certificate's key.")] = "",
    transport: Annotated[str, _flag("transport", "KIND", "auto, tcp or rdma. Default: auto.")] = "",
    rdma_device: Annotated[str, _flag("rdma-device", "NAME", "Default: detected.")] = "",
    rdma_port: Annotated[str, _flag("rdma-port", "N", "Default: detected.")] = "",
    rdma_gid: Annotated[str, _flag("rdma-gid", "N", "The GID's index. Default: detected.")] = "",
) -> None:
    """Only its signature is used."""


def attach(command: Any, *, serves: bool = False) -> None:
    """To a built command, or to each of a group's."""
    serves |= command.name in ("serve", "up", "mount")
    for each in getattr(command, "commands", {}).values():
        attach(each, serves=serves)
    takes_token = any(parameter.name == "token" for parameter in command.params)
    if not takes_token and command.name != "up":
        return
    holder = typer.Typer(add_completion=False)
    holder.command()(_declared)
    left_out = (*(() if serves else _SERVICES_ONLY), *(() if takes_token else ("token_file",)))
    flags = [flag for flag in typer.main.get_command(holder).params if flag.name not in left_out]
    command.params += flags
    invoke = command.invoke

    def export_and_invoke(context: typer.Context) -> Any:
        for flag in flags:
            if value := context.params.pop(str(flag.name)).strip():
                # A detached copy runs in another directory.
                path = os.path.abspath(os.path.expanduser(value))
                os.environ[str(flag.envvar)] = path if flag.name in PATHS else value
        if takes_token and _strength(context, "token_file") > _strength(context, "token"):
            from emberfs.client.credentials import read_token_file

            context.params["token"] = read_token_file(os.environ.get(TOKEN_FILE_VARIABLE, ""))
        return invoke(context)

    command.invoke = export_and_invoke


def _strength(context: typer.Context, name: str) -> int:
    source = context.get_parameter_source(name)
    return _SOURCES.index(source.name) if source else 0
