"""The example, the manual's code and the benchmark."""

import re
import runpy
import sys
from pathlib import Path, PurePosixPath

import pytest

from emberfs.bench.checkpoint import Job
from emberfs.bench.pattern import WrongDataError
from emberfs.bench.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

REPOSITORY = Path(__file__).parents[3]
TINY = Settings(size_bytes=1 << 20, seconds=0.01)


@pytest.fixture
def default_cluster(cluster, monkeypatch):
    monkeypatch.setenv("EMBERFS_CLUSTER", cluster.url)
    monkeypatch.setenv("EMBERFS_TOKEN", cluster.token)


def test_the_example_resumes_to_the_loss_of_an_unbroken_run(
    default_cluster, root, monkeypatch, capsys
):
    def run(name, steps):
        monkeypatch.setattr(sys, "argv", ["", f"{root}/{name}", "--steps", str(steps)])
        runpy.run_path(str(REPOSITORY / "examples/checkpoint.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    run("broken", 10)
    resumed, unbroken = run("broken", 30), run("unbroken", 30)
    assert resumed == ["starting after step 10", *unbroken[2:]]
    assert resumed[-1] == "kept steps [20, 30]"


def test_the_manuals_code_runs(default_cluster, root):
    manual = (REPOSITORY / "docs/checkpoints.md").read_text().replace('"/runs', f'"{root}')
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(blocks) == 3
    exec("\n".join(blocks), {})


def test_the_benchmark_keeps_one_checkpoint_and_notices_wrong_data(fs, root):
    fs.mkdir(root)
    job = Job(fs, PurePosixPath(root), TINY)
    job.prepare()
    results = [result for _ in range(2) for step in job.steps() for result in step()]
    assert [result.name for result in results] == ["checkpoint_save", "checkpoint_load"] * 2
    (folder,) = fs.listdir(root)
    with fs.open(f"{root}/{folder}/{fs.listdir(f'{root}/{folder}')[-1]}", "r+b") as data:
        assert data.stat().st_size == TINY.size_bytes
        data.write(bytes(8))
    with pytest.raises(WrongDataError, match="embedding"):
        job.load()


def test_the_benchmark_uses_torchs_own_storage_on_a_directory(tmp_path):
    job = Job(None, PurePosixPath(tmp_path), TINY)
    job.prepare()
    (saved,), (loaded,) = (step() for step in job.steps())
    assert "FileSystemWriter" in saved.method and "FileSystemReader" in loaded.method
    assert len(list(tmp_path.glob("*/.metadata"))) == 1
