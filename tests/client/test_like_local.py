"""Random calls give the results, errors and contents that a local directory gives."""

import os
import shutil
import stat
import tempfile
import uuid
from random import Random

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

CHUNK = 4096
EXAMPLES = int(os.environ.get("EMBERFS_TEST_EXAMPLES", 30))
SEED = int(os.environ.get("EMBERFS_TEST_SEED", 1))
SHRINK = "EMBERFS_TEST_SEED" in os.environ
"""Shrinking a failure takes minutes, so it waits for whoever asks for that seed."""

names = st.sampled_from(["a", "b", "d", "d/a", "d/b", "d/d", "a/b", "d/d/a", "d/../a", "é\udcff"])
paths = st.one_of(names, names, names, names.map("{}/".format), st.just("n" * 256))
numbers = st.one_of(
    st.integers(0, 100),
    st.builds(lambda n, near: n * CHUNK + near, st.integers(1, 5), st.integers(-1, 1)),
    st.sampled_from([70_000, 300_000]),
)
contents = st.builds(lambda size, n: Random(n).randbytes(size), numbers, st.integers(0, 9))
slots = st.integers(0, 7)


class Local:
    """The kernel, under the names of the client's calls."""

    exists, isdir, isfile, islink = map(
        staticmethod, (os.path.exists, os.path.isdir, os.path.isfile, os.path.islink)
    )

    def __getattr__(self, name):
        return getattr(os, name)

    def open(self, path, mode, buffering):
        return open(path, mode, buffering=0)

    def link(self, source, path):
        os.link(source, path, follow_symlinks=False)

    def utime(self, path, ns):
        os.stat(path)  # Alone in `os`, utime leaves the name out of its errors.
        os.utime(path, ns=ns)

    def write_files(self, files):
        for path, data in files.items():
            with open(path, "wb") as file:
                file.write(data)

    def read_files(self, paths):
        def read(path):
            with open(path, "rb") as file:
                return file.read()

        return [read(path) for path in paths]


def facts(found):
    return found.st_mode, *(() if stat.S_ISDIR(found.st_mode) else (found.st_size, found.st_nlink))


class Comparison(RuleBasedStateMachine):
    def __init__(self, fs, other, home):
        super().__init__()
        self.fs, self.other = fs, other
        self.local_top = tempfile.mkdtemp()
        # Deep enough that no chain of links and ".." leads out.
        self.roots = f"{self.local_top}/1/2/3/4", f"{home}/{uuid.uuid4().hex}/1/2/3/4"
        self.files = []
        os.makedirs(self.roots[0])
        fs.makedirs(self.roots[1])
        fs.set_layout(self.roots[1], chunk_bytes=CHUNK)

    def compare(self, call, *relative, systems=None):
        outcomes = []
        for system, root in zip(systems or (Local(), self.fs), self.roots, strict=True):
            try:
                outcomes.append(call(system, *(f"{root}/{each}" for each in relative)))
            except OSError as error:
                named = (error.filename, error.filename2) if relative else ()
                named = [name and name.removeprefix(root) for name in named]
                outcomes.append((type(error), error.errno, named))
        assert outcomes[0] == outcomes[1]

    def on_file(self, slot, call):
        pair = self.files[slot % len(self.files)]
        self.compare(call, systems=pair)
        # The local file has no buffer, so what was written must be there for the next call.
        pair[1].flush()
        assert pair[0].tell() == pair[1].tell()

    @initialize(data=contents, mode=st.sampled_from(["r+b", "a+b", "rb"]))
    def begin(self, data, mode):
        self.change("d", "mkdir")
        self.write_files("a", data)
        self.open("a", mode, -1)

    @rule(path=paths, call=st.sampled_from(["mkdir", "rmdir", "remove"]))
    def change(self, path, call):
        self.compare(lambda fs, path: getattr(fs, call)(path), path)

    @rule(source=paths, path=paths, call=st.sampled_from(["rename", "link"]))
    def change_two(self, source, path, call):
        self.compare(lambda fs, *both: getattr(fs, call)(*both), source, path)

    @rule(path=paths, to=names)
    def symlink(self, path, to):
        self.compare(lambda fs, path: fs.symlink(to, path), path)

    @rule(path=paths, size=numbers)
    def truncate(self, path, size):
        self.compare(lambda fs, path: fs.truncate(path, size), path)

    @rule(path=paths, mode=st.sampled_from([0o700, 0o755, 0o1777]), time=st.integers(0, 1 << 60))
    def set_attributes(self, path, mode, time):
        self.compare(lambda fs, path: fs.chmod(path, mode), path)
        self.compare(lambda fs, p: (fs.utime(p, ns=(1, time)), fs.stat(p).st_mtime_ns), path)

    @rule(path=paths)
    def look(self, path):
        self.compare(lambda fs, path: facts(fs.stat(path)), path)
        self.compare(lambda fs, path: facts(fs.lstat(path)), path)
        self.compare(lambda fs, path: sorted(fs.listdir(path)), path)
        self.compare(lambda fs, path: fs.readlink(path), path)
        self.compare(lambda fs, p: (fs.exists(p), fs.isdir(p), fs.isfile(p), fs.islink(p)), path)

    @rule(path=paths, data=contents)
    def write_files(self, path, data):
        self.compare(lambda fs, path: fs.write_files({path: data}), path)

    @rule(first=paths, second=paths)
    def read_files(self, first, second):
        self.compare(lambda fs, *both: fs.read_files(both), first, second)

    @rule(
        path=paths,
        mode=st.sampled_from(["rb", "wb", "xb", "ab", "r+b", "w+b", "a+b"]),
        buffering=st.sampled_from([-1, 0]),
    )
    def open(self, path, mode, buffering):
        pair = []
        # A buffer may hold bytes from before another file's write, as that of `open` would.
        buffering = 0 if "r" in mode or "+" in mode else buffering
        self.compare(lambda fs, path: pair.append(fs.open(path, mode, buffering)), path)
        if pair:
            self.files.append(pair)

    has_files = precondition(lambda self: self.files)

    @has_files
    @rule(slot=slots, data=contents)
    def write(self, slot, data):
        self.on_file(slot, lambda file: file.write(data))

    @has_files
    @rule(slot=slots, offset=numbers, data=contents)
    def write_at(self, slot, offset, data):
        self.on_file(slot, lambda file: (file.seek(offset), file.write(data)))

    @has_files
    @rule(slot=slots, size=numbers | st.just(-1))
    def read(self, slot, size):
        self.on_file(slot, lambda file: file.read(size) if file.readable() else None)

    @has_files
    @rule(slot=slots, offset=numbers, back=st.booleans(), whence=st.integers(0, 2))
    def seek(self, slot, offset, back, whence):
        self.on_file(slot, lambda file: file.seek(-offset if back else offset, whence))

    @has_files
    @rule(slot=slots, size=numbers | st.none())
    def truncate_open(self, slot, size):
        self.on_file(slot, lambda file: file.truncate(size))

    @has_files
    @rule(slot=slots, ranges=st.lists(st.tuples(numbers, numbers), max_size=5))
    def read_ranges(self, slot, ranges):
        local, file = self.files[slot % len(self.files)]
        found = os.fstat(local.fileno())
        assert facts(file.stat()) == facts(found)
        if local.readable():
            expected = [os.pread(local.fileno(), length, offset) for offset, length in ranges]
            assert [file.pread(length, offset) for offset, length in ranges] == expected
            offsets = [min(offset, found.st_size) for offset, _ in ranges]
            assert file.read_ranges(offsets, list(map(len, expected))) == expected

    @has_files
    @rule(slot=slots)
    def close(self, slot):
        for file in self.files.pop(slot % len(self.files)):
            file.close()

    def teardown(self):
        def tree(fs, root):
            found = {}
            for directory, directories, files in fs.walk(root):
                for name in directories + files:
                    path = os.path.join(directory, name)
                    data = fs.isfile(path) and fs.read_files([path])
                    found[path.removeprefix(root)] = name in files, facts(fs.lstat(path)), data
            return found

        try:
            while self.files:
                self.close(0)
            self.compare(tree, "", systems=(Local(), self.other))
        finally:
            shutil.rmtree(self.local_top)


def test_calls_behave_as_in_a_local_directory(fs, other, home):
    run_state_machine_as_test(
        seed(SEED)(lambda: Comparison(fs, other, home)),
        settings=settings(
            max_examples=EXAMPLES,
            stateful_step_count=40,
            deadline=None,
            database=None,
            phases=[Phase.generate, *([Phase.shrink] if SHRINK else [])],
            suppress_health_check=list(HealthCheck),
        ),
    )
