"""`python -m tests.faults.altered NAME ARGUMENTS` is `emberfs ARGUMENTS` with one thing changed."""

import sys
from pathlib import Path

from emberfs.errors import RpcError
from emberfs.net.file_parts import in_memory
from emberfs.proto.common_pb2 import Code


def _no_lease():
    """A replica that has been cut off goes on answering reads."""
    from emberfs.storage.node import Node

    _replace(Node, "has_lease", lambda _: True)


def _no_resync():
    """A returning replica is taken to have missed nothing."""
    from emberfs.storage import resync

    original = resync.answer_compare

    async def nothing_differs(replica, request):
        reply = await original(replica, request)
        del reply.chunks[:]
        return reply

    _replace(resync, "answer_compare", nothing_differs)


def _early_scrub():
    from emberfs.storage import scrub

    _replace(scrub, "FIRST_PASS_SECONDS", 0.1)
    _replace(scrub, "BETWEEN_PASSES_SECONDS", 0.1)


def _garbled_reads():
    from emberfs.storage.reads import Reads

    original = Reads.read

    async def garbled(self, call):
        reply = await original(self, call)
        call.reply_payload = [bytes(in_memory(part))[::-1] for part in call.reply_payload]
        return reply

    _replace(Reads, "read", garbled)


def _gated_resync():
    """Takes no copies while a file named `gate` lies beside its directory."""
    from emberfs.storage import service

    original = service.take_update
    directory = next(each for each in sys.argv if each.startswith("--data-dir="))
    gate = Path(directory.partition("=")[2]).with_name("gate")

    async def after_the_gate(replica, request, payload):
        if request.resync and gate.exists():
            raise RpcError(Code.UNAVAILABLE, "the gate is shut")
        await original(replica, request, payload)

    _replace(service, "take_update", after_the_gate)


def _replace(owner, name, value):
    assert hasattr(owner, name), f"{owner} no longer has {name}"
    setattr(owner, name, value)


BUGS = {"no-lease": _no_lease, "no-resync": _no_resync}
OTHERS = {
    "early-scrub": _early_scrub,
    "garbled-reads": _garbled_reads,
    "gated-resync": _gated_resync,
}

if __name__ == "__main__":
    from emberfs.cli.main import main

    alteration = (BUGS | OTHERS)[sys.argv.pop(1)]
    if "storage" in sys.argv:
        alteration()
    main()
