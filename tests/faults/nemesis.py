"""The faults. Each is a context: it strikes on entry, and is undone on exit."""

import signal
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import product

from tests.faults.services import role_of

KINDS = ("kill", "pause", "partition", "strand", "empty", "kill-all")
_HOLD_LEASES = (0.1, 0.5, 1.0, 1.5, 1.5, 2.0, 2.5)
_SESSION_OUTLASTED_SECONDS = 40


class Nemesis:
    def __init__(self, services, clients, random, lease_seconds, tell):
        self.counts = Counter()
        self._services = services
        self._everyone = [*services.names, *clients]
        self._clients = clients
        self._random = random
        self._lease_seconds = lease_seconds
        self._tell = tell
        self._struck = set()

    def run(self, kinds, seconds, stop):
        """Deals the kinds like cards, and does not end before each has had a turn."""
        random, deadline, deck = self._random, time.monotonic() + seconds, []
        while (time.monotonic() < deadline or set(kinds) - set(self.counts)) and not stop.is_set():
            stop.wait(random.uniform(0.2, 1.5) * self._lease_seconds)
            deck = deck or random.sample(kinds, len(kinds))
            chosen = [deck.pop()]
            overlapping = [kind for kind in kinds if kind not in ("empty", "kill-all")]
            if overlapping and random.random() < 0.4:
                chosen.insert(chosen == ["empty"], random.choice(overlapping))
            with ExitStack() as faults:
                for kind in chosen:
                    faults.enter_context(getattr(self, "_" + kind.replace("-", "_"))())
                    self.counts[kind] += 1
                    hold = random.choice(_HOLD_LEASES) * self._lease_seconds
                    if kind == "strand":
                        hold += 1.5 * self._lease_seconds
                        roomy = deadline - time.monotonic() > 3 * _SESSION_OUTLASTED_SECONDS
                        if random.random() < 0.25 and roomy:
                            hold = _SESSION_OUTLASTED_SECONDS
                    stop.wait(hold)
            self._tell("undone")
            self._services.check_alive()

    @contextmanager
    def _victim(self, what, role=None):
        services = self._services
        role = role or self._random.choice(["manager", "meta", "storage", "storage"])
        name = self._random.choice([n for n in services.of(role) if n not in self._struck])
        self._tell(f"{what} {name}")
        self._struck.add(name)
        yield name
        self._struck.remove(name)

    @contextmanager
    def _kill(self):
        with self._victim("kill") as name:
            self._services.kill(name)
            yield
            self._services.start(name)

    @contextmanager
    def _pause(self):
        with self._victim("pause") as name:
            self._services.signal(name, signal.SIGSTOP)
            yield
            self._services.signal(name, signal.SIGCONT)

    @contextmanager
    def _empty(self):
        # Otherwise this might be the last disk with the data, which nobody promises to survive.
        self._services.wait_healthy()
        with self._victim("empty", "storage") as name:
            self._services.kill(name)
            self._services.empty(name)
            self._services.start(name)
            yield

    @contextmanager
    def _kill_all(self):
        names = list(self._services.processes)
        self._tell("kill all")
        self._services.kill(*names)
        yield
        self._services.start(*self._random.sample(names, len(names)))

    def _partition(self):
        random, everyone = self._random, self._everyone
        shape = random.choice(["one", "some", "one way", "link", "from managers"])
        side = random.sample(everyone, random.randint(2, 6) if shape == "some" else 1)
        others = [name for name in everyone if name not in side]
        if shape == "link":
            side, others = ([name] for name in random.sample(self._services.of("storage"), 2))
        elif shape == "from managers":
            others = [name for name in others if role_of(name) == "manager"]
        return self._cut(side, others, both_ways=shape != "one way")

    def _strand(self):
        """A client is left with one replica, which the others drop and then write without."""
        side = [
            self._random.choice(self._clients),
            self._random.choice(self._services.of("storage")),
        ]
        return self._cut(side, [name for name in self._everyone if name not in side])

    @contextmanager
    def _cut(self, side, others, both_ways=True):
        self._tell(f"cut {' '.join(side)} {'from' if both_ways else 'towards'} {' '.join(others)}")
        pairs = [*product(side, others), *(product(others, side) if both_ways else ())]
        ticket = self._services.network.cut(pairs)
        yield
        self._services.network.mend(ticket)
