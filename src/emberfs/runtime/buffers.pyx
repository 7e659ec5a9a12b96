"""Uninitialised buffers for bulk data.

Fresh memory costs a page fault per 4 KiB, which is more than the copy into it. So large buffers
return to a bounded pool when their last view is gone. The GIL guards the pool.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdlib cimport free
from posix.mman cimport MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE
from posix.mman cimport madvise, mmap, munmap
from posix.stdlib cimport posix_memalign

cdef enum:
    PAGE_BYTES = 4096
    HUGE_PAGE_BYTES = 2 << 20
    SMALLEST_SHIFT = 16
    POOL_BYTES = 80 << 20
    POOL_SLOTS = POOL_BYTES >> SMALLEST_SHIFT

# Oldest first.
cdef void *pool_memory[POOL_SLOTS]
cdef size_t pool_capacity[POOL_SLOTS]
cdef int pool_count = 0
cdef size_t pool_bytes = 0


cdef void *pool_take(int slot) noexcept:
    global pool_count, pool_bytes
    cdef void *memory = pool_memory[slot]
    cdef int later
    pool_bytes -= pool_capacity[slot]
    pool_count -= 1
    for later in range(slot, pool_count):
        pool_memory[later] = pool_memory[later + 1]
        pool_capacity[later] = pool_capacity[later + 1]
    return memory


cdef void pool_give(void *memory, size_t capacity) noexcept:
    global pool_count, pool_bytes
    cdef size_t oldest
    if capacity > <size_t>POOL_BYTES // 4:
        munmap(memory, capacity)
        return
    while pool_bytes + capacity > POOL_BYTES:
        oldest = pool_capacity[0]
        munmap(pool_take(0), oldest)
    pool_memory[pool_count] = memory
    pool_capacity[pool_count] = capacity
    pool_count += 1
    pool_bytes += capacity


@cython.no_gc
cdef class _Memory:
    cdef void *memory
    cdef size_t size
    cdef size_t capacity  # 0 unless the memory is a mapping for the pool.
    cdef bytes owner

    def __dealloc__(self):
        if self.capacity:
            pool_give(self.memory, self.capacity)
        elif self.owner is None:
            free(self.memory)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.memory, self.size, 0, flags)


def allocate(Py_ssize_t size):
    cdef _Memory block = _Memory.__new__(_Memory)
    cdef size_t capacity = 1 << SMALLEST_SHIFT
    cdef void *memory
    cdef int slot
    if size < 0:
        raise ValueError("a buffer's size cannot be negative")
    block.size = size
    if <size_t>size < capacity:
        if posix_memalign(&block.memory, PAGE_BYTES if size >= PAGE_BYTES else 16, size or 1):
            raise MemoryError
        return memoryview(block)
    while capacity < <size_t>size:
        capacity <<= 1
    for slot in range(pool_count - 1, -1, -1):
        if pool_capacity[slot] == capacity:
            memory = pool_take(slot)
            break
    else:
        memory = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if memory == MAP_FAILED:
            raise MemoryError
        # One fault for 2 MiB rather than 512, where the size leaves none of that unused.
        if size >= HUGE_PAGE_BYTES:
            madvise(memory, size - size % HUGE_PAGE_BYTES, MADV_HUGEPAGE)
    block.memory, block.capacity = memory, capacity
    return memoryview(block)


def empty_bytes(Py_ssize_t size):
    cdef _Memory block = _Memory.__new__(_Memory)
    block.owner = PyBytes_FromStringAndSize(NULL, size)
    block.memory, block.size = PyBytes_AS_STRING(block.owner), size
    return block.owner, memoryview(block)
