import signal

import pytest

from tests.cluster.project import Project


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    # So that a run that is told to end still removes what it made.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    project = Project(tmp_path_factory.mktemp("compose"))
    try:
        project.make_images()
        project.start()
        yield project
    finally:
        project.remove()


@pytest.fixture
def project(started):
    yield started
    # pytest shows this only for a test that has failed.
    for name, log in started.logs("--tail=25").items():
        print(f"--- {name}\n{log}")
