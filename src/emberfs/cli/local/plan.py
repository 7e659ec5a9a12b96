"""What a local cluster consists of, and how the flags of `up` bear on that."""

from dataclasses import dataclass, field, replace

from emberfs.address import SCHEME, join_address
from emberfs.cli.services.engine import EMBEDDED, Engine, choose_engine
from emberfs.cli.text import counted
from emberfs.errors import SetupError

HOST = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class Plan:
    managers: int = 1
    meta: int = 1
    storage: int = 3
    replicas: int = 3
    capacity: int | None = None
    """Bytes per disk."""
    ports: dict[str, int] = field(default_factory=dict)
    """By service name."""
    started: bool = False
    """It has been writable, so it may hold files."""
    cluster_id: str = ""
    """Known once it has started."""

    def names(self, role: str) -> list[str]:
        count = {"manager": self.managers, "meta": self.meta, "storage": self.storage}[role]
        return [f"{role}-{number}" for number in range(1, count + 1)]

    def roles(self) -> dict[str, str]:
        """By service name."""
        return {name: role for role in ("manager", "meta", "storage") for name in self.names(role)}

    def address(self, name: str) -> str:
        return join_address(HOST, self.ports[name])

    @property
    def manager_addresses(self) -> tuple[str, ...]:
        return tuple(self.address(name) for name in self.names("manager"))

    @property
    def url(self) -> str:
        return SCHEME + ",".join(self.manager_addresses)


def new_plan(flags: dict[str, int]) -> Plan:
    """`flags` holds those that were given, by the name of their field."""
    default = Plan()
    plan = Plan(
        managers=flags.get("managers", default.managers),
        meta=flags.get("meta", default.meta),
        storage=flags.get("storage", default.storage),
        replicas=flags.get("replicas", default.replicas),
        capacity=flags.get("capacity"),
    )
    if plan.replicas > plan.storage:
        raise SetupError(
            f"{plan.replicas} replicas need {counted(plan.replicas, 'storage disk')}, but the "
            f"cluster has {plan.storage}; "
            f"pass --storage {plan.replicas} or --replicas {plan.storage}"
        )
    return plan


def resume_engine(plan: Plan, kept_url: str | None, wanted: Engine | None) -> Engine:
    """Another password or option is taken; another database is not, once there may be files."""
    if wanted and not plan.started:
        return wanted
    kept = choose_engine(kept_url or EMBEDDED)
    if wanted and wanted.place != kept.place:
        raise SetupError(
            f"--engine {wanted.place} conflicts with this cluster, which was made with "
            f"--engine {kept.place}; leave the flag out or use a new directory"
        )
    return wanted or kept


def resume_plan(plan: Plan, flags: dict[str, int]) -> Plan:
    if not plan.started:
        # The storage services may have refused it, and the user must be able to take their advice.
        plan = replace(plan, capacity=flags.get("capacity", plan.capacity))
    if flags.get("storage", plan.storage) < plan.storage:
        raise SetupError(
            f"--storage {flags['storage']} conflicts with this cluster, which has "
            f"{counted(plan.storage, 'disk')}; leave the flag out, and empty a disk with "
            "`emberfs drain`"
        )
    plan = replace(plan, storage=flags.get("storage", plan.storage))
    for name, wanted in flags.items():
        kept = getattr(plan, name)
        if wanted != kept:
            made = f"without --{name}" if kept is None else f"with --{name} {kept}"
            raise SetupError(
                f"--{name} {wanted} conflicts with this cluster, which was made {made}; "
                "leave the flag out or use a new directory"
            )
    return plan
