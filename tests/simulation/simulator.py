"""One run: a seed in, and out come the promises that were broken."""

import asyncio
import gc
import hashlib
import inspect
import logging
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import pytest

from emberfs.runtime.tasks import all_of
from tests.simulation import counter, linearizability
from tests.simulation.cluster import Cluster, Process
from tests.simulation.ending import Ending
from tests.simulation.faults import Faults
from tests.simulation.operator import Operator
from tests.simulation.plan import Plan
from tests.simulation.scheduler import Scheduler, StuckError, crash_report
from tests.simulation.workload import Workload


@dataclass(frozen=True, slots=True)
class Outcome:
    seed: int
    violations: list[str]
    counts: Counter[str]
    """Of the faults, operations and logged events that really happened."""
    virtual_seconds: float
    digest: str
    """Of every call's result and timing, and so of the whole run."""


def simulate(seed, *, trace=None, **focus):
    """`focus` overrides fields of the seed's Plan."""
    scheduler = Scheduler(seed, trace)
    with _disposing(scheduler):
        return _simulate(seed, scheduler, focus)


def _simulate(seed, scheduler, focus):
    plan = replace(Plan.draw(scheduler.random), **focus)
    if scheduler.trace:
        scheduler.trace(f"{plan} {[limit[1:] for limit in plan.limits]}")
    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in plan.limits:
            patch.setattr(module, name, value)
        logger = logging.getLogger("emberfs")
        patch.setattr(logger, "handlers", [_Log(scheduler)])
        patch.setattr(logger, "propagate", False)
        cluster = Cluster(scheduler, plan)
        workload = Workload(cluster)

        async def direct():
            faults = Faults(cluster, workload)
            await all_of(faults.run(), Operator(cluster, workload, faults).run())
            scheduler.note("faults ended")
            await Ending(cluster, workload).check()

        level = logger.level
        logger.setLevel(logging.INFO)
        try:
            scheduler.run(Process(cluster, "director").create_task(direct()))
        except StuckError as error:
            scheduler.fail(f"stuck: {error}")
        finally:
            logger.setLevel(level)
    events = workload.history.events
    summary = scheduler.now, scheduler.timers_set, scheduler.random.random(), events
    broken = linearizability.violations(workload.history) + counter.violations(workload.turns)
    return Outcome(
        seed,
        scheduler.violations + broken,
        Counter(scheduler.counts),
        scheduler.now,
        hashlib.sha256(repr(summary).encode()).hexdigest()[:16],
    )


class _Log(logging.Handler):
    """What the services log tells which rare paths they took."""

    def __init__(self, scheduler):
        super().__init__()
        self._scheduler = scheduler

    def emit(self, record):
        scheduler = self._scheduler
        if record.exc_info:
            scheduler.fail(crash_report(scheduler.running.name, record.exc_info[1]))
        scheduler.counts[f"log: {record.msg}"] += 1
        if scheduler.trace:
            scheduler.say(f"log: {record.getMessage()}")


@contextmanager
def _disposing(scheduler):
    """The collector would run the `finally` blocks of killed processes, at times of its own.

    So it waits. Afterwards they run without a loop, and their complaints about that mean nothing.
    """
    gc.disable()
    try:
        yield
    finally:
        scheduler.trace = scheduler.on_moment = None
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
        try:
            with warnings.catch_warnings(action="ignore"):
                for task in [task for loop in scheduler.loops for task in loop.tasks]:
                    _close(task.get_coro())
                scheduler.loops.clear()
                scheduler.timers.clear()
        finally:
            sys.unraisablehook = hook
            gc.enable()


def _close(coroutine):
    while inspect.getcoroutinestate(coroutine) != inspect.CORO_CLOSED:
        with suppress(Exception, asyncio.CancelledError):
            coroutine.close()
