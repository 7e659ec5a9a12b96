"""A layout that the cluster cannot give is refused when it is set, with the numbers."""

import errno

import pytest


@pytest.mark.parametrize("field", ["replicas", "stripe"])
def test_the_api_and_the_command_refuse_it_and_change_nothing(services, field):
    chains = len(services.chains())
    asked, words = {
        "replicas": (4, "4 replicas need 4 storage disks, but the cluster has 3"),
        "stripe": (chains + 1, f"{chains + 1} is too wide for the chain table, which has {chains}"),
    }[field]
    with services.connect() as fs:
        before = fs.layout("/")
        with pytest.raises(OSError, match=words) as caught:
            fs.set_layout("/", **{field: asked})
        assert caught.value.errno == errno.EINVAL
        done = services.run("layout", "/", f"--{field}={asked}")
        assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1
        assert fs.layout("/") == before and len(services.chains()) == chains


@pytest.mark.parametrize(
    "arguments",
    [
        ["up", "{}", "--storage=2", "--port=0"],
        ["serve", "manager", "--data-dir={}", "--disks=2", "--listen=127.0.0.1:0"],
    ],
)
def test_a_cluster_with_more_replicas_than_disks_is_not_started(services, tmp_path, arguments):
    done = services.run(*(each.format(tmp_path / "new") for each in arguments), "--replicas=3")
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "3 replicas need 3 " in done.stderr and " 2" in done.stderr
