"""A mount from start to end: what it asks of the kernel, which handlers it has, how it stops."""

import asyncio
import gc
import os
import signal
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from emberfs.client.core import Core
from emberfs.errors import SetupError
from emberfs.fuse import _libfuse, mountpoint
from emberfs.fuse.attributes import Attributes
from emberfs.fuse.context import ATTRIBUTE_SECONDS, Context
from emberfs.fuse.directories import Directories
from emberfs.fuse.dispatch import Dispatcher, Handler, Work
from emberfs.fuse.file_io import FileIo
from emberfs.fuse.handles import Handles
from emberfs.fuse.holes import Holes
from emberfs.fuse.interrupts import on_interrupt
from emberfs.fuse.locks import Locks
from emberfs.fuse.names import Names
from emberfs.fuse.options import MountOptions
from emberfs.fuse.pages import Pages
from emberfs.fuse.stalls import free_stalled
from emberfs.fuse.xattrs import Xattrs
from emberfs.runtime import Runtime
from emberfs.runtime.buffers import allocate
from emberfs.runtime.polling import polling

TIMEOUT_SECONDS = 120.0
"""How long a call waits for the cluster: long enough for all of it to restart."""
MAX_TRANSFER_BYTES = 1 << 20
MAX_BACKGROUND_REQUESTS = 256
KERNEL_READ_AHEAD_BYTES = 2 << 20
YOUNG_OBJECTS = 20_000
"""Between garbage collections. At Python's 700, the requests under way keep being promoted."""


async def serve(
    path: Path,
    addresses: Sequence[str],
    token: str,
    options: MountOptions,
    on_ready: Callable[[str], None],
) -> None:
    name = f"{socket.gethostname()}:{os.getpid()}"
    core = Core(Runtime(), addresses, token, TIMEOUT_SECONDS, name=name)
    try:
        await core.connect()
        session = _new_session()
        dispatcher = Dispatcher(session)
        async with AsyncExitStack() as held:
            held.callback(session.close)
            dispatcher.on_small_request = held.enter_context(polling())
            bound = ""
            if options.metrics:
                from emberfs.fuse.metrics import serving_metrics

                serving = serving_metrics(options.metrics, addresses, token, core, dispatcher)
                bound = await held.enter_async_context(serving)
            await _serve(core, session, dispatcher, path, options, lambda: on_ready(bound))
    finally:
        await core.close()


def _new_session() -> _libfuse.Session:
    return _libfuse.Session(
        on_interrupt=on_interrupt,
        allocate=allocate,
        # We say when pages go. Left to itself, the kernel drops them all at each change of size or
        # time, and asks for attributes before every read that follows a write.
        enable=_libfuse.CAP_EXPLICIT_INVAL_DATA | _libfuse.CAP_CACHE_SYMLINKS,
        disable=_libfuse.CAP_AUTO_INVAL_DATA | _libfuse.CAP_HANDLE_KILLPRIV,
        max_write=MAX_TRANSFER_BYTES,
        max_background=MAX_BACKGROUND_REQUESTS,
    )


async def _serve(
    core: Core,
    session: _libfuse.Session,
    dispatcher: Dispatcher,
    path: Path,
    options: MountOptions,
    on_ready: Callable[[], None],
) -> None:
    pages = Pages(session)
    stat_seconds = max(ATTRIBUTE_SECONDS, options.cache_seconds)
    context = Context(core, dispatcher, pages, options.cache_seconds, stat_seconds)
    entries = dispatcher.entries(_handlers(context))
    told_to_end = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, told_to_end.set)
    mountpoint.attach(path, lambda where: session.mount(where, _flags(options), entries))
    dispatcher.listen()
    sweeping = asyncio.create_task(free_stalled(session))
    try:
        await _first(dispatcher.started.wait(), dispatcher.ended.wait())
        if not dispatcher.started.is_set():
            raise SetupError("the kernel ended the mount as it began; see `dmesg`")
        mountpoint.raise_read_ahead(path, KERNEL_READ_AHEAD_BYTES)
        gc.freeze()  # Else each full collection walks every module while callers wait.
        gc.set_threshold(YOUNG_OBJECTS)
        on_ready()
        await _first(dispatcher.ended.wait(), told_to_end.wait())
        told_to_end.clear()
        await _first(_save(dispatcher, pages, core), _insisted(told_to_end))
    finally:
        sweeping.cancel()
        dispatcher.abandon()
        await pages.close()
        dispatcher.stop()


def _flags(options: MountOptions) -> str:
    source = options.source.replace("\\", "\\\\").replace(",", "\\,")
    flags = ["default_permissions", "noatime", f"fsname={source}", f"subtype={mountpoint.SUBTYPE}"]
    flags += options.kernel_flags
    return ",".join(flags + ["allow_other"] * options.allow_other + ["ro"] * options.read_only)


def _handlers(context: Context) -> dict[str, Handler]:
    names, handles, directories = Names(context), Handles(context), Directories(context)
    attributes, file_io = Attributes(context, handles), FileIo(context, handles)
    holes, locks, xattrs = Holes(context, handles), Locks(context, handles), Xattrs(context)
    # A listing brings no attributes of open files, and `Pages` counts the changes to those.
    plain: list[Handler] = [
        names.lookup,
        attributes.getattr,
        attributes.readlink,
        attributes.statfs,
        handles.open,
        handles.release,
        file_io.read,
        file_io.write,
        file_io.flush,
        file_io.fsync,
        holes.fallocate,
        holes.lseek,
        locks.flock,
        locks.getlk,
        locks.setlk,
        xattrs.getxattr,
        xattrs.listxattr,
        directories.opendir,
        directories.releasedir,
    ]
    changing: list[Callable[..., Work]] = [
        names.mknod,
        names.mkdir,
        names.symlink,
        names.link,
        names.unlink,
        names.rmdir,
        names.rename,
        attributes.setattr,
        xattrs.setxattr,
        xattrs.removexattr,
        handles.create,
    ]
    if context.name_seconds:
        # Given readdir too, the kernel would want attributes only for a listing's first entries.
        plain.append(directories.readdirplus)
        changing = [directories.outdating(handler) for handler in changing]
    else:
        # Without a name cache the kernel looks each entry up again, whatever the listing told it.
        plain.append(directories.readdir)
    return {handler.__name__: handler for handler in [*plain, *changing]}


async def _save(dispatcher: Dispatcher, pages: Pages, core: Core) -> None:
    if not dispatcher.ended.is_set():
        await pages.write_back()
    await dispatcher.finish()
    try:
        await core.close()
    except OSError as error:
        raise SetupError(
            f"unmounted, but writes to open files were lost ({error.strerror}); write them again"
        ) from None


async def _insisted(told_to_end: asyncio.Event) -> None:
    await told_to_end.wait()
    raise SetupError(
        "unmounted without waiting for the cluster; write the files that were open again"
    )


async def _first(*work: Coroutine[Any, Any, object]) -> None:
    """Runs all until one ends, and ends as it did."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
