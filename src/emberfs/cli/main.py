"""The entry point: finds the command, runs it, and turns whatever goes wrong into one line."""

import importlib
import io
import os
import signal
import sys
import traceback
from typing import Annotated, NoReturn

from emberfs.cli.secrets import hide_from_process_list

# Each is a module here, with a function or a typer application of the same name.
COMMANDS = {
    "Cluster": ("up", "down", "env", "status", "mount", "serve", "token"),
    "Files": ("ls", "stat", "cat", "cp", "mv", "rm", "mkdir", "du", "layout"),
    "Disks": ("drain", "hold"),
    "Checking": ("doctor", "fsck", "scrub", "recover"),
    "Backup": ("dump", "load"),
    "Measuring": ("top", "bench"),
}


def main() -> NoReturn:
    hide_from_process_list()
    _fill_closed_streams()
    # NumPy would start a thread per core in every service, for algebra that none of them does.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            status = _run(sys.argv[1:] or ["--help"])
        finally:
            _flush_output()
    except (Exception, KeyboardInterrupt) as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        from emberfs.cli.failures import report

        if os.environ.get("EMBERFS_DEBUG"):
            traceback.print_exc()
        status = report(error)
    sys.exit(status)


def _fill_closed_streams() -> None:
    """Otherwise a socket or a data file would get the number, and what is printed there."""
    # Read-only, so that output still fails rather than vanish.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _run(arguments: list[str]) -> int:
    import typer

    from emberfs.cli import network_flags

    app = typer.Typer(
        add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}
    )

    @app.callback(invoke_without_command=True)
    def emberfs(
        version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    ) -> None:
        """A distributed file system for AI training and inference."""
        if version:
            from importlib import metadata

            print("emberfs", metadata.version("emberfs"))
            raise typer.Exit

    panels = {name: panel for panel, names in COMMANDS.items() for name in names}
    if arguments[0].startswith("ember://") or os.path.basename(sys.argv[0]) == "mount.emberfs":
        # That is how mount(8) runs us.
        panels, arguments = {"fstab": "Cluster"}, ["fstab", *arguments]
    for name in arguments[:1] if arguments[0] in panels else panels:
        command = getattr(importlib.import_module(f"emberfs.cli.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, rich_help_panel=panels[name])
        else:
            app.command(name, rich_help_panel=panels[name])(command)

    # Not app(), which would answer usage errors, Ctrl-C and closed pipes in its own way.
    group = typer.main.get_command(app)
    network_flags.attach(group)
    try:
        with group.make_context("emberfs", arguments) as context:
            group.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    return 0


def _flush_output() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        # Otherwise the interpreter tries again as it exits, and complains by itself.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
