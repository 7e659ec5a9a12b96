"""Generates records on the cluster, sorts them and validates the result."""

import argparse
from secrets import token_hex

import emberfs
from emberfs.workloads import graysort

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--records", type=int, default=1_000_000, help="of 100 bytes each")
parser.add_argument("--workers", type=int, help="default: one for each CPU")
parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster, such as `auto`")
arguments = parser.parse_args()

if arguments.ray:
    import ray

    ray.init(arguments.ray)
where = {"workers": arguments.workers, "ray": bool(arguments.ray)}

with emberfs.connect() as fs:
    folder = f"/graysort-{token_hex(4)}"
    fs.mkdir(folder)
    try:
        expected = graysort.generate(fs, f"{folder}/input", arguments.records, **where)
        report = graysort.sort(fs, f"{folder}/input", f"{folder}/output", **where)
        graysort.validate(fs, f"{folder}/output", expected, **where)
    finally:
        fs.rmtree(folder)

print(f"{report.records:,} records in {report.partitions} partitions are valid")
print(f"{report.gib_per_minute:.2f} GiB per minute with {report.workers} workers")
print(f"peak memory of a worker: {report.peak_memory_bytes >> 20} MiB")
