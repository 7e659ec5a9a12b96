"""Brings the faults about, mostly in the middle of something, and ends them again.

Each fault is a generator that does its harm, yields, and then undoes what can be undone.
"""

import asyncio

from emberfs.runtime.tasks import Signal
from tests.simulation import store
from tests.simulation.network import Weather

_OF_DISKS = ("stall_disk", "fill_disk", "fail_sync")


class Faults:
    def __init__(self, cluster, workload):
        self._cluster = cluster
        self._workload = workload
        self._scheduler = cluster.scheduler
        self._random = cluster.scheduler.random
        self._plan = cluster.plan
        self._network = cluster.network
        self._active = {}
        self._weathers = []
        if self._plan.duplicates:
            self._weathers.append(Weather(duplicate=self._plan.duplicates, longest_delay_seconds=2))
        self._struck = Signal()
        # Data is promised to survive while one copy does, so only one disk ever destroys any.
        self.bad_host = self._random.choice(cluster.storage)

    async def run(self):
        """Returns once all faults have ended."""
        plan, random = self._plan, self._random
        self._change_weather()
        if random.random() < 0.9:
            await self._workload.warm_up()
        for _ in range(plan.strikes):
            await self._strike()
            await self._rest(random.choice((0.02, 0.2, 1.0, 1.6)) * plan.lease_seconds)
        while self._active:
            await self._rest(plan.lease_seconds / 4)
        self._network.weather = None

    async def _rest(self, seconds):
        """Ends early when a chain changes: that is when the next fault, and I/O, hurt most."""
        scheduler, chains = self._scheduler, self._cluster.chains()
        deadline = scheduler.now + seconds
        while scheduler.now < deadline:
            await asyncio.sleep(min(0.05, seconds))
            if self._cluster.chains() != chains:
                self._workload.stir(1)
                if scheduler.chance(0.5):
                    return
                chains = self._cluster.chains()

    async def _strike(self):
        scheduler, kind = self._scheduler, self._pick(self._plan.faults)
        role = "storage" if kind in _OF_DISKS else self._pick(self._plan.victims)
        hosts = {host.name: host for host in self._cluster.hosts if host.role == role}
        moments = self._random.randint(1, 60 if role == "storage" else 6)

        def on_moment(process):
            nonlocal moments
            if process.name in hosts and not (moments := moments - 1):
                begin(hosts[process.name])

        def begin(host):
            scheduler.on_moment = None
            self._begin(kind, host)
            self._struck.notify()

        scheduler.on_moment = on_moment
        self._workload.stir(self._random.randint(1, 2))
        if not await self._struck.wait(0.3) and scheduler.on_moment:
            begin(self._random.choice(list(hosts.values())))

    def _pick(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _begin(self, kind, host):
        plan, random = self._plan, self._random
        long = random.random() < plan.long_faults
        lease = plan.session_seconds + 0.5 if host.role == "client" else plan.lease_seconds
        seconds = lease * (random.uniform(1, 1.8) if long else random.random() ** 3)
        if kind in ("rot", "wipe"):
            host = self.bad_host
            if not self.may_destroy():
                return
        fault = getattr(self, f"_{kind}")(host, seconds)
        next(fault)
        self._scheduler.note(f"fault: {kind}", f"{host.name} for {seconds:.3f} s")
        self._active[fault] = None
        self._cluster.loop.call_later(seconds, self._end, fault, f"{kind} {host.name}")

    def may_destroy(self):
        """Not while the bad disk may be showing an unacknowledged write that no other has."""
        ahead = {r.disk for chain in self._cluster.chains() for r in chain.replicas if r.ahead}
        return self._plan.quorum > 1 and self.bad_host.disk.id not in ahead

    def _end(self, fault, text):
        if self._scheduler.trace:
            self._scheduler.say(f"fault ends: {text}")
        del self._active[fault]
        next(fault, None)
        self._workload.stir(1)

    # Processes

    def _kill(self, host, seconds):
        host.kill()
        yield
        host.start()

    def _pause(self, host, seconds):
        process = host.process
        process.halt()
        yield
        process.resume()

    def _power_cut(self, host, seconds):
        host.cut_power()
        yield
        host.start()

    def _blackout(self, _, seconds):
        """Every server at once, and sometimes the clients. They return in any order."""
        spared = self._random.choice(("client", None))
        for host in self._cluster.hosts:
            if host.role != spared:
                host.cut_power()
                late = host.disk and self._scheduler.chance(0.3)
                after = seconds if late else self._random.random() * min(seconds, 0.2)
                self._cluster.loop.call_later(after, host.start)
        yield

    # The network

    def _partition(self, one_side, other_side):
        there = [(one, other) for one in one_side for other in other_side]
        back = [(other, one) for one, other in there]
        pairs = self._random.choice((there, back, there + back, there + back))
        if len(pairs) == len(there):
            self._scheduler.note("network: partition in one direction")
        self._network.cut(pairs)
        yield
        self._network.mend(pairs)

    def _others(self, host):
        return [other.name for other in self._cluster.hosts if other is not host] + [store.HOST]

    def _isolate(self, host, seconds):
        """From all, or only from those who would tell it that it has been replaced."""
        others = self._others(host)
        if self._scheduler.chance(0.5):
            others = [name for name in others if name.startswith(("manager", store.HOST))]
        yield from self._partition([host.name], others)

    def _cut_link(self, host, seconds):
        peers = [other.name for other in self._cluster.storage if other is not host]
        yield from self._partition([host.name], [self._random.choice(peers + self._others(host))])

    def _split(self, host, seconds):
        """The host keeps the company of some clients, and perhaps of some servers."""
        others = self._others(host)
        near = [n for n in others if self._scheduler.chance(0.6 if "client" in n else 0.15)]
        yield from self._partition([host.name, *near], [n for n in others if n not in near])

    def _bad_network(self, _, seconds):
        choice = self._random.choice
        weather = Weather(
            drop=choice((0, 0.01, 0.05)),
            reset=choice((0, 0.02, 0.1)),
            duplicate=choice((0, 0.1, 0.4)),
            delay=choice((0, 0.05, 0.3)),
            longest_delay_seconds=choice((0.05, 0.5, 2)) * self._plan.lease_seconds,
        )
        self._weathers.append(weather)
        self._change_weather()
        yield
        self._weathers.remove(weather)
        self._change_weather()

    def _change_weather(self):
        self._network.weather = self._weathers[-1] if self._weathers else None

    # The KV

    def _kv_outage(self, _, seconds):
        self._cluster.database.outages += 1
        yield
        self._cluster.database.outages -= 1

    def _bad_kv(self, _, seconds):
        self._cluster.database.trouble += 0.25
        yield
        self._cluster.database.trouble -= 0.25

    # Disks

    def _stall_disk(self, host, seconds):
        host.disk.stalled_until = max(host.disk.stalled_until, self._scheduler.now + seconds)
        yield

    def _fill_disk(self, host, seconds):
        disk, index_too = host.disk, self._scheduler.chance(0.3)
        disk.crowded += 1
        disk.index_full += index_too
        yield
        disk.crowded -= 1
        disk.index_full -= index_too

    def _fail_sync(self, host, seconds):
        disk = host.disk
        disk.fails_next_sync = True
        yield
        disk.fails_next_sync = False

    def _rot(self, host, seconds):
        for _ in range(self._random.randint(1, 4)):
            host.disk.rot()
        yield

    def _wipe(self, host, seconds):
        host.cut_power()
        host.disk = self._cluster.new_disk()
        yield
        host.start()
