"""How the cluster's failures look to a program: as OSError, with an errno."""

import errno
import os

from emberfs.errors import RpcError, SetupError
from emberfs.proto.common_pb2 import Code

_ERRNO = {
    Code.UNAVAILABLE: errno.ETIMEDOUT,
    Code.TIMED_OUT: errno.ETIMEDOUT,
    Code.NOT_LEADER: errno.ETIMEDOUT,
    Code.STALE_ROUTING: errno.ETIMEDOUT,
    Code.STALE_EPOCH: errno.ETIMEDOUT,  # Retried for as long as there is time.
    Code.UNAUTHENTICATED: errno.EACCES,
    Code.FORBIDDEN: errno.EACCES,
    Code.NO_GRANT: errno.EACCES,
    Code.INVALID: errno.EINVAL,
    Code.NO_SPACE: errno.ENOSPC,
}


class NotRunningError(ConnectionRefusedError, SetupError):
    """There is no cluster to connect to."""

    def __str__(self) -> str:
        return str(self.strerror)


class TokenError(PermissionError, SetupError):
    """The token is missing, or is not the cluster's."""

    def __str__(self) -> str:
        return str(self.strerror)


class NetworkSetupError(OSError, SetupError):
    """The TLS or the transport that the environment asks for cannot be had."""

    def __str__(self) -> str:
        return str(self.strerror)


def failure(number: int, message: str = "") -> OSError:
    return OSError(number, message or os.strerror(number))


def session_expired() -> OSError:
    return failure(
        errno.EIO,
        "this client was out of touch for so long that its session ended, and what it had not "
        "synced may be lost; open the file again",
    )


def os_error(error: BaseException) -> OSError:
    """Always a new object, since each caller adds its own file name and traceback."""
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror)
    if not isinstance(error, RpcError):
        return failure(errno.EIO, repr(error))
    if error.code == Code.SESSION_EXPIRED:
        return session_expired()
    return failure(_ERRNO.get(error.code, errno.EIO), error.message)
