"""What follows from a Chain or a Service message, for every reader alike."""

from emberfs.address import split_address
from emberfs.proto.manager_pb2 import Chain, Service


def replica_count(chain: Chain) -> int:
    """How many copies the chain is meant to have. During a move it lists one more."""
    return len(chain.replicas) - chain.HasField("move")


def host_of(service: Service) -> str:
    return service.host or split_address(service.address)[0].lower()
