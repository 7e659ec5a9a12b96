"""`emberfs recover`."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

import typer

from emberfs.cli.options import ClusterOption, TimeoutOption, TokenOption
from emberfs.cli.text import counted, printable
from emberfs.errors import SetupError
from emberfs.proto.common_pb2 import Empty
from emberfs.proto.manager_pb2 import SERVING, Chain, Status


def recover(
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Give up the writes that only lost disks hold.")
    ] = False,
    cluster: ClusterOption = None,
    token: TokenOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """Restart chains whose up-to-date disks are gone for good. This loses data.

    A chain that is down waits for a disk that holds every acknowledged write, and restarts by
    itself when one returns. If none ever will, this restarts it from an older or empty replica.
    What that replica lacks then reads as old bytes or as zeros, with no error, and a lost disk that
    returns after all is overwritten to match.
    """
    from emberfs.client.credentials import resolve

    addresses, token = resolve(cluster, token)
    asyncio.run(_recover(addresses, token, timeout, accept_loss))


async def _recover(
    addresses: Sequence[str], token: str, timeout_seconds: float, accept_loss: bool
) -> None:
    from emberfs.admin.cluster import Cluster
    from emberfs.proto.methods import ACCEPT_LOSS
    from emberfs.runtime import Runtime

    async with Cluster(Runtime(), addresses, token, timeout_seconds) as cluster:
        if hindrance := (await cluster.look()).hindrance:
            if not accept_loss:
                raise SetupError(printable(hindrance))
            await cluster.ask_manager(ACCEPT_LOSS, Empty())
            if (await cluster.look()).hindrance:
                raise SetupError("some disks may still answer; run this again in a few seconds")
            print("The chains are as the running disks last knew them.")
        down = _down(cluster.status)
        if not down:
            print("No chain is down, so there is nothing to recover.")
            return
        if not accept_loss:
            # Where one is ahead, the others may not restart the chain.
            awaited = {
                cluster.name_of(replica.disk)
                for chain in down
                for replica in [r for r in chain.replicas if r.ahead] or chain.replicas
                if replica.keeper
            }
            raise SetupError(
                f"{counted(len(down), 'chain')} cannot restart without losing writes; bring back "
                f"the disks of {printable(', '.join(sorted(awaited)))}, or, if they are gone for "
                "good, pass --accept-loss"
            )
        await cluster.ask_manager(ACCEPT_LOSS, Empty())
        # Not from the reply: if that was lost, the retry found nothing left to restart.
        still_down = _down(await cluster.look())
    if restarted := sorted({chain.id for chain in down} - {chain.id for chain in still_down}):
        print(f"Restarted {counted(len(restarted), 'chain')}: {' '.join(map(str, restarted))}")
        print("Files on them may hold old bytes or zeros. Verify them against another copy.")
    if still_down:
        raise SetupError(
            f"no replica of {counted(len(still_down), 'chain')} is running; start a storage "
            "service for each, with an empty disk under the old name if need be, and run this again"
        )


def _down(status: Status) -> list[Chain]:
    return [c for c in status.routing.chains if all(r.state != SERVING for r in c.replicas)]
