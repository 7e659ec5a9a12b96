"""A typed handle for every RPC in proto/."""

import zlib
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from emberfs.proto import common_pb2 as common
from emberfs.proto import manager_pb2 as manager
from emberfs.proto import meta_pb2 as meta
from emberfs.proto import storage_pb2 as storage

RequestT = TypeVar("RequestT", bound=Message)
ReplyT = TypeVar("ReplyT", bound=Message)


@dataclass(frozen=True, slots=True)
class Method(Generic[RequestT, ReplyT]):
    service: str
    name: str
    number: int
    """Names the method in a frame: the CRC-32 of its gRPC path."""
    request: type[RequestT]
    reply: type[ReplyT]
    bulk: bool
    """Moves a payload, so only frames carry it."""
    for_users: bool
    """A user's token may call it, and its handler then checks that user's rights."""

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


ALL: list[Method[Any, Any]] = []


def _method(
    name: str,
    request: type[RequestT],
    reply: type[ReplyT],
    *,
    bulk: bool = False,
    users: bool = False,
) -> Method[RequestT, ReplyT]:
    service, short = f"emberfs.v1.{name}".split("/")
    number = zlib.crc32(f"/{service}/{short}".encode())
    method = Method(service, short, number, request, reply, bulk, users)
    ALL.append(method)
    return method


GET_ROUTING = _method(
    "Manager/GetRouting", manager.RoutingRequest, manager.RoutingReply, users=True
)
GET_STATUS = _method("Manager/GetStatus", common.Empty, manager.Status, users=True)
GET_SPACE = _method("Manager/GetSpace", common.Empty, manager.ClusterSpace, users=True)
DISK_HEARTBEAT = _method("Manager/DiskHeartbeat", manager.DiskReport, manager.DiskLease)
SERVICE_HEARTBEAT = _method("Manager/ServiceHeartbeat", manager.Service, common.Empty)
ENSURE_CHAINS = _method("Manager/EnsureChains", manager.ChainsRequest, manager.RoutingReply)
SET_FENCE = _method("Manager/SetFence", common.Fence, manager.FenceReply)
ACCEPT_LOSS = _method("Manager/AcceptLoss", common.Empty, manager.RestartedChains)
DRAIN = _method("Manager/Drain", manager.DrainRequest, common.Empty)
HOLD = _method("Manager/Hold", manager.HoldRequest, common.Empty)
ADD_TOKEN = _method("Manager/AddToken", manager.TokenRecord, common.Empty)
LIST_TOKENS = _method("Manager/ListTokens", common.Empty, manager.TokenList)
REVOKE_TOKENS = _method("Manager/RevokeTokens", manager.TokenIds, common.Empty)
CHECK_TOKENS = _method("Manager/CheckTokens", manager.TokenIds, manager.TokenIds)

EXECUTE = _method("Meta/Execute", meta.Batch, meta.BatchReply, users=True)
OPEN_SESSION = _method("Meta/OpenSession", meta.OpenSessionRequest, meta.SessionLease, users=True)
RENEW_SESSION = _method("Meta/RenewSession", meta.Renewal, meta.SessionLease, users=True)
CLOSE_SESSION = _method("Meta/CloseSession", meta.CloseSessionRequest, common.Empty, users=True)
WATCH_LOCKS = _method("Meta/WatchLocks", meta.LockWatch, meta.LockWatchReply, users=True)
SCAN = _method("Meta/Scan", meta.ScanRequest, meta.ScanReply)
EXAMINE = _method("Meta/Examine", meta.ExamineRequest, meta.ExamineReply)
IDENTIFY_META = _method("Meta/Identify", common.Empty, manager.Service, users=True)
DISCARD_LOST = _method("Meta/DiscardLost", meta.ScanRequest, meta.ScanReply)

READ = _method("Storage/Read", storage.ReadRequest, storage.ReadReply, bulk=True, users=True)
LIST_CHUNKS = _method("Storage/ListChunks", storage.ListRequest, storage.ChunkList, users=True)
WRITE = _method("Storage/Write", storage.WriteRequest, storage.WriteReply, bulk=True, users=True)
TRUNCATE = _method("Storage/Truncate", storage.TruncateRequest, storage.Progress)
REMOVE_CONTENTS = _method("Storage/RemoveContents", storage.RemoveRequest, storage.Progress)
RESERVE = _method("Storage/Reserve", storage.ReserveRequest, common.Empty)
FORWARD = _method("Storage/Forward", storage.ForwardRequest, common.Empty, bulk=True)
COMPARE = _method("Storage/Compare", storage.CompareRequest, storage.ChunkList)
DIGEST = _method("Storage/Digest", storage.DigestRequest, storage.ChunkList)
FETCH = _method("Storage/Fetch", storage.FetchRequest, storage.Update, bulk=True)
SCRUB = _method("Storage/Scrub", storage.ScrubRequest, storage.ScrubReply)
RESTORE = _method("Storage/Restore", storage.RestoreRequest, common.Empty)
IDENTIFY_STORAGE = _method("Storage/Identify", common.Empty, manager.Service, users=True)
