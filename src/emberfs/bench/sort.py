"""GraySort, with all input, intermediate and output data on the cluster."""

import secrets
from collections.abc import Sequence
from pathlib import PurePosixPath

from emberfs import Client
from emberfs.bench.applications import Step
from emberfs.bench.pattern import WrongDataError
from emberfs.bench.settings import Settings
from emberfs.bench.target import MIB
from emberfs.bench.workloads import Measurement
from emberfs.errors import SetupError
from emberfs.workloads import graysort


class Job:
    """One whole sort a round, however long it takes."""

    def __init__(self, client: Client | None, folder: PurePosixPath, settings: Settings) -> None:
        if client is None:
            raise SetupError("the workload sort runs only on the Python API; leave out --dir")
        self._client = client
        self._input, self._output = folder / "input", folder / "output"
        self._records = -(-settings.size_bytes // graysort.RECORD_BYTES)
        self._workers = settings.jobs

    def prepare(self) -> None:
        seed = secrets.randbits(64)
        self._expected = graysort.generate(
            self._client, self._input, self._records, seed=seed, workers=self._workers
        )

    def steps(self) -> Sequence[Step]:
        return [self._sort]

    def _sort(self) -> Sequence[Measurement]:
        report = graysort.sort(self._client, self._input, self._output, workers=self._workers)
        try:
            graysort.validate(self._client, self._output, self._expected, workers=self._workers)
        except graysort.ValidationError as error:
            raise WrongDataError(str(error)) from error
        self._client.rmtree(self._output)
        workers = "1 worker" if report.workers == 1 else f"{report.workers} workers"
        method = (
            f"{workers}, peak memory {report.peak_memory_bytes / MIB:.0f} MiB each; "
            "durable; validated off the clock"
        )
        return [Measurement("sort", report.gib_per_minute, "GiB/min", report.seconds, method)]
