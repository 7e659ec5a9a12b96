"""Sends memory and parts of files on a socket, for as long as it takes them without waiting."""

from libc.stdint cimport uint8_t
from posix.types cimport off_t


cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_MORE, MSG_NOSIGNAL
    ssize_t send(int socket, const void *data, size_t size, int flags)
    int setsockopt(int socket, int level, int name, const void *value, unsigned size)


cdef extern from "<netinet/tcp.h>":
    enum: SOL_TCP, TCP_CORK


cdef extern from "<sys/sendfile.h>" nogil:
    ssize_t sendfile(int socket, int file, off_t *offset, size_t size)


cdef void cork(int socket, int on) noexcept:
    setsockopt(socket, SOL_TCP, TCP_CORK, &on, sizeof(on))


def send_some(int socket, list parts not None, type file_part):
    cdef Py_ssize_t index, count = len(parts)
    cdef const uint8_t[::1] memory
    cdef ssize_t size, sent
    cdef off_t offset
    cdef int file
    # sendfile ends its segment, and each of those would wake the reader.
    if count > 2:
        cork(socket, True)
    try:
        for index in range(count):
            part = parts[index]
            size = len(part)
            if isinstance(part, file_part):
                file, offset = part.descriptor, part.offset
                with nogil:
                    sent = sendfile(socket, file, &offset, size)
            else:
                memory = part
                sent = send(socket, &memory[0], size, MSG_NOSIGNAL | MSG_MORE * (index + 1 < count))
            if sent < size:
                return index, max(sent, 0)
        return count, 0
    finally:
        if count > 2:
            cork(socket, False)
