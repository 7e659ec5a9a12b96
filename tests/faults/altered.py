"""`python -m tests.faults.altered NAME ARGUMENTS` is `emberfs ARGUMENTS` with one thing changed."""

import sys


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
        call.reply_payload = [bytes(part)[::-1] for part in call.reply_payload]
        return reply

    _replace(Reads, "read", garbled)


def _replace(owner, name, value):
    assert hasattr(owner, name), f"{owner} no longer has {name}"
    setattr(owner, name, value)


BUGS = {"no-lease": _no_lease, "no-resync": _no_resync}

if __name__ == "__main__":
    from emberfs.cli.main import main

    alteration = {**BUGS, "early-scrub": _early_scrub, "garbled-reads": _garbled_reads}[
        sys.argv.pop(1)
    ]
    if "storage" in sys.argv:
        alteration()
    main()
