from libc.stdint cimport uint32_t, uint64_t


# As emberfs.storage.disk.SEGMENT and FILE_BLOCKS.
cdef packed struct Segment:
    uint64_t place
    uint32_t slot
    uint32_t blocks


cdef enum:
    FILE_SHIFT = 28
    FILE_MASK = (1 << FILE_SHIFT) - 1
