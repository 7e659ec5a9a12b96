"""Who has been heard from, by the leader's own clock."""

from collections.abc import Hashable

from emberfs.manager.leadership import Term
from emberfs.runtime import Clock

DRIFT = 1.1
"""A lease is safe while its holder's clock runs at least 1/DRIFT as fast as the leader's."""


class Liveness:
    def __init__(self, clock: Clock, term: Term) -> None:
        self._clock = clock
        self._term = term
        self._heard: dict[Hashable, float] = {}
        self._listening_since = clock.monotonic()

    def heard(self, who: Hashable) -> None:
        self._heard[who] = self._clock.monotonic()

    def was_deaf(self) -> None:
        """The leader itself was held up, so the silence until now counts against nobody."""
        self._listening_since = self._clock.monotonic()

    def silent_seconds(self, who: Hashable) -> float:
        """0 unless it is up."""
        return (
            self._clock.monotonic() - self._heard[who]
            if who in self._heard and self.is_up(who)
            else 0
        )

    def is_up(self, who: Hashable) -> bool:
        heard = self._heard.get(who)
        recently = self._clock.monotonic() - self._term.longest_lease_seconds / 2
        return heard is not None and heard > recently

    def is_down(self, who: Hashable) -> bool:
        """Whether every lease that it can have been given, by any leader, has run out."""
        since = max(self._heard.get(who, self._listening_since), self._listening_since)
        return self._clock.monotonic() - since > self._term.longest_lease_seconds * DRIFT
