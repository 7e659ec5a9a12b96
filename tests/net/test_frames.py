from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emberfs.net import frames
from emberfs.net.frames import Decoder, FrameError, Kind, encode
from emberfs.runtime.checksums import block_checksums, checksum


class Collector:
    def __init__(self, trusted=True):
        self.frames = []
        self.place = None
        self.decoder = Decoder(self)
        self.decoder.trusted = trusted

    def place_payload(self, header):
        return self.place or memoryview(bytearray(header.payload_bytes))

    def frame_received(self, header, message, payload):
        self.frames.append((header.call, message, bytes(payload)))

    def feed(self, data, step=1 << 30):
        while data:
            buffer = self.decoder.buffer()
            count = min(len(buffer), len(data), step)
            buffer[:count], data = data[:count], data[count:]
            self.decoder.received(count)


sizes = st.sampled_from([0, 1, 100, 65503, 65504, 65505, 200_000])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(sizes, sizes), max_size=5), st.sampled_from([997, 4096, 1 << 20]))
def test_frames_arrive_whole_however_the_stream_is_cut(shapes, step):
    sent = [(n, bytes([n + 1]) * m, bytes([n + 101]) * p) for n, (m, p) in enumerate(shapes)]
    collector = Collector()
    collector.feed(b"".join(b"".join(encode(Kind.REPLY, n, m, [p])) for n, m, p in sent), step)
    assert collector.frames == sent


def test_no_flipped_bit_in_a_header_or_message_yields_a_frame():
    (frame,) = encode(Kind.REQUEST, 7, b"message")
    for bit in range(len(frame) * 8):
        damaged = bytearray(frame + bytes(1 << 16))
        damaged[bit // 8] ^= 1 << bit % 8
        collector = Collector()
        try:
            collector.feed(damaged)
        except FrameError:
            assert collector.frames == []
        else:  # The length grew, so it is still waiting.
            assert collector.frames == []
            assert 20 <= bit // 8 < 24


def test_a_frame_version_from_the_future_is_named():
    (frame,) = encode(Kind.HELLO, 0, b"")
    with pytest.raises(FrameError, match="frame version 2, and this release 1"):
        Collector().feed(frame[:2] + b"\2" + frame[3:])


def test_a_stranger_cannot_make_the_decoder_allocate():
    head = encode(Kind.HELLO, 0, b"", [bytes(1 << 20)])[0]
    with pytest.raises(FrameError, match="too large for a hello"):
        Collector(trusted=False).feed(head)


def test_an_oversized_frame_is_not_sent():
    with pytest.raises(ValueError, match="over the limits"):
        encode(Kind.REQUEST, 1, bytes(frames.MAX_MESSAGE_BYTES + 1))


@pytest.mark.parametrize("step", [7, 1 << 20])
def test_a_payload_is_scattered_over_several_places(step):
    collector, data = Collector(), bytes(n % 251 for n in range(200_000))
    collector.place = [memoryview(bytearray(size)) for size in (1, 99, 70_000, 129_900)]
    frames = encode(Kind.REPLY, 7, b"", [data]) + encode(Kind.REPLY, 8, b"next")
    collector.feed(memoryview(b"".join(frames)), step)
    assert b"".join(collector.place) == data
    assert collector.frames == [(7, b"", b""), (8, b"next", b"")]


def test_an_abandoned_payload_no_longer_reaches_the_callers_buffer():
    collector = Collector()
    collector.place = memoryview(bytearray(100))
    stream = b"".join(encode(Kind.REPLY, 7, b"", [b"x" * 100]))
    collector.feed(stream[:-50])
    collector.decoder.abandon(7)
    collector.feed(stream[-50:])
    assert collector.place == b"x" * 50 + bytes(50)


def test_the_checksum_is_crc32c():
    assert checksum(b"123456789") == 0xE3069283
    assert checksum(b"6789", checksum(b"12345")) == 0xE3069283
    assert checksum(bytes(32)) == 0x8A9136AA


def test_every_length_and_alignment_agrees_with_the_definition():
    data = memoryview(bytes(n * n % 251 for n in range(1100)))
    for start in 0, 1, 63:
        state = previous = 0x12345678
        state ^= 0xFFFFFFFF
        for end in range(start, len(data)):
            assert checksum(data[start:end], previous) == state ^ 0xFFFFFFFF
            state ^= data[end]
            for _ in range(8):
                state = state >> 1 ^ 0x82F63B78 * (state & 1)


@pytest.mark.parametrize("offset", [0, 1, 4095, 4096])
def test_block_checksums_follow_the_block_boundaries(offset):
    data = bytes(n * n % 251 for n in range(7 * 4096 + 5))
    cuts = [0, *range(-offset % 4096 or 4096, len(data), 4096), len(data)]
    pieces = [data[start:end] for start, end in pairwise(cuts)]
    assert block_checksums(data, offset) == b"".join(
        checksum(piece).to_bytes(4, "little") for piece in pieces
    )
