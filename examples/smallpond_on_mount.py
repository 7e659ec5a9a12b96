"""smallpond, with its input, shuffle and output on a mount. docs/graysort.md says what to install.

python examples/smallpond_on_mount.py ~/ember
"""

import argparse
import atexit
import os
import tempfile
from pathlib import Path

# Ray reads these as it is imported. The second keeps it on loopback, on Linux too.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import duckdb
import ray
import smallpond

ROWS, USERS, FILES = 400_000, 1000, 4


def total_by_user(folder: Path, ray_address: str) -> None:
    (folder / "events").mkdir()
    for number in range(FILES):
        events = duckdb.sql(
            f"SELECT i % {USERS} AS user_id, i AS amount FROM range({number}, {ROWS}, {FILES}) t(i)"
        )
        events.write_parquet(str(folder / "events" / f"{number}.parquet"))

    session = smallpond.init(data_root=str(folder / "work"), ray_address=ray_address)
    try:
        events = session.read_parquet(str(folder / "events" / "*.parquet"))
        shuffled = events.repartition(FILES, hash_by="user_id")
        query = "SELECT user_id, sum(amount)::BIGINT AS total FROM {0} GROUP BY user_id"
        session.partial_sql(query, shuffled).write_parquet(str(folder / "totals"))
    finally:
        atexit.unregister(session.shutdown)  # By then its folder is gone.
        session.shutdown()

    totals = duckdb.read_parquet(str(folder / "totals" / "*.parquet"))
    found = totals.aggregate("count(*), sum(total)").fetchone()
    if found != (USERS, sum(range(ROWS))):
        raise SystemExit(f"error: the count of users and their total are wrong: {found}")
    print(f"smallpond shuffled {ROWS:,} rows into the right totals for {USERS:,} users")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs a smallpond job on a mount.")
    parser.add_argument("mount", type=Path, help="a directory on a mount")
    mount = parser.parse_args().mount.absolute()
    if not mount.is_dir():
        parser.error(f"{mount} is not a directory; make one, and run `emberfs mount` on it")
    # Left to itself, smallpond starts a Ray whose dashboard listens on every interface.
    with (
        ray.init("local", include_dashboard=False) as local,
        tempfile.TemporaryDirectory(prefix="smallpond-", dir=mount) as scratch,
    ):
        total_by_user(Path(scratch), local.address_info["gcs_address"])
