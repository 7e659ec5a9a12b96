"""Decides when a local cluster has started, or that it will not."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from emberfs.chains.managers import Managers
from emberfs.cli.local.child import Child
from emberfs.cli.local.plan import Plan
from emberfs.cli.logs import message_of
from emberfs.cli.services.engine_wait import RESUMED, WAITING
from emberfs.cli.text import tell
from emberfs.errors import RpcError, SetupError
from emberfs.net.client import FrameChannels
from emberfs.proto.common_pb2 import Empty
from emberfs.proto.manager_pb2 import Status
from emberfs.proto.methods import GET_STATUS
from emberfs.runtime import Runtime

# Longer than a lease, since until one ends the managers count a disk that will not come back.
HEALTH_SECONDS = 10.0
FAILING_SECONDS = 25.0
START_SECONDS = 120.0


async def wait_until_ready(plan: Plan, token: str, children: Sequence[Child], logs: Path) -> str:
    """Returns the cluster's id, with a warning if it is writable but not whole."""
    runtime = Runtime()
    channels = FrameChannels(runtime, token)
    managers = Managers(runtime, channels, plan.manager_addresses)
    began = unwritable_at = time.monotonic()
    told_of_engine = False
    try:
        while True:
            status = Status()
            with suppress(RpcError):
                status = await managers.call(GET_STATUS, Empty(), timeout_seconds=1.0)
            now = time.monotonic()
            # By pid, because the managers also remember the processes of the last run.
            seen = {(each.name, each.pid) for each in status.services if each.state != "down"}
            absent = [child for child in children if (child.name, child.pid) not in seen]
            failures = [child.failure for child in absent if child.failure]
            if not status.writable or _lacks_a_role(children, absent):
                unwritable_at = now
                failed = [child for child in absent if child.failure]
                # A new cluster needs every disk for its first chains.
                hopeless = not plan.started or _lacks_a_role(children, failed)
                if failures and (hopeless or now - began > FAILING_SECONDS):
                    raise SetupError(failures[0])
                awaited = _awaited_engine(children[0])
                if awaited and not told_of_engine:
                    tell("warning", awaited)
                    told_of_engine = True
                if now - began > START_SECONDS:
                    raise SetupError(
                        f"the cluster is not writable after {START_SECONDS:.0f} s"
                        f"{f', and still {awaited}' if awaited else ''}; see the logs in {logs}"
                    )
            elif status.healthy and not absent:
                return status.cluster_id
            elif now - unwritable_at > HEALTH_SECONDS:
                cause = failures[0] if failures else "follow it with `emberfs status`"
                tell("warning", f"the cluster is writable, but not all of it serves: {cause}")
                return status.cluster_id
            await asyncio.sleep(0.05)
    finally:
        await channels.close()


def _awaited_engine(child: Child) -> str | None:
    for line in map(message_of, reversed(child.last_lines())):
        if RESUMED in line:
            break
        if WAITING in line:
            return line[line.index(WAITING) :]
    return None


def _lacks_a_role(children: Sequence[Child], missing: Sequence[Child]) -> bool:
    roles = {child.role for child in children}
    return roles != {child.role for child in children if child not in missing}
