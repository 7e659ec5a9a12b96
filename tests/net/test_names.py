import asyncio
import gc
import socket
import threading

import pytest

from emberfs.runtime.names import Resolver


async def test_a_look_up_that_hangs_holds_up_no_other_and_is_no_fault_when_it_fails(monkeypatch):
    asked, give_up, faults = [], threading.Event(), []

    def getaddrinfo(host, *_, **__):
        asked.append(host)
        if host == b"alive":
            return [(0, 0, 0, "", ("127.0.0.1", 0))]
        give_up.wait()
        raise socket.gaierror(socket.EAI_AGAIN, "no answer")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    resolver = Resolver()
    patient, *others = [asyncio.create_task(resolver.resolve("dead")) for _ in range(50)]
    assert await resolver.resolve("alive") == ["127.0.0.1"]
    for each in others:
        each.cancel()
    give_up.set()
    with pytest.raises(socket.gaierror, match="no answer"):
        await patient
    gc.collect()
    assert sorted(asked) == [b"alive", b"dead"] and faults == []
