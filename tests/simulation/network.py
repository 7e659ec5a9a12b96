"""Byte streams between simulated processes, and all that can go wrong with them.

Production code writes one frame at a time, so a frame can be dropped or repeated whole. That is
more than TCP would do, and covers what a proxy, a reconnection or a retry can.
"""

import asyncio
import errno
import os
import struct
from collections import deque
from dataclasses import dataclass

from google.protobuf.text_format import MessageToString

from emberfs.net.frames import HEADER_BYTES, Kind
from emberfs.proto import methods
from emberfs.proto.common_pb2 import Failure

_KIND_AT = 3
_METHODS = {method.number: method for method in methods.ALL}


@dataclass(frozen=True, slots=True)
class Weather:
    """For each frame, the chance of each mishap."""

    drop: float = 0.0
    reset: float = 0.0
    duplicate: float = 0.0
    delay: float = 0.0
    longest_delay_seconds: float = 0.0


class Network:
    def __init__(self, scheduler, latency_seconds):
        self.scheduler = scheduler
        self.weather = None
        self.listeners = {}
        self.ends = {}
        self.cuts = {}
        """By sending and receiving host, how many partitions lie between them."""
        self.dark_hosts = set()
        """Without power, so that they refuse nothing either."""
        self._latency_seconds = latency_seconds

    def latency(self):
        return self._latency_seconds * (0.2 + 4 * self.scheduler.random.random() ** 4)

    def cut(self, pairs):
        for pair in pairs:
            self.cuts[pair] = self.cuts.get(pair, 0) + 1

    def mend(self, pairs):
        for pair in pairs:
            self.cuts[pair] -= 1
            if not self.cuts[pair]:
                del self.cuts[pair]
        for end in list(self.ends):
            end.send_held()

    def joins(self, one, other):
        return (one, other) not in self.cuts and (other, one) not in self.cuts

    def forget(self, process):
        """It has died. Unless its host is dark, the kernel resets its connections."""
        self.listeners = {a: entry for a, entry in self.listeners.items() if entry[0] != process}
        for end in [end for end in self.ends if end.process is process]:
            end.vanish()


class Interface:
    """One process's view of the network, as Runtime wants it."""

    encrypted = False

    def __init__(self, network, process):
        self._network = network
        self._process = process

    async def listen(self, address, accept):
        self._network.listeners[address] = self._process, accept
        return _Listener(self._network, address)

    async def connect(self, address, protocol):
        network, host = self._network, address.partition(":")[0]
        await asyncio.sleep(network.latency())
        while host in network.dark_hosts or not network.joins(self._process.name, host):
            await asyncio.sleep(1.0)
        if address not in network.listeners:
            raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        _join(network, self._process, protocol, *network.listeners[address])


@dataclass(slots=True)
class _Listener:
    network: Network
    address: str

    def close(self):
        del self.network.listeners[self.address]


def _join(network, client, protocol, server, accept):
    near, far = _End(network, client), _End(network, server)
    near.peer, far.peer = far, near
    near.accept = accept
    server.call_soon(lambda: far.open(accept()))
    near.open(protocol)
    return near


class _End:
    """A transport. None in place of bytes is a reset."""

    def __init__(self, network, process):
        self.process = process
        self.peer = self.accept = self._protocol = self._hello = None
        self._network = network
        self._scheduler = network.scheduler
        self._closed = False
        self._reading = True
        self._unread = deque()
        self._held = []
        self._last_arrival = 0.0
        network.ends[self] = None

    def open(self, protocol):
        self._protocol = protocol
        protocol.connection_made(self)

    def writelines(self, buffers):
        if self._closed:
            return
        frame, scheduler = b"".join(buffers), self._scheduler
        self._hello = self._hello or frame
        if scheduler.trace and frame[_KIND_AT] != Kind.HELLO:
            scheduler.say(f"-> {self.peer.process.name} {_describe(frame)}")
        weather, delay = self._network.weather, 0.0
        if weather:
            request = frame[_KIND_AT] == Kind.REQUEST
            if request and scheduler.chance(weather.duplicate):
                later = scheduler.random.random() ** 2 * weather.longest_delay_seconds
                self.peer.process.call_later(later, self._repeat, frame)
            if scheduler.chance(weather.reset):
                scheduler.note("network: connection reset")
                self.abort()
                return
            if frame[_KIND_AT] != Kind.HELLO and scheduler.chance(weather.drop):
                scheduler.note("network: frame dropped")
                return
            if scheduler.chance(weather.delay):
                scheduler.note("network: frame delayed")
                delay = scheduler.random.random() ** 3 * weather.longest_delay_seconds
        self._send(frame, delay)
        scheduler.moment(self.process)

    def _send(self, data, delay=0.0):
        network, peer = self._network, self.peer
        if self._held or (network.cuts and (self.process.name, peer.process.name) in network.cuts):
            self._held.append(data)
        elif not peer._closed:
            arrival = max(self._scheduler.now + network.latency() + delay, self._last_arrival)
            self._last_arrival = arrival
            peer.process.call_at_true_time(arrival, peer._arrive, (data,))
        elif data and peer.process.name not in network.dark_hosts:
            peer._send(None)

    def send_held(self):
        held, self._held = self._held, []
        for data in held:
            self._send(data)
        if self._closed and not self._held:
            del self._network.ends[self]

    def _repeat(self, frame):
        """On a connection of its own, so that it can arrive long after later frames."""
        if self._network.joins(self.process.name, self.peer.process.name):
            self._scheduler.note("network: request duplicated")
            server = self.peer.process
            _join(self._network, server, _Ghost(self._hello + frame), server, self.accept)

    def _arrive(self, data):
        self._unread.append(data)
        self._read()
        self._scheduler.moment(self.process)

    def _read(self):
        unread, protocol = self._unread, self._protocol
        while unread and self._reading and not self._closed:
            data = unread.popleft()
            if data is None:
                self.abort()
                return
            buffer = protocol.get_buffer(-1)
            count = min(len(data), len(buffer))
            if self._network.weather and self._scheduler.chance(0.2):
                count = self._scheduler.random.randint(1, count)
            if count < len(data):
                unread.appendleft(data[count:])
            buffer[:count] = data[:count]
            protocol.buffer_updated(count)

    def vanish(self):
        if self._closed:
            return
        self._closed = True
        # What a partition was holding back may be on its way already, or die with the socket.
        if self._held and self._scheduler.chance(0.5):
            self._held.clear()
        if self.process.name not in self._network.dark_hosts:
            self._send(None)
        if not self._held:
            del self._network.ends[self]

    def abort(self):
        if not self._closed:
            self.vanish()
            self.process.call_soon(self._protocol.connection_lost, None)

    close = abort

    def is_closing(self):
        return self._closed

    def pause_reading(self):
        self._reading = False

    def resume_reading(self):
        self._reading = True
        self.process.call_soon(self._read)

    def set_write_buffer_limits(self, high):
        """The buffer has no limit."""

    def get_extra_info(self, name):
        return self.peer.process.name


class _Ghost:
    """Sends its bytes, and ignores the answers."""

    def __init__(self, data):
        self._data = data

    def connection_made(self, transport):
        transport._send(self._data)

    def get_buffer(self, sizehint):
        return memoryview(bytearray(4096))

    def buffer_updated(self, nbytes):
        pass

    def connection_lost(self, exc):
        pass


def _describe(frame):
    kind, number, call, _, message_bytes = struct.unpack_from("<BIQII", frame, _KIND_AT)
    message = frame[HEADER_BYTES : HEADER_BYTES + message_bytes]
    if kind == Kind.REPLY:
        return f"#{call} reply {message[:16].hex()}"
    if kind == Kind.FAILURE:
        return f"#{call} failure: {Failure.FromString(message).message}"
    method = _METHODS[number]
    text = MessageToString(method.request.FromString(message), as_one_line=True)
    return f"#{call} {method.name} {text}"
