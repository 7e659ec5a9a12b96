"""The routing table in the forms that are sent: whole, as changes, and one disk's part."""

from collections.abc import Iterable

from emberfs.manager.state import Edit, State
from emberfs.proto.manager_pb2 import META, Chain, Routing


class _Changes:
    """When each thing last changed, oldest first."""

    def __init__(self) -> None:
        self.versions: dict[int, int] = {}

    def note(self, things: Iterable[int], version: int) -> None:
        for thing in things:
            self.versions.pop(thing, None)
            self.versions[thing] = version

    def since(self, version: int) -> Iterable[int]:
        for thing, changed_in in reversed(self.versions.items()):
            if changed_in <= version:
                return
            yield thing


class Routes:
    def __init__(self, state: State) -> None:
        self._state = state
        self._first_version = self.version
        self._whole = Routing()
        self._chains = _Changes()
        self._addresses = _Changes()
        self._touched: dict[int, int] = {}

    @property
    def version(self) -> int:
        return self._state.cluster.routing_version

    def apply(self, edit: Edit) -> None:
        """To the state, too."""
        state = self._state
        addressed = list(edit.disks) if edit.reroutes else []
        chains = [state.chains[chain.id] for chain in edit.chains if chain.id in state.chains]
        state.apply(edit)
        chains += edit.chains + [chain for disk in addressed for chain in state.chains_on(disk)]
        self._touched |= dict.fromkeys(_disks_in(chains), self.version)
        self._chains.note((chain.id for chain in edit.chains), self.version)
        self._addresses.note(addressed, self.version)

    def whole(self) -> Routing:
        if self._whole.version != self.version:
            self._whole = self._routing(self._state.chains.values(), self._state.disks)
        return self._whole

    def since(self, version: int) -> Routing:
        """The whole table, if the caller's is from before this term."""
        if not self._first_version <= version <= self.version:
            return self.whole()
        chains = (self._state.chains[chain] for chain in self._chains.since(version))
        routing = self._routing(chains, self._addresses.since(version))
        routing.base_version = version
        return routing

    def is_current_for(self, disk: int, version: int) -> bool:
        """Whether nothing that concerns the disk has changed since that version."""
        return version >= self._touched.get(disk, self._first_version)

    def for_disk(self, disk: int) -> Routing:
        chains = self._state.chains_on(disk)
        return self._routing(chains, _disks_in(chains))

    def _routing(self, chains: Iterable[Chain], disks: Iterable[int]) -> Routing:
        state = self._state
        return Routing(
            version=self.version,
            chains=chains,
            disk_addresses={d: state.disks[d].service.address for d in disks if d in state.disks},
            meta_addresses=sorted(
                s.address for s in state.services.values() if s.role == META and s.state == "up"
            ),
            default_replicas=state.cluster.default_replicas,
        )


def _disks_in(chains: Iterable[Chain]) -> list[int]:
    return [replica.disk for chain in chains for replica in chain.replicas]
