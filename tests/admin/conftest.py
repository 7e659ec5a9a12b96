import itertools
import shutil

import pytest

from tests.admin.damage import Victim, found, run_fsck
from tests.faults.services import Services
from tests.support.cluster import wait_until

_numbers = itertools.count()


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    directory = tmp_path_factory.mktemp("damaged")
    with Services(directory) as running:
        yield running
    shutil.rmtree(directory)


@pytest.fixture
def fs(services):
    with services.connect() as client:
        yield client
    wait_until(lambda: not found(run_fsck(services)), "the test's damage is gone", seconds=30)


@pytest.fixture
def victim(services, fs):
    return Victim(services, fs, f"/victim-{next(_numbers)}")
