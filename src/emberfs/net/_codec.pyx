# cython: boundscheck=False, wraparound=False
"""The bytes of a frame; see frames.py."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memmove

from emberfs.ranges cimport crc32c

from emberfs.runtime.buffers import allocate


cdef packed struct Fields:
    uint8_t magic[2]
    uint8_t version
    uint8_t kind
    uint32_t method
    uint64_t call
    uint32_t timeout_ms
    uint32_t message_bytes
    uint32_t payload_bytes
    # Of the fields above and the message. Payloads have block checksums of their own.
    uint32_t checksum


cdef enum:
    VERSION = 1
    MOST_MESSAGE = 16 << 20
    MOST_PAYLOAD = 48 << 20
    MOST_HELLO = 4096
    STAGING = 64 << 10

HEADER_BYTES = sizeof(Fields)
MAX_MESSAGE_BYTES = MOST_MESSAGE
MAX_PAYLOAD_BYTES = MOST_PAYLOAD
STAGING_BYTES = STAGING

cdef object NO_PAYLOAD = memoryview(b"")


class FrameError(Exception):
    """The peer broke the protocol."""


@cython.freelist(8)
cdef class Header:
    cdef readonly uint8_t kind
    cdef readonly uint32_t method
    cdef readonly uint64_t call
    cdef readonly uint32_t timeout_ms
    cdef readonly uint32_t payload_bytes


cdef inline uint32_t checksum_of(const Fields *frame) noexcept:
    cdef uint32_t fields = crc32c(0, <const uint8_t *>frame, sizeof(Fields) - 4)
    return crc32c(fields, <const uint8_t *>(frame + 1), frame.message_bytes)


cdef inline uint8_t *memory_of(view) noexcept:
    return <uint8_t *>PyMemoryView_GET_BUFFER(view).buf


cdef str too_large(message_bytes, payload_bytes):
    return (
        f"a frame with a message of {message_bytes} bytes and a payload of {payload_bytes} "
        f"is over the limits of {MAX_MESSAGE_BYTES} and {MAX_PAYLOAD_BYTES}"
    )


def encode(
    uint8_t kind,
    uint64_t call,
    bytes message not None,
    payload=(),
    uint32_t method=0,
    uint32_t timeout_ms=0,
):
    cdef size_t payload_bytes = 0, message_bytes = len(message)
    for part in payload:
        payload_bytes += len(part)
    if message_bytes > MOST_MESSAGE or payload_bytes > MOST_PAYLOAD:
        raise ValueError(too_large(message_bytes, payload_bytes))
    head = PyBytes_FromStringAndSize(NULL, sizeof(Fields) + message_bytes)
    cdef Fields *frame = <Fields *>PyBytes_AS_STRING(head)
    frame.magic[0], frame.magic[1], frame.version, frame.kind = b"E", b"F", VERSION, kind
    frame.method, frame.call, frame.timeout_ms = method, call, timeout_ms
    frame.message_bytes, frame.payload_bytes = message_bytes, payload_bytes
    memcpy(frame + 1, PyBytes_AS_STRING(message), message_bytes)
    frame.checksum = checksum_of(frame)
    return [head, *payload] if payload_bytes else [head]


cdef class Decoder:
    cdef public bint trusted
    cdef object _receiver
    cdef object _staging
    cdef size_t _filled
    cdef Header _header  # Of the frame whose payload is arriving.
    cdef bytes _message
    cdef object _payload
    cdef list _places  # What is left of them, last first.

    def __cinit__(self, receiver):
        self._receiver = receiver
        self._staging = allocate(STAGING)

    def buffer(self, sizehint=-1):
        if self._header is not None:
            return self._places[len(self._places) - 1]
        return self._staging[self._filled :] if self._filled else self._staging

    def abandon(self, uint64_t call):
        if self._header is not None and self._header.call == call:
            self._payload = NO_PAYLOAD
            self._places = [allocate(sum(map(len, self._places)))]

    def received(self, size_t count):
        if self._header is None:
            if count > len(self._staging) - self._filled:
                raise ValueError("more was received than the buffer holds")
            self._filled += count
            self._parse()
            return
        place = self._places.pop()
        if count < <size_t>len(place):
            self._places.append(place[count:])
        elif not self._places:
            header, message, payload = self._header, self._message, self._payload
            self._header = self._message = self._payload = None
            self._receiver.frame_received(header, message, payload)

    cdef _parse(self):
        staging = self._staging
        cdef uint8_t *memory = memory_of(staging)
        cdef size_t filled = self._filled, start = 0, room = STAGING, end, here
        cdef const Fields *frame
        cdef Header header
        cdef list places
        while filled - start >= sizeof(Fields):
            frame = <const Fields *>(memory + start)
            self._check(frame)
            end = start + sizeof(Fields) + frame.message_bytes
            if end > filled:
                room = max(room, end - start)
                break
            if frame.checksum != checksum_of(frame):
                raise FrameError("a frame does not match its checksum")
            header = Header.__new__(Header)
            header.kind, header.method, header.call = frame.kind, frame.method, frame.call
            header.timeout_ms, header.payload_bytes = frame.timeout_ms, frame.payload_bytes
            message = PyBytes_FromStringAndSize(<const char *>(frame + 1), frame.message_bytes)
            start, payload = end, NO_PAYLOAD
            if header.payload_bytes:
                payload = self._receiver.place_payload(header)
                if type(payload) is list:
                    places, payload = payload[::-1], NO_PAYLOAD
                else:
                    places = [payload]
                while places and start < filled:
                    place = places.pop()
                    here = min(<size_t>len(place), filled - start)
                    place[:here] = staging[start : start + here]
                    start += here
                    if here < <size_t>len(place):
                        places.append(place[here:])
                if places:
                    self._header, self._message = header, message
                    self._payload, self._places = payload, places
                    break
            self._receiver.frame_received(header, message, payload)
        self._filled = filled - start
        if room != <size_t>len(staging):
            self._staging = allocate(room)
        if start or self._staging is not staging:
            memmove(memory_of(self._staging), memory + start, self._filled)

    cdef _check(self, const Fields *frame):
        if frame.magic[0] != b"E" or frame.magic[1] != b"F":
            raise FrameError("the peer does not speak emberfs's protocol")
        if frame.version != VERSION:
            raise FrameError(
                f"the peer uses frame version {frame.version}, and this release {<int>VERSION}"
            )
        if frame.message_bytes > MOST_MESSAGE or frame.payload_bytes > MOST_PAYLOAD:
            raise FrameError(too_large(frame.message_bytes, frame.payload_bytes))
        if not self.trusted and (frame.message_bytes > MOST_HELLO or frame.payload_bytes):
            raise FrameError("the first frame is too large for a hello")
