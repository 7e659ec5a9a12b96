"""Random calls by several users get the errno, and leave the tree, that the kernel's do."""

import errno
import operator
import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from emberfs.proto import meta_pb2 as meta
from tests.meta import harness
from tests.meta.harness import at, change, op

ROOT = (0, 0, [])
USERS = [ROOT, ROOT, (1001, 1001, [1003]), (1001, 1001, [1003]), (1002, 1002, [])]
MODES = [0o777, 0o777, 0o777, 0o755, 0o700, 0o666, 0o575, 0o333, 0o1777, 0o2777, 0o6775, 0o6666]
STEPS = 1500


def protection(name):
    return int(Path(f"/proc/sys/fs/protected_{name}").read_text())


@pytest.fixture
def kernel(tmp_path):
    if os.geteuid():
        pytest.skip("acting as several users in a chroot needs root")
    (tmp_path / "root").mkdir()
    command = [sys.executable, Path(__file__).with_name("kernel.py"), tmp_path / "root"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(user, name, *arguments):
            pickle.dump((user, name, arguments), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield call


def random_call(random, existing):
    def path():
        odd = [".", "..", "n" * 255, "n" * 256]
        more = random.choices([*"abc" * 4, *odd], k=random.choice([0, 0, 0, 1, 1, 1, 2]))
        joined = "/".join([random.choice(existing), *more])
        return (joined if random.random() < 0.5 else joined.lstrip("/") or ".") + slash()

    def slash():
        return "/" if random.random() < 0.12 else ""

    def flag():
        return random.random() < 0.5

    mode = random.choice(MODES)
    # Where these are on, the kernel adds rules of its own in sticky directories.
    if protection("symlinks") or protection("regular") or protection("fifos"):
        mode &= ~stat.S_ISVTX
    flags = random.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
    for each in os.O_CREAT, os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_NOFOLLOW:
        flags |= each * (random.random() < 0.35)
    target = random.choice([path(), "a", "b", "../c", "a/b", "."]) + slash()
    owner = random.choice([-1, 0, 1001, 1002]), random.choice([-1, 1001, 1002, 1003])
    calls = [
        ("stat", flag()),
        ("access", random.randrange(1, 8)),
        ("list",),
        *[("open", flags, mode)] * 3,
        ("mkdir", mode),
        ("makedirs", mode, flag()),
        ("mknod", random.choice([stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFREG, 0]) | mode),
        ("symlink", target),
        ("link", path(), flag()),
        *[("unlink",), ("rmdir",)] * 2,
        *[("rename", path(), random.choice([0, 0, 0, 0, 1, 2, 2, 3]))] * 3,
        ("chmod", mode),
        ("chown", *owner, flag()),
        ("truncate", random.randrange(3)),
        ("utime", random.choice([None, random.randrange(1, 10**9)])),
    ]
    name, *arguments = random.choice(calls)
    return name, path(), *arguments


def operation_for(name, path, *arguments):
    match name, *arguments:
        case "stat", follow:
            return op(path, stat=meta.Stat(follow=follow))
        case "access", bits:
            return op(path, stat=meta.Stat(follow=True, access=bits))
        case ("list",):
            return op(path, list=meta.List())
        case "open", flags, mode:
            request = meta.Open(
                read=flags & os.O_ACCMODE != os.O_WRONLY,
                write=flags & os.O_ACCMODE != os.O_RDONLY,
                create=bool(flags & os.O_CREAT),
                exclusive=bool(flags & os.O_EXCL),
                truncate=bool(flags & os.O_TRUNC),
                no_follow=bool(flags & os.O_NOFOLLOW),
                mode=mode,
            )
            return op(path, open=request)
        case "mkdir", mode:
            return harness.mkdir(path, mode)
        case "makedirs", mode, exist_ok:
            operation = harness.mkdir(path, mode, parents=True, exist_ok=exist_ok)
            operation.make.parents_mode = 0o777
            return operation
        case "mknod", mode:
            return op(path, make=meta.Make(mode=mode))
        case "symlink", target:
            return op(path, make=meta.Make(mode=stat.S_IFLNK, target=target.encode()))
        case "link", source, follow:
            return op(path, link=meta.Link(source=at(source), follow=follow))
        case "rename", to, flags:
            return harness.rename(path, to, no_replace=bool(flags & 1), exchange=bool(flags & 2))
        case "chmod", mode:
            return change(path, follow=True, mode=mode)
        case "chown", uid, gid, follow:
            return change(path, follow=follow, uid=uid % 2**32, gid=gid % 2**32)
        case "truncate", size:
            return change(path, follow=True, size=size)
        case "utime", None:
            return change(path, follow=True, atime_now=True, mtime_now=True)
        case "utime", seconds:
            time = meta.Time(seconds=seconds)
            return change(path, follow=True, atime=time, mtime=time)
    return getattr(harness, name)(path)


def describe(inode):
    size = 0 if stat.S_ISDIR(inode.mode) else inode.size
    return inode.mode, inode.uid, inode.gid, inode.links, size


async def dump(client):
    rows = {}
    pending = [("/", await client.do(harness.lstat("/")))]
    while pending:
        path, inode = pending.pop()
        times = ((time.seconds, time.nanoseconds) for time in (inode.mtime, inode.ctime))
        rows[path] = (describe(inode), inode.id, *times)
        if stat.S_ISDIR(inode.mode):
            (listing,) = await client.results(op(inode.id, list=meta.List(with_inodes=True)))
            pending += [(os.path.join(path, e.name.decode()), e.inode) for e in listing.entries]
    return rows


def summary(before, after, with_times):
    """Each path's attributes, and whether its inode's mtime and ctime moved."""
    earlier = {number: times for _, number, *times in before.values() if with_times}
    return {
        path: (attributes, *map(operator.ne, earlier.get(number, ()), times))
        for path, (attributes, number, *times) in after.items()
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("EMBERFS_TEST_SEEDS", 3))))
async def test_random_calls_match_the_kernel(world, client, kernel, seed):
    random = Random(seed)
    users = {uid: await world.client(uid=uid, gid=gid, groups=more) for uid, gid, more in USERS}
    fine_times = kernel(ROOT, "has_fine_times")[1]
    await client.do(change("/", mode=0o777))
    theirs, ours = kernel(ROOT, "dump")[1], await dump(client)
    for step in range(STEPS):
        user = random.choice(USERS)
        name, *arguments = random_call(random, sorted(theirs))
        if name == "link" and not protection("hardlinks"):
            user = ROOT
        story = f"step {step}: {user[0]} {name} {arguments}".replace("n" * 255, "LONG")
        failure, value = kernel(user, name, *arguments)
        (result,) = await users[user[0]].results(operation_for(name, *arguments))
        if name == "rename" and "/" in (arguments[0][-1], arguments[1][-1]):
            # Kernels differ on whether a wrong slash or a move along one's own path comes first.
            tied = failure == errno.ENOTDIR and result.errno in (errno.EINVAL, errno.ENOTEMPTY)
            failure = result.errno if tied else failure
        assert errno.errorcode.get(result.errno) == errno.errorcode.get(failure), story
        if value is not None:
            names = [entry.name.decode() for entry in result.entries]
            assert (names if name == "list" else describe(result.inode)) == value, story
        elif not failure or name == "makedirs" or step == STEPS - 1:
            their_next, our_next = kernel(ROOT, "dump")[1], await dump(client)
            expected = summary(theirs, their_next, fine_times)
            assert summary(ours, our_next, fine_times) == expected, story
            theirs, ours = their_next, our_next
