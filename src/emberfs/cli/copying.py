"""Shows the progress of resyncs and moves, and waits for them."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from emberfs.cli.text import counted, printable, show_seconds, show_size, tell
from emberfs.errors import SetupError
from emberfs.proto.manager_pb2 import Copying, Status

if TYPE_CHECKING:
    from emberfs.admin.cluster import Cluster

REPORT_SECONDS = 5.0
STUCK_SECONDS = 30.0
"""A disk that is restarted meanwhile is no reason to give up."""


def copying_document(copying: Copying) -> dict[str, Any]:
    rate = copying.bytes_per_second
    return {
        "running": copying.running,
        "waiting": copying.waiting,
        "left_bytes": copying.left_bytes,
        "bytes_per_second": round(rate),
        "seconds_left": round(copying.left_bytes / rate) if rate else None,
        "obstacle": copying.obstacle or None,
        "settled": copying.settled,
    }


def describe_copying(document: dict[str, Any]) -> str:
    """Empty if there is none."""
    if not document["running"] and not document["waiting"]:
        return ""
    text = (
        f"{counted(document['running'], 'replica')} under way and {document['waiting']:,} waiting, "
        f"{show_size(document['left_bytes'])} left"
    )
    if document["seconds_left"] is not None:
        left = show_seconds(document["seconds_left"])
        text += f", about {left} at {show_size(document['bytes_per_second'])}/s"
    return text


async def follow(cluster: "Cluster", is_done: Callable[[Status], bool]) -> None:
    """Tells on standard error what it waits for."""
    told_at = moving_at = time.monotonic()
    told = ""
    while True:
        asked_at = time.monotonic()
        if is_done(status := await cluster.look()):
            return
        now, copying = time.monotonic(), status.copying
        if not copying.obstacle or copying.running:
            moving_at = now
        elif now - moving_at > STUCK_SECONDS:
            raise SetupError(printable(copying.obstacle))
        down = [service.name for service in status.services if service.state == "down"]
        text = status.hindrance or describe_copying(copying_document(copying)) or copying.obstacle
        if down and not copying.running and not status.hindrance:
            text = "; ".join(filter(None, [text, f"down: {', '.join(down[:10])}"]))
        if text and text != told and now - told_at > REPORT_SECONDS:
            tell("waiting", printable(text))
            told, told_at = text, now
        # A large cluster's status takes its manager a while.
        await asyncio.sleep(max(0.2, 10 * (now - asked_at)) if now - asked_at < 0.5 else 5)
