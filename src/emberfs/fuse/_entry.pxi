# An operation's handler, and the counts of its requests.


cdef inline double now() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


@cython.final
cdef class Entry:
    cdef object handler, run, fail
    cdef double bounds[MAX_BOUNDS]
    cdef uint64_t counts[MAX_BOUNDS + 1]
    cdef int bound_count
    cdef readonly double seconds
    cdef readonly uint64_t moved_bytes

    def __init__(self, handler, run, fail, bounds_seconds):
        if len(bounds_seconds) > MAX_BOUNDS:
            raise ValueError(f"an entry has room for {MAX_BOUNDS} bounds")
        self.handler, self.run, self.fail = handler, run, fail
        self.bound_count = len(bounds_seconds)
        for index, bound in enumerate(bounds_seconds):
            self.bounds[index] = bound

    @property
    def buckets(self):
        return [self.counts[index] for index in range(self.bound_count + 1)]

    cdef begin(self, Request request, tuple arguments):
        try:
            work = self.handler(request, *arguments)
        except Exception as error:
            self.fail(request, error)
        else:
            if work is not None:
                self.run(request, work)

    cdef inline void count(self, double seconds) noexcept:
        cdef int index = 0
        while index < self.bound_count and self.bounds[index] < seconds:
            index += 1
        self.counts[index] += 1
        self.seconds += seconds
