"""Runs a local cluster's services, and restarts those that die, until it is told to stop."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from emberfs.cli.failures import describe
from emberfs.cli.local import locks
from emberfs.cli.local.child import Child
from emberfs.cli.local.directory import ClusterDirectory
from emberfs.cli.local.plan import Plan, new_plan, resume_engine, resume_plan
from emberfs.cli.local.ports import reserve_ports
from emberfs.cli.logs import log_to_stderr, trim_log
from emberfs.cli.serve import VARIABLES
from emberfs.cli.services.engine import VARIABLE, Engine
from emberfs.cli.text import tell
from emberfs.client.credentials import forget_local, remember_local
from emberfs.errors import SetupError
from emberfs.runtime.tls import Tls

log = logging.getLogger(__name__)

TEND_SECONDS = 0.1
STOP_SECONDS = 20.0


def supervise(
    directory: ClusterDirectory,
    flags: dict[str, int],
    wanted_engine: Engine | None,
    port: int | None,
    on_ready: Callable[[], None],
) -> None:
    """Returns once the services have stopped again."""
    with ExitStack() as held:
        if not directory.path.is_dir():
            # A command that is refused leaves nothing behind.
            with ExitStack() as trial:
                reserve_ports(new_plan(flags), port, trial)
            directory.create()
        lock = _claim(directory, held)
        if plan := directory.read_plan():
            plan = resume_plan(plan, flags)
        else:
            directory.require_empty()
            plan = new_plan(flags)
        engine = resume_engine(plan, directory.engine_url(), wanted_engine)
        if plan.started and not engine.networked:
            directory.require_stores()
        elif plan.started:
            directory.require_original()
        plan = replace(plan, ports=reserve_ports(plan, port, held))
        if directory.relocated():
            tell("warning", f"{directory.path} was copied or moved, so it has a new token")
        directory.save(plan)
        if not plan.started:
            directory.save_engine_url(engine.url)
        held.callback(_withdraw, directory, lock)
        directory.publish_url(plan.url, Tls.from_environment().ca)
        locks.become_supervisor(directory.path, held)
        asyncio.run(_run(directory, plan, engine, lock, on_ready))


def _withdraw(directory: ClusterDirectory, lock: int) -> None:
    if locks.still_at(directory.path, lock):  # Else the path may be another cluster's by now.
        directory.withdraw_url()
        forget_local(directory.path)


def _claim(directory: ClusterDirectory, held: ExitStack) -> int:
    # The services of a supervisor that was just killed take a moment to follow it.
    wait_seconds = 5 if locks.supervisor_pid(directory.path) is None else 0
    lock = held.enter_context(locks.lock_directory(directory.path, wait_seconds))
    if lock is None:
        raise SetupError(
            f"{directory.path} is in use by a running cluster; "
            "use that one, or stop it first with `emberfs down`"
        )
    return lock


def _children(directory: ClusterDirectory, plan: Plan, engine: Engine, lock: int) -> list[Child]:
    environment = {key: value for key, value in os.environ.items() if key not in VARIABLES}
    environment |= {"EMBERFS_CLUSTER": plan.url, "EMBERFS_TOKEN": directory.token()}
    by_role = {
        "manager": [
            f"--replicas={plan.replicas}",
            f"--disks={plan.storage}",
            f"--cluster-id={plan.cluster_id}",
        ],
        "meta": [],
        "storage": [f"--capacity={plan.capacity}"] if plan.capacity else [],
    }
    children = []
    for name, role in plan.roles().items():
        place = [f"--listen={plan.address(name)}", f"--data-dir={directory.data_dir(role, name)}"]
        log_file = directory.logs / f"{name}.log"
        variables = environment if role == "storage" else environment | {VARIABLE: engine.url}
        children.append(Child(name, role, place + by_role[role], variables, log_file, lock))
    return children


async def _run(
    directory: ClusterDirectory, plan: Plan, engine: Engine, lock: int, on_ready: Callable[[], None]
) -> None:
    children = _children(directory, plan, engine, lock)
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # Under nohup a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    # Until the cluster is ready, a failure is reported once, as the command's error.
    logging.getLogger().addHandler(quiet := logging.NullHandler())
    starting = asyncio.create_task(_start(directory, plan, engine, children))
    ready = False
    try:
        while not stopping.is_set():
            # Services would go on acknowledging writes to deleted files, out of reach of `down`.
            if not locks.still_at(directory.path, lock):
                raise SetupError(
                    f"{directory.path} was moved or removed, so its cluster has stopped; "
                    "run `emberfs up` where it is now"
                )
            for child in children:
                child.tend()
            if not ready and starting.done():
                starting.result()
                on_ready()
                ready = True
                logging.getLogger().removeHandler(quiet)
                log_to_stderr("supervisor")
            trim_log(directory.logs / "supervisor.log")
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), TEND_SECONDS)
    finally:
        starting.cancel()
        await _stop(children)
    if not ready:
        raise SetupError("the cluster was stopped before it was ready; run `emberfs up` again")


async def _start(
    directory: ClusterDirectory, plan: Plan, engine: Engine, children: list[Child]
) -> None:
    # Imported while the services start, rather than before.
    from emberfs.cli.local.readiness import wait_until_ready

    cluster_id = await wait_until_ready(plan, directory.token(), children, directory.logs)
    directory.save(replace(plan, started=True, cluster_id=cluster_id))
    # Only now, so that a mistyped password does not replace the right one.
    directory.save_engine_url(engine.url)
    try:
        remember_local(directory.path)
    except OSError as error:
        tell("warning", f"clients need `emberfs env` to find this cluster: {describe(error)}")


async def _stop(children: list[Child]) -> None:
    for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        for child in children:
            for number in numbers:
                child.signal(number)
        deadline = time.monotonic() + STOP_SECONDS
        while any(child.pid for child in children) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for child in children:
            if child.pid:
                log.warning("%s has not stopped after %s", child.name, numbers[0].name)
