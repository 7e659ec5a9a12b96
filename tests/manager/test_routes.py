"""A table that follows by changes equals one that is sent whole, and so does what reads it."""

from random import Random
from types import SimpleNamespace

import numpy as np

from emberfs.chains.replicas import Replicas
from emberfs.chains.table import Table
from emberfs.chunk import RANGE
from emberfs.manager.routes import Routes
from emberfs.manager.state import Edit, State
from emberfs.proto.common_pb2 import Fence
from emberfs.proto.manager_pb2 import (
    OFFLINE,
    SERVING,
    Chain,
    ClusterRecord,
    DiskRecord,
    Replica,
    Service,
)
from emberfs.runtime import Runtime

DISKS = range(1, 9)


def addressed(disk, port):
    return DiskRecord(service=Service(disk=disk, address=f"host-{disk}:{port}"))


def new_routes():
    disks = {disk: addressed(disk, 1) for disk in DISKS}
    return Routes(State(ClusterRecord(routing_version=5), Fence(), {}, disks, {}, {}))


def random_edit(random, number):
    if random.random() < 0.2:
        return Edit(disks={(disk := random.choice(DISKS)): addressed(disk, number)}, reroutes=True)
    replicas = [
        Replica(disk=disk, state=random.choice((SERVING, SERVING, OFFLINE)))
        for disk in random.sample(DISKS, 3)
    ]
    chain = Chain(id=random.randint(1, 2 + number // 10), version=number, replicas=replicas)
    return Edit(chains=[chain])


def test_changes_add_up_to_the_whole_table_and_to_the_same_replicas():
    random, routes = Random(0), new_routes()
    router = SimpleNamespace(table=Table(routes.whole()))
    following, suspects = Replicas(Runtime(), router), set()
    for number in range(2, 300):
        routes.apply(random_edit(random, number))
        if random.random() < 0.5:
            continue
        changes = routes.since(router.table.version)
        assert changes.base_version == router.table.version
        router.table, whole = Table(changes, router.table), Table(routes.whole())
        assert (router.table.routes, router.table.addresses) == (whole.routes, whole.addresses)
        assert Table(router.table.routing).routes == whole.routes
        if random.random() < 0.1:
            following.suspect(address := whole.addresses[random.choice(DISKS)])
            following._suspects[address] = float("inf")
            suspects.add(address)
        for chain, route in whole.routes.items():
            ranges = np.array([(1, index, chain, 0, 0, 1) for index in range(64)], RANGE)
            slots, addresses = following.for_ranges(ranges)
            usable = {whole.addresses[disk] for disk in route.serving} - suspects
            assert {addresses[slot] for slot in slots if slot >= 0} == usable


def test_a_table_from_before_this_leader_is_replaced_whole():
    routes = new_routes()
    routes.apply(random_edit(Random(1), 2))
    assert routes.since(4) == routes.since(0) == routes.since(99) == routes.whole()


def test_a_disk_is_current_exactly_until_its_own_part_changes():
    random, routes = Random(2), new_routes()
    known = {disk: Table(routes.for_disk(disk)) for disk in DISKS}
    for number in range(2, 300):
        routes.apply(random_edit(random, number))
        for disk, old in known.items():
            new = Table(routes.for_disk(disk))
            same = (new.routes, new.addresses) == (old.routes, old.addresses)
            assert routes.is_current_for(disk, old.version) == same
            if not same:
                known[disk] = new
