"""Lets a caller find out which process it has reached."""

from emberfs.net.rpc import Call, Handlers
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Empty
from emberfs.proto.manager_pb2 import META, STORAGE, Service

_METHODS = {META: methods.IDENTIFY_META, STORAGE: methods.IDENTIFY_STORAGE}


def identifying(handlers: Handlers, identity: Service) -> Handlers:
    async def identify(_: Call[Empty]) -> Service:
        return identity

    if method := _METHODS.get(identity.role):
        handlers.add(method, identify)
    return handlers
