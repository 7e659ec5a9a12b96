"""How a chain changes. Everything here is pure: a chain and facts in, the next chain out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from emberfs.errors import InvariantError
from emberfs.proto.manager_pb2 import (
    LAST_SERVING,
    OFFLINE,
    SERVING,
    SYNCING,
    WAITING,
    Chain,
    ChainEvent,
    Move,
    Replica,
)

_ORDER = {SERVING: 0, SYNCING: 1}


@dataclass(frozen=True, slots=True)
class Facts:
    """What the leader knows. A disk may be neither up nor down: its lease might still run."""

    up: Collection[int] = ()
    down: Collection[int] = ()
    """Outwaited: these hold no lease."""
    resting: Collection[int] = ()
    """Failed in this chain a moment ago, and not to be tried again yet."""
    events: Collection[tuple[int, int]] = ()
    """Disk and ChainEvent kind, reported for the chain's present version."""
    replacements: Mapping[int, int] = field(default_factory=dict)
    """The new disk for each outwaited one whose name it has taken."""
    outdated: Collection[int] = ()
    """Outwaited, and now back with less than they once had."""
    accept_loss: bool = False
    lost: Collection[int] = ()
    """Down, and not expected back."""
    draining: Collection[int] = ()


def advance(chain: Chain, facts: Facts) -> Chain:
    """The next version, or `chain` itself if nothing changes."""
    after = Chain()
    after.CopyFrom(chain)
    replicas = list(after.replicas)

    for replica in replicas:
        broken = (replica.disk, ChainEvent.BROKEN) in facts.events
        if broken or replica.disk in facts.down or replica.disk in facts.outdated:
            replica.state = OFFLINE
        if replica.disk in facts.outdated:
            replica.keeper = replica.ahead = False
    move = after.move if after.HasField("move") else None
    move = _replace_disks(replicas, move, facts)
    _promote_or_restart(replicas, facts)
    _record_keepers(replicas, facts, chain.quorum)
    move = move and _carry_on(replicas, move, facts)
    _queue_for_sync(replicas, move, facts)

    # The sort is stable: serving replicas keep their order, and a newcomer joins at the end.
    replicas.sort(key=lambda replica: _ORDER.get(replica.state, 2))
    if replicas == list(chain.replicas) and (move or Move()) == chain.move:
        return chain
    return Chain(
        id=chain.id, version=chain.version + 1, replicas=replicas, quorum=chain.quorum, move=move
    )


def begin_move(chain: Chain, move: Move) -> Chain:
    """The target is added, and syncs like any replica that has missed everything."""
    if chain.HasField("move") or any(r.disk == move.target for r in chain.replicas):
        raise InvariantError(f"chain {chain.id} cannot take this move")
    replicas = list(chain.replicas)
    # With anyone else out of the chain, `advance` decides whose turn it is.
    whole = all(replica.state == SERVING for replica in replicas)
    replicas.append(Replica(disk=move.target, state=SYNCING if whole else WAITING))
    return Chain(
        id=chain.id, version=chain.version + 1, replicas=replicas, quorum=chain.quorum, move=move
    )


def may_resign(chain: Chain, up: Collection[int]) -> bool:
    """Whether the move's source is one replica too many. It holds a lease, so it has to stop
    serving by itself before it is dropped."""
    return chain.HasField("move") and all(
        replica.state == SERVING and replica.disk in up for replica in chain.replicas
    )


def to_blame(chain: Chain, reporter: int) -> int | None:
    """Who should leave when `reporter` cannot pass updates on, though both reach the manager."""
    members = [r for r in chain.replicas if r.state in _ORDER]
    disks = [replica.disk for replica in members]
    if reporter not in disks[:-1]:
        return None
    successor = members[disks.index(reporter) + 1]
    # With no replica to spare, the reporter has probably lost another successor already, which
    # points to a fault on its own side.
    spare = sum(replica.state == SERVING for replica in members) > chain.quorum
    return successor.disk if spare or successor.state == SYNCING else reporter


def _serving(replicas: list[Replica]) -> list[Replica]:
    return [replica for replica in replicas if replica.state == SERVING]


def _replace_disks(replicas: list[Replica], move: Move | None, facts: Facts) -> Move | None:
    for replica in list(replicas):
        new = facts.replacements.get(replica.disk)
        if new is None or any(other.disk == new for other in replicas):
            continue
        # The last disk with the data keeps its place: it may only have been left unmounted.
        last = replica.keeper and sum(other.keeper for other in replicas) == 1
        if last and not facts.accept_loss:
            continue
        replicas.remove(replica)
        if move and replica.disk in (move.source, move.target):
            move = None  # The other of the two stays.
        else:
            replicas.append(Replica(disk=new))
    return move


def _carry_on(replicas: list[Replica], move: Move, facts: Facts) -> Move | None:
    """Ends a move by dropping one of its two replicas, but never one that is still needed."""
    by_disk = {replica.disk: replica for replica in replicas}
    lost = [disk for disk in by_disk if _is_given_up(disk, facts) and disk != move.target]
    if lost and move.source not in lost:
        # The copy that is under way is the quickest cure.
        reason = Move.DRAIN if lost[0] in facts.draining else Move.HEAL
        move = Move(source=lost[0], target=move.target, reason=reason)
    source, target = by_disk[move.source], by_disk[move.target]
    if target.state == SERVING:
        # While another replica is out, a source that can still serve is worth keeping.
        others_serve = all(r.state == SERVING for r in replicas if r is not source)
        leaver = source if others_serve or source.disk in facts.down else None
    else:
        # A target that has only restarted keeps what it has copied, unless there is a hurry.
        hopeless = (
            (target.disk, ChainEvent.BROKEN) in facts.events
            or target.disk in facts.lost
            or target.disk in facts.draining
            or (target.disk in facts.down and bool(lost))
        )
        needless = move.reason == Move.HEAL and source.state == SERVING
        leaver = target if hopeless or needless else None
    if leaver is None or leaver.state == SERVING:
        return move
    if leaver.keeper or leaver.ahead:
        if leaver.disk not in facts.lost or not _serving(replicas):
            return move
        # The chain is short of its quorum, and only further moves can bring that back.
        _hand_over(leaver, replicas)
    replicas.remove(leaver)
    return None


def _is_given_up(disk: int, facts: Facts) -> bool:
    return disk in facts.lost or (disk in facts.down and disk in facts.draining)


def _hand_over(leaver: Replica, replicas: list[Replica]) -> None:
    """Those that serve have all that it had."""
    was_ahead = leaver.ahead
    for replica in replicas:
        replica.keeper |= replica.state == SERVING
        if was_ahead:
            replica.ahead = replica.state == SERVING


def _promote_or_restart(replicas: list[Replica], facts: Facts) -> None:
    if serving := _serving(replicas):
        if (serving[-1].disk, ChainEvent.SYNCED) in facts.events:
            for replica in replicas:
                if replica.state == SYNCING:
                    replica.state = SERVING
        return
    for replica in replicas:
        if replica.state == SYNCING:
            replica.state = OFFLINE
    eligible = [r for r in replicas if r.ahead] or [r for r in replicas if r.keeper]
    if facts.accept_loss:
        eligible += [r for r in replicas if r.keeper] + replicas
    first = next((r for r in eligible if r.disk in facts.up and r.disk not in facts.resting), None)
    if first is not None:
        # Keepers may differ in an update that was never acknowledged. So one restarts the chain,
        # the others copy from it, and until they have, no other may take its place.
        first.state, first.keeper = SERVING, True
        for replica in replicas:
            replica.ahead = replica is first


def _record_keepers(replicas: list[Replica], facts: Facts, quorum: int) -> None:
    serving = _serving(replicas)
    if len(serving) >= quorum:
        for replica in replicas:
            replica.keeper, replica.ahead = replica.state == SERVING, False
    elif any((replica.disk, ChainEvent.UNSETTLED) in facts.events for replica in serving):
        for replica in replicas:
            replica.ahead = replica.state == SERVING
            replica.keeper |= replica.ahead


def _queue_for_sync(replicas: list[Replica], move: Move | None, facts: Facts) -> None:
    # A replica that returns has little to copy, so it goes before a move's target.
    target = next((r for r in replicas if move and r.disk == move.target), None)
    returning = any(
        r is not target
        and r.state not in _ORDER
        and r.disk in facts.up
        and r.disk not in facts.resting
        for r in replicas
    )
    if target and target.state == SYNCING and returning:
        target.state = WAITING
    vacancy = bool(_serving(replicas)) and all(replica.state != SYNCING for replica in replicas)
    for replica in sorted(replicas, key=lambda replica: replica is target):
        if replica.state in _ORDER:
            continue
        if replica.disk not in facts.up:
            if replica.state != WAITING:
                replica.state = LAST_SERVING if replica.keeper else OFFLINE
        elif vacancy and replica.disk not in facts.resting:
            replica.state, vacancy = SYNCING, False
        else:
            replica.state = WAITING
