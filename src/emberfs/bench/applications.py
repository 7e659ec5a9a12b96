"""Whole jobs, as users run them. Each is loaded on demand, since some need PyTorch."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import PurePosixPath
from typing import Protocol

from emberfs import Client
from emberfs.bench.settings import Settings, Workload
from emberfs.bench.target import Target, scratch_folder
from emberfs.bench.workloads import Measurement
from emberfs.errors import SetupError

Step = Callable[[], Sequence[Measurement]]


class Job(Protocol):
    """The class of this name in the workload's module, made as Job(client, folder, settings).

    Without a client it does the same job as people do without emberfs, on a local path, or raises
    SetupError. It works within `folder`, which exists and which the caller removes.
    """

    def prepare(self) -> None:
        """Writes the input, off the clock."""

    def steps(self) -> Sequence[Step]:
        """One round, in order. Each verifies what it reads, and none is served from a cache."""


def make_job(
    workload: Workload, client: Client | None, folder: PurePosixPath, settings: Settings
) -> Job:
    try:
        job: Job = import_module(f"emberfs.bench.{workload}").Job(client, folder, settings)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise SetupError(
            f"the workload {workload} needs PyTorch; run `pip install torch`"
        ) from None
    return job


def run(
    workload: Workload,
    target: Target,
    client: Client | None,
    parent: PurePosixPath,
    settings: Settings,
) -> list[Measurement]:
    with scratch_folder(target, parent) as folder:
        job = make_job(workload, client, folder, settings)
        job.prepare()
        return [result for step in job.steps() for result in step()]
