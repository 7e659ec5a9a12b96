"""Virtual time, and an event loop for each simulated process.

One thread runs all the loops. A process can be paused or killed between any two of its callbacks,
and its timers follow its own clock.
"""

import asyncio
import traceback
from asyncio.events import _set_running_loop
from collections import Counter, deque
from heapq import heappop, heappush
from random import Random

TURN_SECONDS = 2e-6
"""What it costs a process to wake up, so that no two things happen at quite the same time."""
MAX_CALLBACKS = 3_000_000


class StuckError(Exception):
    """The simulation cannot reach its end."""


class _Handle:
    __slots__ = ("args", "callback")

    def cancel(self):
        self.callback = self.args = None


class Scheduler:
    def __init__(self, seed, trace=None):
        self.now = 0.0
        """True time, which no simulated process can read."""
        self.random = Random(seed)
        self.counts = Counter()
        self.violations = []
        self.trace = trace
        """If set, it is called with a line of text for everything that happens."""
        self.on_moment = None
        """Called with a process as it sends, receives or stores something: a time to strike."""
        self.running = None
        self.runnable = deque()
        self.timers = []
        self.timers_set = 0
        # A killed process runs no `finally`, so its coroutines must outlive the simulation.
        self.loops = []

    def stamp(self):
        """The time, and never the same twice."""
        self.now += 1e-8
        return self.now

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, what, detail=""):
        self.counts[what] += 1
        if self.trace:
            self.say(f"{what} {detail}")

    def say(self, text):
        self.trace(f"{self.now:10.6f} {self.running.name if self.running else '':9} {text}")

    def fail(self, violation):
        self.violations.append(violation)
        if self.trace:
            self.say(f"VIOLATION {violation}")

    def moment(self, loop):
        if self.on_moment:
            self.on_moment(loop)

    def run(self, task):
        runnable, timers, callbacks = self.runnable, self.timers, 0
        try:
            while not task.done():
                while not runnable:
                    if not timers:
                        raise StuckError("every process waits, and no timer is set")
                    when, _, loop, handle = heappop(timers)
                    if handle.callback:
                        self.now = max(self.now, when)
                        loop.ready.append(handle)
                        runnable.append(loop)
                loop = runnable.popleft()
                if loop is not self.running:
                    _set_running_loop(loop)
                    self.running = loop
                self.now += TURN_SECONDS
                ready, loop.woken = loop.ready, True
                while ready and not loop.halts:
                    if (callbacks := callbacks + 1) > MAX_CALLBACKS:
                        raise StuckError(f"{loop.name} is busy without end")
                    handle = ready.popleft()
                    if handle.callback:
                        try:
                            handle.callback(*handle.args)
                        except Exception as error:
                            loop.call_exception_handler({"exception": error})
                loop.woken = False
        finally:
            _set_running_loop(None)
            self.running = None
        return task.result()


class Loop(asyncio.AbstractEventLoop):
    """Also the process's Clock, which runs at `rate` times true time."""

    def __init__(self, scheduler, name, rate=1.0):
        self.scheduler = scheduler
        self.name = name
        self.ready = deque()
        self.tasks = []
        self.woken = False
        self.halts = 0
        self._rate = rate
        self._origin = scheduler.random.uniform(1, 10_000)
        scheduler.loops.append(self)

    def halt(self):
        self.halts += 1

    def resume(self):
        self.halts -= 1
        self.scheduler.runnable.append(self)

    def time(self):
        return self._origin + self.scheduler.now * self._rate

    monotonic = time

    def wall_ns(self):
        return int((1.7e9 + self.time()) * 1e9)

    def call_soon(self, callback, *args, context=None):
        handle = _Handle()
        handle.callback, handle.args = callback, args
        self.ready.append(handle)
        if not self.woken:
            self.woken = True
            self.scheduler.runnable.append(self)
        return handle

    def call_at_true_time(self, when, callback, args=()):
        handle, scheduler = _Handle(), self.scheduler
        handle.callback, handle.args = callback, args
        scheduler.timers_set += 1
        heappush(scheduler.timers, (when, scheduler.timers_set, self, handle))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at_true_time(self.scheduler.now + delay / self._rate, callback, args)

    def call_at(self, when, callback, *args, context=None):
        return self.call_at_true_time((when - self._origin) / self._rate, callback, args)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        if not len(self.tasks) % 64:
            self.tasks = [task for task in self.tasks if not task.done()]
        self.tasks.append(asyncio.Task(coro, loop=self, **options))
        return self.tasks[-1]

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        if error := context.get("exception"):
            self.on_exception(error, abandoned="future" in context)

    def on_exception(self, error, *, abandoned):
        self.scheduler.fail(crash_report(self.name, error))


def crash_report(name, error):
    lines = traceback.format_exception(error, limit=-6)
    return f"crash in {name}: {error!r}\n{''.join(lines)}"
