import json
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"


def test_a_killed_run_resumes_to_the_same_losses_and_writes_a_merged_trace(cluster, tmp_path):
    command = [sys.executable, EXAMPLE, "--trace", tmp_path / "trace.json"]
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.search(r"from ([\d.]+) to (\d+\.\d+)", done.stdout).groups())
    assert last < first - 1
    # The save of step 30 may still have been under way.
    assert re.search(r"Resumed at step (21|31),", done.stdout)
    assert "Every loss on both ranks is the same" in done.stdout

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    def places(name):
        return {(event["pid"], event["tid"]) for event in events if event.get("name") == name}

    [(rank, thread)] = places("aten::addmm")
    assert any(pid != rank for pid, _ in places("emberfs.readinto_ranges")), "a worker's reads"
    assert any(pid == rank and tid != thread for pid, tid in places("emberfs.rename")), "a save"
