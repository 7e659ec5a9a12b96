"""Host names to addresses, such that a name whose look-up hangs holds up no other.

uvloop's own look-ups share two threads, and one that fails after its caller has given up is
reported to the loop as a fault.
"""

import asyncio
import ipaddress
import socket
import threading
from contextlib import suppress

_Outcome = list[str] | OSError


class Resolver:
    def __init__(self) -> None:
        self._pending: dict[str, asyncio.Future[_Outcome]] = {}

    async def resolve(self, host: str) -> list[str]:
        """At least one address. Raises OSError."""
        with suppress(ValueError):
            ipaddress.ip_address(host)
            return [host]
        if host not in self._pending:
            future = asyncio.get_running_loop().create_future()
            # A daemon, so that the process can end without waiting for a name server.
            threading.Thread(target=_look_up, args=(host, future), daemon=True).start()
            self._pending[host] = future
            future.add_done_callback(lambda _: self._pending.pop(host))
        outcome = await asyncio.shield(self._pending[host])
        if isinstance(outcome, OSError):
            raise socket.gaierror(*outcome.args)
        return outcome


def _look_up(host: str, future: asyncio.Future[_Outcome]) -> None:
    outcome: _Outcome
    try:
        # As bytes, since Python's encoding of a name can fail with an error that is no OSError.
        found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
        outcome = [str(each[4][0]) for each in found]
    except OSError as error:
        outcome = error
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(future.set_result, outcome)
