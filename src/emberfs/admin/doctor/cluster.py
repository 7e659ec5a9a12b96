"""Checks a cluster from this host, in the order in which a write depends on its parts."""

import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from emberfs.admin.doctor import reach, state
from emberfs.admin.doctor.causes import explain
from emberfs.admin.doctor.finding import Finding, Verdict, from_line
from emberfs.admin.doctor.probes import Prober
from emberfs.client.core import Core
from emberfs.errors import SetupError
from emberfs.net.tokens import is_users
from emberfs.runtime import Runtime


async def check_cluster(
    runtime: Runtime, addresses: Sequence[str], token: str, timeout_seconds: float
) -> AsyncIterator[Finding]:
    name = f"doctor {socket.gethostname()}:{os.getpid()}"
    try:
        core = Core(runtime, addresses, token, timeout_seconds, name=name)
    except SetupError as error:
        yield from_line("cluster", Verdict.FAILED, str(error))
        return
    try:
        try:
            await core.connect()
        except SetupError as error:
            check = "token" if isinstance(error, PermissionError) else "managers"
            yield from_line(check, Verdict.FAILED, str(error))
            return
        for finding in await reach.check_managers(core, addresses):
            yield finding
        try:
            status = await core.status()
        except OSError as error:
            remedy = "check the managers' engine and their logs"
            yield Finding("managers", Verdict.FAILED, f"none leads ({error.strerror})", remedy)
            return
        yield Finding("token", Verdict.OK, "a user's" if is_users(token) else "the cluster's own")
        findings, unusable = await reach.check_services(core, status)
        for finding in *findings, *state.check_state(status):
            yield finding
        if is_users(token):
            detail = "left out: a user's token may not write through every chain"
            yield Finding("writes", Verdict.WARNING, detail, "run it with the cluster's own token")
            return
        prober = Prober(runtime, core, status, unusable)
        try:
            probes = await prober.run()
        except OSError as error:
            cause = (error.strerror or "").partition("; ")[0]
            remedy = "check the meta servers' logs, and that their engine takes writes"
            yield Finding("writes", Verdict.FAILED, f"no file can be made: {cause}", remedy)
            return
        with suppress(OSError):  # A disk may have filled up meanwhile.
            status = await core.status()
        for finding in explain(probes, status):
            yield finding
    finally:
        await core.close()
