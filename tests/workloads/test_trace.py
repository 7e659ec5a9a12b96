import json
import re
from pathlib import Path

import torch

import emberfs


def test_a_call_lies_within_the_profiled_range_that_made_it(cluster, tmp_path):
    with cluster.connect() as fs, emberfs.trace() as trace, torch.profiler.profile() as profile:
        for number in range(3):
            with torch.profiler.record_function(f"step {number}"):
                # They keep the call clear of the ends, where the two clocks' rounding differs.
                torch.ones(1 << 20).sum()
                fs.stat("/")
                torch.ones(1 << 20).sum()
    trace.save(tmp_path / "merged.json", profile=profile)
    events = json.loads((tmp_path / "merged.json").read_text())["traceEvents"]
    steps = sorted((e for e in events if e["name"].startswith("step ")), key=lambda e: e["ts"])
    calls = [event for event in events if event["name"] == "emberfs.stat"]
    assert len(steps) == 3
    for step, call in zip(steps, calls, strict=True):
        assert (step["pid"], step["tid"]) == (call["pid"], call["tid"])
        assert step["ts"] < call["ts"] < call["ts"] + call["dur"] < step["ts"] + step["dur"]


def test_the_manuals_example_runs(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMBERFS_CLUSTER", cluster.url)
    monkeypatch.setenv("EMBERFS_TOKEN", cluster.token)
    page = (Path(__file__).parents[2] / "docs" / "tracing.md").read_text()
    exec(re.search("```python(.*?)```", page, re.DOTALL)[1], {})
    names = {event["name"] for event in json.loads(Path("merged.json").read_text())["traceEvents"]}
    assert {"aten::mul", "emberfs.write_files", "Storage/Write"} <= names
