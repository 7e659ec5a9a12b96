"""`emberfs bench`."""

import signal
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

from emberfs.bench.settings import BASIC, Settings, Workload
from emberfs.cli.files.paths import cluster_path
from emberfs.cli.options import ClusterOption, TokenOption
from emberfs.cli.text import parse_size, print_columns, show_name, tell
from emberfs.errors import SetupError


def bench(
    directory: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Measure this directory instead of the API."),
    ] = None,
    path: Annotated[
        str | None,
        typer.Option(
            "--path", metavar="PATH", help="The cluster's directory to work in. Default: /."
        ),
    ] = None,
    only: Annotated[
        list[Workload] | None,
        typer.Option(
            case_sensitive=False,
            help="Run this workload; may be repeated. Default: the first four.",
        ),
    ] = None,
    size: Annotated[
        str, typer.Option("--size", metavar="SIZE", help="Of the large file, or a job's data.")
    ] = "1GiB",
    seconds: Annotated[
        float, typer.Option(metavar="N", help="How long random reads go on.")
    ] = Settings.seconds,
    files: Annotated[
        int, typer.Option(metavar="N", help="How many small files, of 4 KiB.")
    ] = Settings.files,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Processes for random reads and small files. Default: 1, or 16 with --dir.",
        ),
    ] = None,
    batch: Annotated[
        int, typer.Option(metavar="N", help="Random reads or small files in each API call.")
    ] = Settings.batch,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
) -> None:
    """Measure the Python API, or any directory, in a scratch folder; verify all that is read."""
    from emberfs.bench import applications, report, workloads
    from emberfs.bench.directory import DirectoryTarget
    from emberfs.bench.pattern import WrongDataError
    from emberfs.bench.target import Target

    settings = Settings(parse_size(size), seconds, files, jobs, batch)
    if directory is not None and path is not None:
        raise SetupError("--dir names a local directory and --path one in the cluster; give one")
    # So that these, too, remove the scratch folder.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)

    with ExitStack() as stack:
        target: Target
        client = None
        if directory is None:
            from emberfs import connect
            from emberfs.bench.api import ApiTarget

            client = stack.enter_context(connect(cluster, token=token))
            target = ApiTarget(client)
            parent = PurePosixPath(cluster_path("/" if path is None else path))
        else:
            target, parent = DirectoryTarget(), PurePosixPath(directory.absolute())
        try:
            basic = [each for each in only or BASIC if each in BASIC]
            results = workloads.run(target, parent, settings, basic) if basic else []
            for each in dict.fromkeys(only or ()):
                if each not in BASIC:
                    results += applications.run(each, target, client, parent, settings)
        except BaseException as error:
            for note in getattr(error, "__notes__", ()):
                tell("warning", note)
            if isinstance(error, WrongDataError):
                raise SetupError(f"{error}; check that file system before trusting it") from error
            raise

    name = f"ember://{parent}" if directory is None else str(parent)
    if as_json:
        print(report.as_json(name, settings.size_bytes, results))
    else:
        print(f"Measured {show_name(name)}; all that was read was verified.\n")
        print_columns(report.as_rows(results), right={1})
