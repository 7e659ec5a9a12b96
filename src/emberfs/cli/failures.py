"""The one line, and the exit status, for each way in which a command can fail."""

import errno
import re
import signal

import typer

from emberfs.cli.text import show_name, tell
from emberfs.errors import RpcError, SetupError
from emberfs.net.tokens import without_tokens
from emberfs.proto.common_pb2 import Code

_CHECK_CLUSTER = "check the cluster with `emberfs status`"
_REMEDIES = {
    errno.ENOENT: "check the path",
    errno.ENOTDIR: "check the path",
    errno.EISDIR: "name a file",
    errno.EEXIST: "remove it or choose another name",
    errno.ENOTEMPTY: "empty it or choose another name",
    errno.EACCES: "check its owner and mode",
    errno.EPERM: "check its owner and mode",
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EROFS: "choose a writable place",
    errno.ENAMETOOLONG: "use at most 255 bytes for a name and 4095 for a path",
    errno.ELOOP: "check the symbolic links on the way",
    errno.EMFILE: "raise the limit with `ulimit -n`",
    errno.EINVAL: "check the arguments",
    errno.EBUSY: "choose another path",
    errno.ETIMEDOUT: _CHECK_CLUSTER,
    errno.ENOTCONN: "if that is a dead mount, remove it with `fusermount3 -u`",
    errno.EIO: _CHECK_CLUSTER,
}


def report(error: BaseException) -> int:
    """Prints the line and returns the exit status."""
    tell("error", describe(error))
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE
    return 2 if isinstance(error, typer.TyperException) else 1


def describe(error: BaseException) -> str:
    match error:
        case KeyboardInterrupt():
            return "interrupted; run the command again to finish"
        case BrokenPipeError():
            return "the reader closed the pipe before the output ended; read it all, or ignore this"
        case typer.TyperException():
            context = getattr(error, "ctx", None)
            cause = " ".join(error.format_message().split()).rstrip(".")
            # It repeats stray arguments, and an engine's URL may hold a password.
            cause = re.sub(r"://\S*(@|password=)[^\s)']*", "://...", without_tokens(cause))
            command = context.command_path if context else "emberfs"
            return f"{cause[:1].lower()}{cause[1:]}; see `{command} --help`"
        case SetupError():
            return str(error)
        case RpcError(code=Code.UNAUTHENTICATED):
            return _with_remedy(str(error), "pass a valid token in EMBERFS_TOKEN")
        case RpcError():
            return _with_remedy(str(error), "check that the cluster runs, and its URL")
        case OSError():
            names = (error.filename, error.filename2)
            where = " -> ".join(show_name(name) for name in names if isinstance(name, str | bytes))
            cause = error.strerror or str(error)
            line = _with_remedy(cause, _REMEDIES.get(error.errno or 0, "mend that and try again"))
            return f"{where}: {line}" if where else line
    return f"unexpected {error!r}; report this, with the trace that EMBERFS_DEBUG=1 prints"


def _with_remedy(cause: str, remedy: str) -> str:
    return cause if "; " in cause else f"{cause}; {remedy}"
