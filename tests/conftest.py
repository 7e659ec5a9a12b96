import os
import shutil
import signal

import pytest

from tests.support.cluster import LocalCluster

pytest_plugins = ["tests.support.engine_fixtures"]

SLOW_FILES = ("test_seeds.py", "fuse/test_locks.py", "test_outages.py", "test_fuzz.py")


def pytest_configure():
    """A run in the background ignores these, and children inherit that, but not a handler."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Slow files go first, so that no process is left to finish one alone."""
    items.sort(key=lambda item: not str(item.path).endswith(SLOW_FILES))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Shared by all tests that do it no harm. Each works in a directory of its own."""
    directory = tmp_path_factory.mktemp("shared") / "cluster"
    with LocalCluster(directory) as running:
        yield running
    shutil.rmtree(directory)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_skip_in_ci((yield))


def _fail_skip_in_ci(report):
    """CI installs all that the tests need. A skip that it expects says `optional:` first."""
    if report.skipped and os.environ.get("CI") == "true":
        reason = str(report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longrepr)
        if not reason.removeprefix("Skipped: ").startswith("optional:"):
            report.outcome, report.longrepr = "failed", f"unexpected skip in CI: {reason}"
    return report
