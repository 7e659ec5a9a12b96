"""The two headline workloads again in fio, in case Python or the checking holds a peer back."""

import json
from pathlib import Path

from benchmarks.driver import command
from emberfs.bench.target import MIB, ReadMode
from emberfs.bench.workloads import Measurement, Sample


def sequential(sample: Sample, mode: ReadMode) -> Measurement:
    request_bytes = min(mode.request_bytes, sample.size_bytes)
    read = _fio(sample, "--rw=read", f"--bs={request_bytes}", f"--direct={int(mode.direct)}")
    rate = read["bw_bytes"] / MIB
    return Measurement("read", rate, "MiB/s", read["runtime"] / 1000, f"fio, {mode.name}")


def random(sample: Sample, jobs: int, seconds: float) -> Measurement:
    read = _fio(
        sample,
        *("--rw=randread", "--bs=4k", "--direct=1", "--norandommap", "--randrepeat=0"),
        *(f"--numjobs={jobs}", "--time_based", f"--runtime={round(seconds * 1000)}ms"),
    )
    method = f"fio, {jobs} jobs"
    return Measurement("random", read["iops"], "reads/s", read["runtime"] / 1000, method)


def _fio(sample: Sample, *flags: str) -> dict[str, float]:
    output = command(
        *("fio", "--readonly", "--output-format=json", "--name=check", "--group_reporting"),
        *("--ioengine=psync", "--invalidate=1", f"--size={sample.size_bytes}", *flags),
        f"--filename={sample.path.name}",  # Bare, since fio splits paths at colons.
        cwd=Path(sample.path.parent),
    )
    return dict(json.loads(output[output.index("{") :])["jobs"][0]["read"])
