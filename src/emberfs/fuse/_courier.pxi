# A thread that writes large replies. The kernel's copy of one takes as long as receiving it did,
# and so the loop can receive the next meanwhile. The thread never takes the GIL.


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t, void **)


cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t *, int, unsigned)
    int sem_post(sem_t *)
    int sem_wait(sem_t *)
    int sem_trywait(sem_t *)


cdef struct Parcel:
    fuse_req_t pending  # NULL ends the thread.
    Py_buffer data


cdef struct Courier:
    # A ring. The loop fills it and empties it, and in between the thread sends what is in it.
    Parcel parcels[MAX_PARCELS + 1]
    uint64_t filled, emptied
    sem_t to_send, sent
    pthread_t thread
    bint running


cdef inline Parcel *parcel_at(Courier *courier, uint64_t number) noexcept nogil:
    return &courier.parcels[number % (MAX_PARCELS + 1)]


cdef void *deliver(void *argument) noexcept nogil:
    cdef Courier *courier = <Courier *>argument
    cdef Parcel *parcel
    cdef uint64_t number = 0
    while True:
        if sem_wait(&courier.to_send):
            continue  # A signal.
        parcel = parcel_at(courier, number)
        if parcel.pending == NULL:
            return NULL
        fuse_reply_buf(parcel.pending, <char *>parcel.data.buf, parcel.data.len)
        number += 1
        sem_post(&courier.sent)


cdef void start_courier(Courier *courier) noexcept:
    # Without the thread, the loop writes every reply itself.
    sem_init(&courier.to_send, 0, 0)
    sem_init(&courier.sent, 0, 0)
    courier.running = pthread_create(&courier.thread, NULL, deliver, courier) == 0


cdef void release_sent(Courier *courier) noexcept:
    while courier.emptied != courier.filled and sem_trywait(&courier.sent) == 0:
        courier.emptied += 1
        PyBuffer_Release(&parcel_at(courier, courier.emptied - 1).data)


cdef bint has_room(Courier *courier) noexcept:
    release_sent(courier)
    return courier.running and courier.filled - courier.emptied < MAX_PARCELS


cdef void hand_over(Courier *courier, fuse_req_t pending, Py_buffer *data) noexcept:
    cdef Parcel *parcel = parcel_at(courier, courier.filled)
    parcel.pending, parcel.data = pending, data[0]
    courier.filled += 1
    sem_post(&courier.to_send)


cdef void stop_courier(Courier *courier) noexcept:
    if courier.running:
        courier.running = False
        parcel_at(courier, courier.filled).pending = NULL
        sem_post(&courier.to_send)
        with nogil:
            pthread_join(courier.thread, NULL)
        release_sent(courier)
