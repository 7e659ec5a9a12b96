# cython: boundscheck=False, wraparound=False, cdivision=True
"""The per-range loops of a batched read, on the replica's side."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy, memmove, memset

from emberfs.ranges cimport (
    ABSENT, BLOCK, DAMAGED, DATA, HOLES, STALE_EPOCH, Range, blocks_touched, crc32c, crc32c_blocks
)
from emberfs.storage.segments cimport Segment

from emberfs import chunk
from emberfs.runtime.buffers import allocate


cdef extern from "<endian.h>" nogil:
    uint32_t htobe32(uint32_t)
    uint64_t htobe64(uint64_t)


cdef packed struct Key:
    uint32_t chain
    uint64_t content
    uint64_t index


# As emberfs.storage.record.
cdef packed struct Header:
    uint32_t seal
    uint32_t epoch
    uint32_t extents
    uint32_t writer_bytes
    uint8_t version[16]


cdef packed struct Extent:
    uint32_t first
    uint32_t blocks
    uint64_t place


cdef struct Loan:
    size_t slot
    size_t blocks


cdef enum:
    # For less, two more system calls cost as much as the copies.
    MIN_LOAN_BLOCKS = 12


cdef uint64_t MAX_CHUNK_BYTES = chunk.MAX_CHUNK_BYTES
cdef Py_ssize_t MAX_RANGES = chunk.MAX_READ_RANGES
cdef uint8_t ZEROS[BLOCK]
cdef uint32_t ZERO_CHECKSUM = crc32c(0, ZEROS, BLOCK)


cdef inline Key key_of(const Range *wanted) noexcept nogil:
    return Key(htobe32(wanted.chain), htobe64(wanted.content), htobe64(wanted.index))


cdef bint is_intact(uint32_t key_checksum, const uint8_t *entry, size_t size) noexcept nogil:
    cdef const Header *header = <const Header *>entry
    cdef const Extent *extents = <const Extent *>(entry + sizeof(Header))
    cdef uint64_t needed, end = 0
    cdef uint32_t i
    if size < sizeof(Header):
        return False
    if header.seal != crc32c(key_checksum, entry + 4, size - 4):
        return False
    needed = sizeof(Header) + <uint64_t>header.extents * sizeof(Extent) + header.writer_bytes
    if needed > size:
        return False
    for i in range(header.extents):
        if extents[i].first < end or not extents[i].blocks:
            return False
        end = <uint64_t>extents[i].first + extents[i].blocks
        needed += 4 * <uint64_t>extents[i].blocks
    return needed == size


def used_runs(list rows not None, dict chain_blocks not None):
    cdef bytes key, stored
    cdef const uint8_t *entry
    cdef const Extent *extents
    cdef uint64_t run[2]
    cdef uint64_t blocks
    cdef uint32_t i
    runs = bytearray()
    for key, stored in rows:
        entry, blocks = stored, 0
        if is_intact(crc32c(0, key, len(key)), entry, len(stored)):
            extents = <const Extent *>(entry + sizeof(Header))
            for i in range((<const Header *>entry).extents):
                run[0], run[1] = extents[i].place, extents[i].blocks
                runs += (<char *>run)[: sizeof(run)]
                blocks += extents[i].blocks
        chain = int.from_bytes(key[:4])
        chain_blocks[chain] = chain_blocks.get(chain, 0) + blocks
    return runs


cdef class ReadPlan:
    # Each range has a slot in the buffer for every block that it touches.
    cdef readonly list keys
    cdef readonly bytearray outcomes
    cdef readonly object buffer
    cdef readonly size_t size
    cdef readonly bint has_holes, has_loans, has_damage
    cdef bytes _raw
    cdef const Range *_ranges
    cdef Py_ssize_t _count
    cdef size_t _slots
    cdef uint8_t *_memory
    cdef uint32_t *_expected
    cdef Segment *_segments
    cdef size_t _segment_count
    cdef Loan *_loans  # In order, and then one that lies past the last slot.
    cdef list _lent
    cdef bint _located

    def __cinit__(self, bytes raw not None):
        cdef const Range *wanted
        cdef Py_ssize_t i
        cdef Key key
        self._raw, self._count = raw, len(raw) // sizeof(Range)
        self._ranges = <const Range *>PyBytes_AS_STRING(raw)
        if len(raw) % sizeof(Range) or not 0 < self._count <= MAX_RANGES:
            raise ValueError(f"a read has 1 to {MAX_RANGES} ranges")
        self.keys = []
        for i in range(self._count):
            wanted = &self._ranges[i]
            if not wanted.length or <uint64_t>wanted.offset + wanted.length > MAX_CHUNK_BYTES:
                raise ValueError(f"range {i} is empty or does not lie within a chunk")
            self.size += wanted.length
            self._slots += blocks_touched(wanted.offset, wanted.length)
            key = key_of(wanted)
            self.keys.append(PyBytes_FromStringAndSize(<char *>&key, sizeof(Key)))
        if self.size > MAX_CHUNK_BYTES:
            raise ValueError(f"a read has at most {MAX_CHUNK_BYTES} bytes")
        self.outcomes = bytearray(self._count)

    def __dealloc__(self):
        free(self._expected)
        free(self._segments)
        free(self._loans)

    def chains(self):
        return {self._ranges[i].chain for i in range(self._count)}

    def epoch(self, Py_ssize_t index):
        if not 0 <= index < self._count:
            raise IndexError(index)
        return self._ranges[index].epoch

    def locate(self, list entries not None, lend=None):
        cdef const Range *wanted
        cdef const uint8_t *entry
        cdef uint8_t *outcomes = self.outcomes
        cdef size_t slot = 0, touched
        cdef bytes stored
        cdef Py_ssize_t i
        cdef Key key
        if self._expected or len(entries) != self._count or len(self.outcomes) != self._count:
            raise ValueError("a plan is located once, with an entry for each range")
        self.buffer, self._lent = allocate(self._slots * BLOCK), []
        self._memory = <uint8_t *>PyMemoryView_GET_BUFFER(self.buffer).buf
        self._loans = <Loan *>malloc(sizeof(Loan) * (self._slots // MIN_LOAN_BLOCKS + 1))
        self._expected = <uint32_t *>malloc(4 * self._slots)
        self._segments = <Segment *>malloc(sizeof(Segment) * self._slots)
        if not self._expected or not self._segments or not self._loans:
            raise MemoryError
        for i in range(self._count):
            wanted = &self._ranges[i]
            touched = blocks_touched(wanted.offset, wanted.length)
            entry = NULL
            if outcomes[i] == DATA:
                stored = entries[i]
                if stored is None:
                    outcomes[i] = ABSENT
                else:
                    entry, key = stored, key_of(wanted)
                    if not is_intact(crc32c(0, <uint8_t *>&key, sizeof(Key)), entry, len(stored)):
                        outcomes[i] = DAMAGED
                    elif (<const Header *>entry).epoch > wanted.epoch:
                        outcomes[i] = STALE_EPOCH
            if outcomes[i] == DATA:
                outcomes[i] = self._map(entry, wanted, touched, slot, lend)
            else:
                self._zero(slot, touched)
            self.has_holes |= outcomes[i] in (HOLES, ABSENT)
            slot += touched
        self._loans[len(self._lent)] = Loan(self._slots, 0)
        self.has_loans = len(self._lent) > 0
        self._located = True
        return PyBytes_FromStringAndSize(
            <char *>self._segments, self._segment_count * sizeof(Segment)
        )

    cdef int _map(
        self, const uint8_t *entry, const Range *wanted, size_t count, size_t slot, lend
    ) except -1:
        cdef const Header *header = <const Header *>entry
        cdef const Extent *extent = <const Extent *>(entry + sizeof(Header))
        cdef const Extent *past = extent + header.extents
        cdef const uint8_t *checksums = <const uint8_t *>past
        cdef uint64_t at = wanted.offset // BLOCK, end = at + count, skip, blocks
        cdef bint cut_front, cut_back
        cdef uint8_t outcome = DATA
        while at < end:
            while extent < past and <uint64_t>extent.first + extent.blocks <= at:
                checksums += 4 * <size_t>extent.blocks
                extent += 1
            if extent < past and extent.first <= at:
                skip = at - extent.first
                blocks = min(end - at, extent.blocks - skip)
                memcpy(self._expected + slot, checksums + 4 * skip, 4 * blocks)
                if lend is None or blocks < MIN_LOAN_BLOCKS + 2:
                    self._add_segment(extent.place + skip, slot, blocks)
                else:
                    cut_front = at * BLOCK < wanted.offset
                    cut_back = (at + blocks) * BLOCK > wanted.offset + wanted.length
                    self._borrow(lend, extent.place + skip, slot, blocks, cut_front, cut_back)
            else:
                blocks = min(end, extent.first) - at if extent < past else end - at
                self._zero(slot, blocks)
                outcome = HOLES
            at += blocks
            slot += blocks
        return outcome

    cdef _borrow(self, lend, uint64_t place, size_t slot, size_t blocks, bint front, bint back):
        """A block at the front or back that goes out in part has to be read, for its checksum."""
        part = lend(place + front, blocks - front - back)
        if part is None:
            self._add_segment(place, slot, blocks)
            return
        self._loans[len(self._lent)] = Loan(slot + front, blocks - front - back)
        self._lent.append(part)
        if front:
            self._add_segment(place, slot, 1)
        if back:
            self._add_segment(place + blocks - 1, slot + blocks - 1, 1)

    cdef void _zero(self, size_t slot, size_t blocks) noexcept:
        cdef size_t i
        memset(&self._memory[slot * BLOCK], 0, blocks * BLOCK)
        for i in range(slot, slot + blocks):
            self._expected[i] = ZERO_CHECKSUM

    cdef void _add_segment(self, uint64_t place, size_t slot, size_t blocks) noexcept:
        cdef Segment *last
        if self._segment_count:
            last = &self._segments[self._segment_count - 1]
            if last.place + last.blocks == place and last.slot + last.blocks == slot:
                last.blocks += blocks
                return
        self._segments[self._segment_count] = Segment(place, slot, blocks)
        self._segment_count += 1

    def finish(self):
        if not self._located or len(self.outcomes) != self._count:
            raise ValueError("the plan has not been located")
        checksums = PyBytes_FromStringAndSize(NULL, 4 * self._slots)
        cdef uint32_t *sums = <uint32_t *>PyBytes_AS_STRING(checksums)
        cdef uint8_t *outcomes = self.outcomes
        with nogil:
            self._verify(sums, outcomes)
        return self._pack(), checksums

    cdef void _verify(self, uint32_t *sums, uint8_t *outcomes) noexcept nogil:
        cdef const Loan *loan = self._loans
        cdef uint8_t *data
        cdef size_t slot = 0, touched, skip, length, tail
        cdef Py_ssize_t i
        while slot < self._slots:
            crc32c_blocks(self._memory + slot * BLOCK, loan.slot - slot, sums + slot)
            memcpy(sums + loan.slot, self._expected + loan.slot, 4 * loan.blocks)
            slot = loan.slot + loan.blocks
            loan += 1
        slot = 0
        for i in range(self._count):
            skip, length = self._ranges[i].offset % BLOCK, self._ranges[i].length
            touched = blocks_touched(skip, length)
            data = self._memory + slot * BLOCK + skip
            if memcmp(sums + slot, self._expected + slot, 4 * touched):
                outcomes[i] = DAMAGED
                memset(data, 0, length)  # It might be another file's.
            self.has_damage |= outcomes[i] == DAMAGED
            # A block that goes out in part has just passed as a whole; the part gets its own.
            if skip or length < BLOCK:
                sums[slot] = crc32c(0, data, min(length, BLOCK - skip))
            tail = (skip + length) % BLOCK
            if tail and touched > 1:
                sums[slot + touched - 1] = crc32c(0, data + length - tail, tail)
            slot += touched

    cdef list _pack(self):
        """Closes the gaps between ranges, and cuts the buffer where a loan goes between."""
        cdef size_t slot = 0, packed = 0, cut = 0, lent = 0, start, end, stop
        cdef Py_ssize_t i
        parts = []
        for i in range(self._count):
            start = slot * BLOCK + self._ranges[i].offset % BLOCK
            end = start + self._ranges[i].length
            slot += blocks_touched(self._ranges[i].offset, self._ranges[i].length)
            while start < end:
                stop = min(end, self._loans[lent].slot * BLOCK)
                if start != packed:
                    memmove(self._memory + packed, self._memory + start, stop - start)
                packed += stop - start
                if stop == end:
                    break
                if packed > cut:
                    parts.append(self.buffer[cut:packed])
                parts.append(self._lent[lent])
                start = packed = cut = stop + self._loans[lent].blocks * BLOCK
                lent += 1
        if packed > cut:
            parts.append(self.buffer[cut:packed])
        return parts
