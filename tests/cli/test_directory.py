import itertools
import json
import os
import shutil

import pytest

from emberfs.cli.local.directory import MARKER, ClusterDirectory
from emberfs.cli.local.plan import Plan
from emberfs.errors import SetupError

PLAN = Plan(ports=dict(zip(Plan().roles(), itertools.count(7400), strict=False)))


class Crash(Exception):
    pass


def test_a_format_cut_short_at_any_step_is_finished_by_the_next(tmp_path, monkeypatch):
    def crash_after(steps, real):
        def step(*arguments, **options):
            if next(steps) <= 0:
                raise Crash
            return real(*arguments, **options)

        return step

    for survived in itertools.count():
        directory = ClusterDirectory(tmp_path / str(survived))
        directory.create()
        steps = itertools.count(survived, -1)
        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "mkdir"):
                patch.setattr(os, name, crash_after(steps, getattr(os, name)))
            try:
                directory.save(PLAN)
                break
            except Crash:
                pass
        if directory.read_plan() is None:
            directory.require_empty()
        directory.save(PLAN)
        assert directory.read_plan() == PLAN
        assert len(directory.token()) == 64
    assert survived > 10


@pytest.mark.parametrize(
    "change",
    [{"format": "1"}, {"storage": 4}, {"replicas": 0}, {"ports": []}, {"meta": 10**12}, {"x": 1}],
)
def test_a_damaged_marker_is_refused(tmp_path, change):
    directory = ClusterDirectory(tmp_path)
    directory.save(PLAN)
    marker = tmp_path / MARKER
    marker.write_text(json.dumps(json.loads(marker.read_text()) | change))
    with pytest.raises(SetupError, match="damaged"):
        directory.read_plan()


def test_a_copy_gets_a_token_of_its_own_once(tmp_path):
    original, copy = (ClusterDirectory(tmp_path / name) for name in ("c", "c \udcff"))
    original.create()
    original.save(PLAN)
    shutil.copytree(original.path, copy.path)
    tokens = [original.token()]
    for directory in (original, copy, copy):
        directory.save(PLAN)
        tokens.append(directory.token())
    assert tokens[0] == tokens[1] != tokens[2] == tokens[3]
