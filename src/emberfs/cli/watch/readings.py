"""Reads every service's counts of calls, all at about the same time."""

import asyncio
import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from emberfs.net.http import get
from emberfs.runtime import Network
from emberfs.runtime.tally import Tally

AT_ONCE = 256
ANSWER_SECONDS = 3.0


@dataclass(frozen=True, slots=True)
class Reading:
    started: float
    now: float
    """Both by the service's own clock, so that a slow answer does not bend a rate."""
    tallies: dict[str, Tally]

    def since(self, earlier: "Reading | None") -> tuple[float, dict[str, Tally]] | None:
        """The seconds and the calls between the two. None unless both are of one process."""
        if earlier is None or earlier.started != self.started or earlier.now >= self.now:
            return None
        changes = {name: Tally() for name in self.tallies}
        for name, change in changes.items():
            change.add(self.tallies[name])
            change.add(earlier.tallies.get(name, Tally()), -1)
        return self.now - earlier.now, changes


Readings = dict[str, Reading | str]
"""By address: a reading, or why there is none."""


async def read_all(network: Network, token: str, addresses: Iterable[str]) -> Readings:
    slots = asyncio.Semaphore(AT_ONCE)

    async def read(address: str) -> tuple[str, Reading | str]:
        try:
            async with slots, asyncio.timeout(ANSWER_SECONDS):
                return address, _parse(await get(network, address, "/calls", token))
        except TimeoutError:
            return address, "no answer in time"
        except OSError as error:
            return address, os.strerror(error.errno) if error.errno else str(error)
        except (ValueError, KeyError, TypeError, AttributeError):
            return address, "its answer is not understood; run the same version everywhere"

    return dict(await asyncio.gather(*map(read, set(addresses))))


def _parse(body: bytes) -> Reading:
    page = json.loads(body)
    tallies = {name: Tally() for name in page["calls"]}
    for name, (buckets, received_bytes, sent_bytes, errors) in page["calls"].items():
        # Adding refuses buckets other than ours.
        tallies[name].add(Tally(False, buckets, 0.0, received_bytes, sent_bytes, Counter(errors)))
    return Reading(float(page["started"]), float(page["now"]), tallies)
