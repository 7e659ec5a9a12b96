"""Take the rows in rounds. Each goes round all entrants, so that noise falls on all alike."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.compare.entrant import Entrant, Method
from benchmarks.compare.record import Record, Run
from benchmarks.compare.rows import SPECS, Phase, Row
from benchmarks.compare.tables import figure
from benchmarks.driver import say
from benchmarks.warm import WarmFiles, evict
from emberfs.errors import SetupError

_STEP_SECONDS = 90
_MOST_FAILURES = 6
# A method that reaches less than this of a system's best, in the first round, is not repeated.
_LEAST_SHARE_OF_BEST = 0.7
# About how the time divides.
_WEIGHTS = {Phase.SMALL: 3, Phase.WARM: 4, Phase.COLD: 3, Phase.CREATE: 2, Phase.WRITE: 3}
_RESERVED = 0.8


class Schedule:
    """An entrant's failure costs only its own figures, and is recorded."""

    def __init__(self, record: Record, rounds: int, save: Callable[[], None]) -> None:
        self._record = record
        self._rounds = rounds
        self._save = save
        self._failures: dict[Entrant, int] = {}  # In a row.
        self._failed: set[tuple[Entrant, str]] = set()

    def run(self, entrants: Sequence[Entrant], rows: Collection[Row], seconds: float) -> None:
        """Later rounds are left out where they would take it past `seconds`."""
        self._failures = dict.fromkeys(entrants, 0)
        phases = [phase for phase in Phase if any(SPECS[row].phase == phase for row in rows)]
        end = time.monotonic() + seconds
        for at, phase in enumerate(phases):
            start = time.monotonic()
            # Later phases keep most of their share, and may find that they need no more.
            later = _RESERVED * sum(_WEIGHTS[each] for each in phases[at + 1 :])
            deadline = end - seconds * later / sum(_WEIGHTS[each] for each in phases)
            chosen = [row for row in Row if row in rows and SPECS[row].phase == phase]
            self._phase(phase, self._prepared(phase, entrants), chosen, deadline)
            say(f"{phase.value} took {time.monotonic() - start:.0f} s")

    @contextmanager
    def noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._record.failures.append(f"{what}: {str(error) or repr(error)}")
            say(f"failed: {self._record.failures[-1]}")
        self._save()

    def _prepared(self, phase: Phase, entrants: Sequence[Entrant]) -> list[Entrant]:
        say(f"preparing {phase.value}")
        ready = []
        for entrant in filter(self._still_in, entrants):
            with self._step(entrant, f"preparing {phase.value}"):
                entrant.prepare(phase)
                ready.append(entrant)
        return ready

    def _phase(
        self, phase: Phase, entrants: list[Entrant], rows: list[Row], deadline: float
    ) -> None:
        os.sync()
        with ExitStack() as stack:
            if phase in (Phase.WARM, Phase.SMALL):
                warm = WarmFiles()
                stack.callback(warm.release)
                with self.noting_failure(f"warming for {phase.value}"):
                    warm.hold(_directories(entrants))
            round_seconds = 0.0
            for number in range(self._rounds):
                start = time.monotonic()
                if number and start + round_seconds > deadline:
                    self._record.notes.append(
                        f"Only {number} of {self._rounds} rounds of {phase.value} fitted in the "
                        "time; give more `--minutes`"
                    )
                    break
                first = number % max(1, len(entrants))
                for row in rows:
                    for entrant in entrants[first:] + entrants[:first]:
                        self._turn(entrant, row, number)
                round_seconds = time.monotonic() - start

    def _turn(self, entrant: Entrant, row: Row, number: int) -> None:
        for method in entrant.methods(row):
            what = f"{SPECS[row].title} ({method.name})"
            spent = (entrant, what) in self._failed or self._outclassed(entrant, row, method)
            if self._still_in(entrant) and not spent:
                with self._step(entrant, what):
                    run = _measure(entrant, row, method, number)
                    self._record.runs.append(run)
                    say(f"{number + 1} {row} {run.system}: {figure(run)} ({run.method})")

    def _outclassed(self, entrant: Entrant, row: Row, method: Method) -> bool:
        runs = (run for runs in self._record.methods(row, entrant.name) for run in runs)
        rates = {run.method: run.rate for run in runs if run.round == 0}
        least = _LEAST_SHARE_OF_BEST * max(rates.values(), default=0)
        return rates.get(method.name, least) < least

    def _still_in(self, entrant: Entrant) -> bool:
        return self._failures[entrant] < _MOST_FAILURES

    @contextmanager
    def _step(self, entrant: Entrant, what: str) -> Iterator[None]:
        failed = True
        watchdog = threading.Timer(_STEP_SECONDS, entrant.abort)
        with self.noting_failure(f"{entrant.name}, {what}"):
            watchdog.start()
            try:
                yield
            finally:
                watchdog.cancel()
            failed = False
        self._failures[entrant] = self._failures[entrant] + 1 if failed else 0
        if failed:
            self._failed.add((entrant, what))
            with self.noting_failure(f"{entrant.name}, recovering"):
                entrant.recover()


def _measure(entrant: Entrant, row: Row, method: Method, number: int) -> Run:
    method.before()
    # What another left unsynced must not be written on this one's time.
    os.sync()
    if SPECS[row].phase == Phase.COLD or row == Row.WRITE:
        evict(entrant.data_directories)
    meter = entrant.meter()
    work = method.run()
    usage = meter.read()
    if not (work.size_bytes and work.seconds):
        raise SetupError("it was over too soon to be timed; give larger sizes")
    if number == 0:
        method.check(work)
    method.after()
    return Run(
        *(row, entrant.name, method.name, number, work.operations, work.size_bytes),
        seconds=round(work.seconds, 6),
        client_cpu_seconds=round(work.cpu_seconds + usage.client_cpu_seconds, 6),
        server_cpu_seconds=round(usage.server_cpu_seconds, 6),
        disk_bytes=usage.disk_bytes,
        network_bytes=usage.network_bytes,
    )


def _directories(entrants: Sequence[Entrant]) -> list[Path]:
    return list(dict.fromkeys(path for each in entrants for path in each.data_directories))
