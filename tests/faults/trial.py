"""One run: a cluster, its clients and the faults, and then the verdict."""

import asyncio
import itertools
import os
import pickle
import threading
import time
from collections import Counter
from pathlib import Path
from random import Random

from emberfs.client.core import Core
from emberfs.runtime import Runtime
from tests.faults.nemesis import Nemesis
from tests.faults.network import FromHost, Network
from tests.faults.services import Services, role_of
from tests.faults.workload import Client, Round
from tests.simulation.linearizability import violations

CLIENTS = 4
ROUND_LEASES = 5
TIMEOUT_LEASES = 2
"""Shorter than some outages, so that calls also end with their outcome unknown."""
SHOWN_PROBLEMS = 5


class Trial:
    def __init__(self, options):
        self._options = options
        self._directory = Path(options.inside)
        self._random = Random(options.seed)
        self._network = Network()
        self._services = Services(
            self._directory,
            managers=self._random.choice((2, 3)),
            meta=2,
            storage=4,
            lease_seconds=options.lease_seconds,
            network=self._network,
            alteration=options.plant,
        )
        self._started = time.monotonic()
        self._stop = threading.Event()
        self._problems = []
        self._rounds = 0
        self._peak_bytes = Counter()
        names = [f"client-{number + 1}" for number in range(CLIENTS)]
        self._nemesis = Nemesis(
            self._services, names, Random(options.seed), options.lease_seconds, self._tell
        )
        self._client_names = names
        self._clients = []

    def run(self):
        """Returns whether every promise held."""
        with self._services:
            asyncio.run(self._run())
            if not self._problems:
                for check in ("fsck", "scrub"):
                    done = self._services.run(check)
                    print(f"{check}: {done.stdout.strip()}")
                    if done.returncode:
                        self._problems.append(f"{check}: {done.stderr}")
                self._services.check_alive()
        for log in sorted((self._directory / "logs").iterdir()):
            if "Traceback" in log.read_text():
                self._problems.append(f"{log.name} has a traceback")
        self._summarise()
        return not self._problems

    def _client(self, name, timeout_seconds, host=None):
        runtime = Runtime(network=FromHost(host)) if host else Runtime()
        services = self._services
        core = Core(runtime, services.addresses, services.token, timeout_seconds, name=name)
        return Client(name, core, Random(self._random.random()))

    async def _run(self):
        options = self._options
        self._clients = [
            self._client(name, TIMEOUT_LEASES * options.lease_seconds, self._network.host(name))
            for name in self._client_names
        ]
        judge = self._client("judge", 300)
        async with asyncio.TaskGroup() as group:
            await self._begin_round(judge, group, first := Round("/0"))
            group.create_task(self._play_rounds(judge, group, first))
            try:
                await asyncio.to_thread(
                    self._nemesis.run, options.faults, options.minutes * 60, self._stop
                )
            finally:
                self._stop.set()
        if not self._problems:
            await asyncio.to_thread(self._services.wait_healthy)
            self._tell("healthy")
            # A client that has seen nothing reads all again, now that every fault has had its go.
            last = self._client("last", 60)
            for number in range(self._rounds):
                await self._judge(last, pickle.loads(self._saved(f"/{number}").read_bytes()))
            await last.core.close()
        for client in (*self._clients, judge):
            self._problems += client.surprises
            await client.core.close()

    async def _play_rounds(self, judge, group, round_):
        for number in itertools.count(1):
            seconds = ROUND_LEASES * self._options.lease_seconds
            if await asyncio.to_thread(self._stop.wait, seconds):
                break
            await self._begin_round(judge, group, following := Round(f"/{number}"))
            round_.over, round_ = True, following
            self._measure()
        round_.over = True

    async def _begin_round(self, judge, group, round_):
        async def play():
            await asyncio.gather(*(client.take_part(round_) for client in self._clients))
            await self._judge(judge, round_)

        await _despite_outages(judge.prepare, round_, self._clients)
        self._rounds += 1
        group.create_task(play())

    async def _judge(self, judge, round_):
        await _despite_outages(judge.read_everything, round_)
        self._saved(round_.path).write_bytes(pickle.dumps(round_))
        if found := violations(round_.history):
            self._problems += [f"round {round_.path}: {each}" for each in found]
            self._stop.set()

    def _saved(self, path):
        return self._directory / f"history-{path.strip('/')}.pickle"

    def _measure(self):
        pids = {name: process.pid for name, process in list(self._services.processes.items())}
        for name, pid in {**pids, "clients": os.getpid()}.items():
            try:
                pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            except (FileNotFoundError, ProcessLookupError):
                continue  # It has just been killed.
            self._peak_bytes |= {role_of(name): pages * os.sysconf("SC_PAGE_SIZE")}

    def _tell(self, what):
        # The first is the histories' clock, and the second that of the services' logs.
        line = f"{time.monotonic():.3f} {time.strftime('%X')} {what}"
        with (self._directory / "logs" / "faults.log").open("a") as log:
            print(line, file=log)
        if self._options.verbose:
            print(line, flush=True)

    def _summarise(self):
        done = sum((client.done for client in self._clients), Counter())
        failed = sum((client.failed for client in self._clients), Counter())
        seconds = time.monotonic() - self._started
        print(f"{seconds:.0f} s, {self._rounds} rounds, {len(self._services.names)} services")
        for title, counts in (
            ("faults", self._nemesis.counts),
            ("operations", done),
            ("timed out or fenced", failed),
        ):
            each = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
            print(f"{title}: {counts.total():,} ({each})")
        peaks = ", ".join(f"{role} {size >> 20} MiB" for role, size in self._peak_bytes.items())
        print(f"cost: {sum(os.times()[:4]) / seconds:.2f} cores; largest processes: {peaks}")
        for problem in self._problems[:SHOWN_PROBLEMS]:
            print(problem)
        print(f"FAILED, problems: {len(self._problems)}" if self._problems else "passed")


async def _despite_outages(call, *arguments):
    """The judge outwaits any outage, but its session may not."""
    try:
        await call(*arguments)
    except OSError as error:
        if "session ended" not in str(error):
            raise
        await call(*arguments)
