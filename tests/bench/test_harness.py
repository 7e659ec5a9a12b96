"""The logic of `make bench`, with stand-ins for the file systems."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.compare import page, schedule
from benchmarks.compare.chart import chart
from benchmarks.compare.entrant import Entrant, Method, Work
from benchmarks.compare.record import Record, Run
from benchmarks.compare.rows import API, MACHINE, MOUNT, RIVALS, Row
from benchmarks.compare.tables import report, split_report
from benchmarks.compare.verdicts import doubts, verdicts
from benchmarks.growth import nodes
from benchmarks.growth.crowd import share_within
from benchmarks.growth.estimate import estimate
from emberfs.errors import SetupError

GIB = 1 << 30


def runs(row, system, *seconds, method="only", disk_bytes=0, network_bytes=GIB):
    return [
        Run(row, system, method, number, GIB // 4096, GIB, each, 1, 2, disk_bytes, network_bytes)
        for number, each in enumerate(seconds)
    ]


def record_of(*groups):
    return Record("a machine", "some settings", [run for group in groups for run in group])


def test_a_target_is_held_against_the_best_median_of_any_peer_by_any_method(tmp_path):
    record_of(
        runs(Row.READ_WARM, API, 1, 1, 2),
        runs(Row.READ_WARM, MOUNT, 6, 6, 6),
        runs(Row.READ_WARM, "MooseFS", 0.1, 9, 9),
        runs(Row.READ_WARM, "GlusterFS", 8, 8, 8),
        runs(Row.READ_WARM, "GlusterFS", 3, 3, 3, method="better"),
        runs(Row.READ_WARM, MACHINE, 0.5, 0.5, 0.5),
    ).save(tmp_path / "saved")
    record = Record.load(tmp_path / "saved")
    text = report(record)
    assert "| GlusterFS | 3.00 (1.50 to 3.00) | 2.5 | met, without SeaweedFS |" in text
    assert "| GlusterFS | 0.50 (0.50 to 0.50) | 1.5 | **missed** |" in text
    assert "| loopback sendfile | 0.50 (0.25 to 0.50) | 0.75 | **missed** |" in text
    assert "s for each GiB | 1.00 / 2.00 |" in text
    words = list(ElementTree.fromstring(chart(record)).itertext())
    assert words.count("target missed") == 2


def test_new_figures_replace_the_old_ones_and_nothing_else(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(f"before\n{page.BEGIN}\nold\n{page.END}\nafter\n")
    page.put_figures(path, "new\n")
    assert path.read_text() == f"before\n{page.BEGIN}\n\nnew\n\n{page.END}\nafter\n"

    path.write_text(f"before\n{page.BEGIN}\nprose\n")
    with pytest.raises(SetupError, match="no place for figures"):
        page.put_figures(path, "new\n")
    assert path.read_text().endswith("prose\n")


def test_the_docs_show_the_recorded_run():
    docs = Path(__file__).parents[2] / "docs"
    details, results = split_report(Record.load(docs / "bench.json"))
    assert (docs / "bench.md").read_text(encoding="utf-8") == details
    assert results in (docs / "performance.md").read_text(encoding="utf-8")


def test_a_longer_latency_is_a_loss_and_durable_writes_are_held_against_the_durable_peer():
    record = record_of(
        runs(Row.LATENCY, MOUNT, 2),
        runs(Row.LATENCY, "MooseFS", 1),
        runs(Row.WRITE, MOUNT, 2),
        runs(Row.WRITE, "SeaweedFS", 1),
        runs(Row.WRITE, "GlusterFS", 4),
    )
    assert [(each.against, each.ratio, each.met) for each in verdicts(record)] == [
        ("MooseFS", 0.5, False),
        ("GlusterFS", 2, True),
    ]


@pytest.mark.parametrize("row", [Row.RANDOM_WARM, Row.STAT])
def test_a_win_that_did_not_cross_the_network_is_void(row):
    peers = [runs(row, name, 9) for name in RIVALS]
    assert [each.met for each in verdicts(record_of(runs(row, MOUNT, 1), *peers))] == [True]
    record = record_of(runs(row, MOUNT, 1, network_bytes=GIB // 1000), *peers)
    assert [each.met for each in verdicts(record)] == [False]
    assert "the client had some cached" in report(record)


def test_a_cold_row_from_memory_and_a_warm_row_from_the_disk_are_doubted():
    record = record_of(runs(Row.READ_COLD, API, 1), runs(Row.READ_WARM, API, 1, disk_bytes=GIB))
    assert [doubt.rpartition("so ")[2] for doubt in doubts(record)] == [
        "it was not cold",
        "it was not warm",
    ]


class StandIn(Entrant):
    def __init__(self, name, broken=(), seconds=(1,)):
        self.name, self._broken, self._seconds = name, broken, seconds

    def methods(self, row):
        def run(seconds):
            if row in self._broken:
                raise OSError("broken")
            return Work(1, 4096, seconds, 0)

        return [Method(f"{each} s", lambda each=each: run(each)) for each in self._seconds]


@pytest.fixture
def scheduled(monkeypatch):
    monkeypatch.setattr(schedule.os, "sync", lambda: None)

    def run(entrants, rows, seconds=float("inf")):
        record = record_of()
        schedule.Schedule(record, 3, lambda: None).run(entrants, rows, seconds)
        return record

    return run


def test_systems_take_turns_and_a_failing_row_costs_only_itself(scheduled):
    record = scheduled([StandIn("a", [Row.STAT]), StandIn("b")], [Row.STAT, Row.WRITE])
    assert [run.system for run in record.runs if run.row == Row.STAT] == list("bbb")
    assert [run.system for run in record.runs if run.row == Row.WRITE] == list("abbaab")
    assert record.failures == ["a, 4 KiB files: stat (1 s): broken"]


def test_only_a_far_slower_method_is_not_repeated(scheduled):
    record = scheduled([StandIn("a", seconds=(5, 1.2, 1))], [Row.WRITE])
    assert [len(each) for each in record.methods(Row.WRITE, "a")] == [3, 3, 1]


def test_when_time_runs_out_every_row_has_a_round_and_the_report_says_so(scheduled):
    record = scheduled([StandIn(MOUNT)], [Row.STAT, Row.WRITE], seconds=0.0)
    assert [run.row for run in record.runs] == [Row.STAT, Row.WRITE]
    assert "Only 1 of 3 rounds of writes" in report(record)


def test_a_step_counts_by_its_share_of_the_window():
    shares = [share_within(began, began + 4, 10, 20) for began in (5, 9, 12, 19, 21)]
    assert shares == [0, 0.75, 1, 0.25, 0]


def test_growth_is_held_against_the_nodes_that_hold_the_data():
    text = nodes.table(
        [
            nodes.Result(nodes.MANY, 1, 10, [1], 0),
            nodes.Result(nodes.MANY, 8, 60, [1] * 4 + [0.5] * 4, 0),
            nodes.Result(nodes.CHUNK, 8, 30, [0] * 5 + [1] * 3, 0),
            nodes.Result(nodes.CHUNK, 8, 20, [0] * 6 + [1] * 2, 0),
        ],
        link_mib_per_second=10,
    )
    assert "| 8 | 60.0 | 75% | 50% to 100% | 0% | 90% of linear: **missed** |" in text
    assert "| 8 | 30.0 | 100% | 100% to 100% | 0% | All replicas serve: met |" in text
    assert "| 0% to 100% | 0% | All replicas serve: **missed** |" in text


def test_the_estimate_is_the_measured_cpu_time_times_the_rate():
    text = estimate(record_of(runs(Row.READ_WARM, API, 1)))
    assert text.startswith("**An estimate")
    assert "| 23.3 | 2.00 / 1.00 | 47 | 2.9 | 23 |" in text
