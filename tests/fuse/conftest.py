import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.mount import Mount


@pytest.fixture(scope="session")
def mount_parent():
    """Unlike pytest's own directories, other users may pass through it."""
    path = Path(tempfile.mkdtemp(prefix="emberfs-mounts-"))
    path.chmod(0o755)
    yield path
    if not any(child.is_mount() for child in path.iterdir()):
        shutil.rmtree(path)


@pytest.fixture(scope="session")
def mount_a(cluster, mount_parent):
    with Mount(cluster, mount_parent / "a") as mount:
        yield mount


@pytest.fixture(scope="session")
def mount_b(cluster, mount_parent):
    with Mount(cluster, mount_parent / "b") as mount:
        yield mount


@pytest.fixture
def a(mount_a):
    """A new directory, on one mount."""
    with mount_a.deadline():
        path = Path(tempfile.mkdtemp(prefix="fuse-", dir=mount_a.path))
        path.chmod(0o755)
        yield path


@pytest.fixture
def b(a, mount_b):
    """The same directory, on another mount."""
    with mount_b.deadline():
        yield mount_b.path / a.name


@pytest.fixture
def mount_with(cluster, mount_parent):
    """Makes a further mount, with these flags."""
    return lambda *flags: Mount(cluster, tempfile.mkdtemp(dir=mount_parent), *flags)
