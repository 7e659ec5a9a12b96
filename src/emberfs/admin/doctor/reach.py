"""Whether each service answers at its address, and is the one that the managers list there."""

import asyncio
from collections.abc import Sequence

from emberfs.admin.doctor.finding import Finding, Verdict, counted
from emberfs.client.core import Core
from emberfs.errors import RpcError
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Code, Empty
from emberfs.proto.manager_pb2 import META, STORAGE, RoutingRequest, Service, Status
from emberfs.proto.meta_pb2 import Batch, Operation, Stat
from emberfs.runtime.tasks import all_of

ASKED_AT_ONCE = 512
_ROLES = {META: ("meta", "meta server"), STORAGE: ("storage", "storage service")}
_ADVERTISE = "restart it with an --advertise address that leads to it from every host"


async def check_managers(core: Core, addresses: Sequence[str]) -> list[Finding]:
    """One of them is known to answer."""

    async def ask(address: str) -> Finding | None:
        seconds = core.context.timeout_seconds
        try:
            await core.frames.call(
                address, methods.GET_ROUTING, RoutingRequest(), timeout_seconds=seconds
            )
        except RpcError as error:
            if error.code != Code.NOT_LEADER:
                detail = f"no manager of this cluster answers at {address} ({_cause(error)})"
                return Finding("managers", Verdict.WARNING, detail, "start it, or mend the URL")
        return None

    findings = [finding for finding in await all_of(*map(ask, addresses)) if finding]
    return findings or [Finding("managers", Verdict.OK, f"reached at {', '.join(addresses)}")]


async def check_services(core: Core, status: Status) -> tuple[list[Finding], set[int]]:
    """Also returns the disks that count as up, but cannot be used from here."""
    slots = asyncio.Semaphore(ASKED_AT_ONCE)

    async def ask(service: Service) -> Finding | None:
        async with slots:
            return await _check(core, service)

    running = [s for s in status.services if s.role in _ROLES and s.state == "up"]
    verdicts = list(zip(running, await all_of(*map(ask, running)), strict=True))
    findings: list[Finding] = []
    for role, (check, noun) in _ROLES.items():
        own = [finding for service, finding in verdicts if service.role == role]
        findings += filter(None, own)
        if own and not any(own):
            findings.append(Finding(check, Verdict.OK, f"{counted(len(own), noun)} reached"))
    return findings, {service.disk for service, finding in verdicts if finding and service.disk}


async def _check(core: Core, service: Service) -> Finding | None:
    check, noun = _ROLES[service.role]
    address, seconds = service.address, core.context.timeout_seconds
    method = methods.IDENTIFY_META if service.role == META else methods.IDENTIFY_STORAGE

    def failed(detail: str, remedy: str) -> Finding:
        return Finding(check, Verdict.FAILED, f"{service.name} at {address} {detail}", remedy)

    try:
        found = (await core.frames.call(address, method, Empty(), timeout_seconds=seconds)).message
    except RpcError as error:
        if error.transient:
            remedy = f"if it runs, open its port to this host, or {_ADVERTISE}"
            return failed(f"cannot be reached from here ({_cause(error)})", remedy)
        return failed(f"is not what answers there: that is no {noun} of this cluster", _ADVERTISE)
    if (found.name, found.address) != (service.name, service.address):
        return failed(f"is not what answers there: that is {found.name}", _ADVERTISE)
    if service.role == META:
        batch = Batch(operations=[Operation(stat=Stat())])
        try:
            await core.frames.call(address, methods.EXECUTE, batch, timeout_seconds=seconds)
        except RpcError as error:
            detail = f"answers, but cannot read the metadata ({_cause(error)})"
            return failed(detail, "check its engine, and its log")
    return None


def _cause(error: RpcError) -> str:
    return error.message.partition("; ")[0]
