"""The cluster as `emberfs status` shows it."""

from emberfs.manager.leader import Leader
from emberfs.proto.copies import changed
from emberfs.proto.manager_pb2 import MANAGER, META, SERVING, Service, Status


def status_of(leader: Leader, own: Service) -> Status:
    state, is_up = leader.state, leader.liveness.is_up
    services = [changed(own, state="leader")]
    for key, service in sorted(state.services.items()):
        if key != (own.role, own.name):
            running = "standby" if service.role == MANAGER else "up"
            services.append(changed(service, state=running if is_up(key) else "down"))
    disks = []
    for disk, record in state.disks.items():
        latest = leader.reports.get(disk, record).service
        disks.append(changed(latest, state="up" if is_up(disk) else "down"))
    services += sorted(disks, key=lambda service: service.name)

    chains = state.chains.values()
    serving = [sum(r.state == SERVING and is_up(r.disk) for r in c.replicas) for c in chains]
    counts = list(zip(serving, chains, strict=True))
    return Status(
        healthy=bool(chains) and all(count == len(chain.replicas) for count, chain in counts),
        writable=bool(chains)
        and all(count >= chain.quorum for count, chain in counts)
        and any(service.role == META and service.state == "up" for service in services),
        services=services,
        routing=leader.term.routing,
        cluster_id=state.cluster.id,
    )
