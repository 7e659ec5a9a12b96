"""One end of a reliable connection."""

import secrets
import time
from ipaddress import IPv6Address
from typing import Any

from emberfs.net.rdma.binding import GRH_REQUIRED, RELIABLE_CONNECTION, Access, attempting, verbs
from emberfs.net.rdma.device import CHECK_HOST, Device
from emberfs.net.rdma.owner import Owner
from emberfs.net.rdma.settings import RdmaError
from emberfs.proto.rdma_pb2 import RdmaEndpoint

CHECK_FABRIC = "check that both hosts are on one fabric, and EMBERFS_RDMA_DEVICE and _GID on each"
ACK_TIMEOUT_EXPONENT = 17
"""4.096 µs times two to this power: about half a second."""
RETRIES = 6
"""Soft-RoCE takes 7 to mean for ever."""
BLOCKED_SECONDS = 0.5
REST_SECONDS = 10.0
_HOP_LIMIT = 64


class QueuePair:
    def __init__(
        self, device: Device, domain: Any, completions: Any, depth: int, grants: Access
    ) -> None:
        """`grants` is all that the peer may do, whichever keys it knows."""
        self.closed = False
        self._device, port = device, device.port
        self._owner = Owner()
        api = verbs()
        with attempting(f"make a queue pair on {port.device}", CHECK_HOST):
            link = device.context.query_port(port.number)
            sizes = api.QPCap(max_send_wr=depth, max_recv_wr=1)
            kind = api.QPInitAttr(
                RELIABLE_CONNECTION, scq=completions, rcq=completions, cap=sizes, sq_sig_all=0
            )
            self.handle = self._owner.add(api.QP(domain, kind))
            self._attributes = api.QPAttr(port_num=port.number)
            self._attributes.qp_access_flags = int(grants)
            self.handle.to_init(self._attributes)
        self.endpoint = RdmaEndpoint(
            gid=port.gid.packed,
            lid=link.lid,
            queue_pair=self.handle.qp_num,
            # Never the peer's choice, which could aim this end at a third party's connection.
            first_packet=secrets.randbits(24),
            mtu=link.active_mtu,
            reads=device.reads,
            needs_gid=port.ethernet or bool(link.flags & GRH_REQUIRED),
        )

    def connect(self, peer: RdmaEndpoint) -> None:
        if (
            len(peer.gid) != 16
            or max(peer.queue_pair, peer.first_packet) >> 24
            or peer.lid >> 16
            or not (peer.mtu and peer.reads)
        ):
            raise RdmaError("the peer's RDMA address is malformed", "run one release on both")
        # Over an address that nobody answers for, the kernel waits a second and pyverbs holds the
        # GIL. Many of those in a row would cost a storage service its lease.
        started = time.monotonic()
        if started < self._device.resting_until:
            raise RdmaError("another peer's RDMA address has just proved unreachable", CHECK_FABRIC)
        try:
            self._connect(peer)
        except RdmaError:
            if time.monotonic() - started >= BLOCKED_SECONDS:
                self._device.resting_until = time.monotonic() + REST_SECONDS
            raise

    def _connect(self, peer: RdmaEndpoint) -> None:
        api, port, own, attributes = verbs(), self._device.port, self.endpoint, self._attributes
        gid, by_gid = IPv6Address(peer.gid), own.needs_gid or peer.needs_gid
        with attempting(f"reach {gid.ipv4_mapped or gid} from {port}", CHECK_FABRIC):
            route = api.GlobalRoute(
                dgid=api.GID(peer.gid.hex(":", 2)), sgid_index=port.gid_index, hop_limit=_HOP_LIMIT
            )
            attributes.ah_attr = api.AHAttr(
                dlid=peer.lid, is_global=int(by_gid), port_num=port.number, gr=route
            )
            attributes.dest_qp_num = peer.queue_pair
            attributes.path_mtu = min(own.mtu, peer.mtu)
            attributes.rq_psn, attributes.sq_psn = peer.first_packet, own.first_packet
            attributes.max_rd_atomic = attributes.max_dest_rd_atomic = min(own.reads, peer.reads)
            attributes.timeout, attributes.retry_cnt = ACK_TIMEOUT_EXPONENT, RETRIES
            self.handle.to_rts(attributes)

    def close(self) -> None:
        """Once this returns, the card moves no more bytes for either end."""
        self.closed = True
        self._owner.close()
