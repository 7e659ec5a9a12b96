"""Libraries that know nothing of emberfs."""

import subprocess
import sys
from pathlib import Path

import duckdb
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

FRAME = pd.DataFrame({"id": range(3000), "kind": ["a", "b c", "é"] * 1000})


def rows(frame):
    return sorted(zip(frame["id"], frame["kind"], strict=True))


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.csv", "a.csv.gz", "a.json.zip"])
def test_pandas(ember, folder, name):
    url, kind = f"ember://{folder}/new/{name}", name.split(".")[1]
    getattr(FRAME, f"to_{kind}")(url)
    assert ember.find(folder) == [f"{folder}/new/{name}"]
    assert rows(getattr(pd, f"read_{kind}")(url)) == rows(FRAME)


def test_pandas_partitions_with_storage_options(ember, folder, cluster, monkeypatch):
    monkeypatch.delenv("EMBERFS_CLUSTER")
    monkeypatch.setenv("EMBERFS_TOKEN", "wrong")
    url, options = f"{cluster.url}{folder}/set", {"token": cluster.token, "timeout": 30}
    FRAME.to_parquet(url, partition_cols=["kind"], storage_options=options)
    assert len(ember.ls(f"{folder}/set")) == 3
    assert rows(pd.read_parquet(url, storage_options=options)) == rows(FRAME)


def test_pyarrow(ember, folder):
    table = pa.Table.from_pandas(FRAME)
    pq.write_table(table, f"fsspec+ember://{folder}/one.parquet")
    assert pq.read_table(f"ember://{folder}/one.parquet", filesystem=ember).equals(table)
    layout = {"format": "parquet", "partitioning": ["kind"], "partitioning_flavor": "hive"}
    for _ in range(2):
        layout |= {"filesystem": ember, "existing_data_behavior": "delete_matching"}
        ds.write_dataset(table, f"{folder}/set", **layout)
    dataset = ds.dataset(f"{folder}/set", filesystem=ember, partitioning="hive")
    assert rows(dataset.to_table().to_pandas()) == rows(FRAME)
    assert dataset.count_rows(filter=ds.field("kind") == "é") == 1000


@pytest.mark.parametrize("named", [False, True])
def test_duckdb(ember, folder, cluster, named):
    url = f"{cluster.url if named else 'ember://'}{folder}"
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register_filesystem(fsspec.url_to_fs(url)[0])
        database.register("frame", FRAME)
        for target, options, source in (
            ("a.parquet", "FORMAT parquet", "a.parquet"),
            ("a.parquet", "FORMAT parquet", "a.parquet"),
            ("a.csv", "FORMAT csv", "*.csv"),
            ("set", "FORMAT parquet, PARTITION_BY (kind)", "set/**/*.parquet"),
        ):
            database.execute(f"COPY frame TO '{url}/{target}' ({options})")
            assert rows(database.sql(f"FROM '{url}/{source}'").df()) == rows(FRAME)
    assert ember.ls(folder, detail=False) == [
        f"{folder}/{n}" for n in ("a.csv", "a.parquet", "set")
    ]


@pytest.mark.parametrize("writer", ["csv", "parquet", "duckdb"])
def test_libraries_pass_on_a_failure_to_store(ember, folder, full_disks, writer):
    url = f"ember://{folder}/file"
    full_disks()
    with pytest.raises(Exception, match="No space"), duckdb.connect() as database:
        if writer == "duckdb":
            database.register_filesystem(ember)
            database.execute(f"COPY (SELECT 1) TO '{url}' (FORMAT parquet)")
        else:
            getattr(FRAME, f"to_{writer}")(url)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_distributed_checkpoint(ember, folder, monkeypatch):
    import torch
    import torch.distributed.checkpoint as dcp

    # For want of a descriptor torch syncs every disk of the host, and so other tests' data.
    monkeypatch.setattr("os.sync", lambda: None)
    url = f"ember://{folder}/step"
    for save in (dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()):
        saved = {"weight": torch.randn(300, 500), "bias": torch.randn(7).bfloat16()}
        save(saved, checkpoint_id=url)
        loaded = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
        dcp.load(loaded, checkpoint_id=url)
        assert all(torch.equal(saved[name], loaded[name]) for name in saved)
    assert ember.exists(f"{folder}/step/.metadata")


def test_example(cluster):
    command = [sys.executable, Path(__file__).parents[3] / "examples/dataframes.py"]
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "pyarrow counts 10000 English documents",
        "DuckDB kept 24000 of 30000 documents",
        "pandas reads 2400 for testing",
    ]
