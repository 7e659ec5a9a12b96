"""One compose cluster, through its life. Each test leaves it healthy, with every file so far."""

import subprocess

import pytest

from tests.cluster.docker import docker, inspect
from tests.cluster.files import Files
from tests.cluster.project import SERVICES, STORAGE, address, health
from tests.support.cluster import wait_until

# The first also waits for the images to be built.
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("files"))


def verify_afresh(project, files):
    """Through a new mount, which has nothing cached."""
    reader = project.add_client()
    files.verify(reader)
    docker("rm", "--force", reader)


def check_disks(project):
    project.wait_healthy()
    project.shell(project.container("client"), "emberfs fsck && emberfs scrub")


def test_every_service_joins_under_its_name_and_passes_its_health_check(project):
    project.wait_healthy()
    assert [each["address"] for each in project.status()["services"]] == [
        f"{name}:7400" for name in SERVICES
    ]
    for name in ["database", *SERVICES, "client"]:
        container = project.container(name)
        wait_until(lambda container=container: health(container) == "healthy", f"{name} is well")
        assert inspect(container)["RestartCount"] == 0, name


def test_what_one_container_writes_another_reads(project, files):
    with files.writing(project.container("client"), "plain"):
        pass
    verify_afresh(project, files)


def test_a_container_without_privileges_uses_the_python_api(project):
    program = "import emberfs; emberfs.connect().write_files({'/open/api': b'by the API'})"
    client = project.container("client")
    project.shell(client, "mkdir -m 777 /mnt/ember/open")
    container = project.start_container(
        *(f"--network={project.name}_default", "--dns=127.0.0.1", "--cap-drop=ALL"),
        f"--volume={project.name}_token:/run/emberfs/token:ro",
        "--env=EMBERFS_CLUSTER=ember://manager-1:7400,manager-2:7400",
        "--env=EMBERFS_TOKEN_FILE=/run/emberfs/token/token",
        *(project.image, "python3", "-c", program),
    )
    assert docker("wait", container) == "0\n", docker("logs", container, stderr=subprocess.STDOUT)
    docker("rm", container)
    assert project.shell(client, "cat /mnt/ember/open/api") == "by the API"


def test_killing_a_storage_container_fails_no_write_and_loses_no_byte(project, files):
    victim = project.container("storage-1")
    with files.writing(project.container("client"), "killed") as wait_for_progress:
        docker("kill", victim)
        project.wait_dropped("storage-1")
        wait_for_progress()
        verify_afresh(project, files)
        docker("start", victim)
        project.wait_healthy()
        wait_for_progress()
    check_disks(project)


def test_a_storage_container_that_is_cut_off_returns_under_a_new_address(project, files):
    victim, network = project.container("storage-2"), f"{project.name}_default"
    before = address(victim)
    with files.writing(project.container("client"), "cut") as wait_for_progress:
        docker("network", "disconnect", network, victim)
        # Docker gives it the lowest address that is free.
        squatter = project.start_container(f"--network={network}", project.image, "sleep", "1d")
        project.wait_dropped("storage-2")
        wait_for_progress()
        verify_afresh(project, files)
        docker("network", "connect", "--alias=storage-2", network, victim)
        assert address(victim) != before
        project.wait_healthy()
        wait_for_progress()
    docker("rm", "--force", squatter)
    assert inspect(victim)["RestartCount"] == 0
    check_disks(project)


def test_killing_the_leading_manager_and_a_meta_server_fails_no_write(project, files):
    [leader] = [each["id"] for each in project.status()["services"] if each["state"] == "leader"]
    victims = project.container(leader), project.container("meta-1")
    with files.writing(project.container("client"), "led") as wait_for_progress:
        docker("kill", *victims)
        wait_for_progress()
        docker("start", *victims)
    project.wait_healthy()


def test_the_database_returns_under_a_new_address_after_a_kill(project, files):
    database, network = project.container("database"), f"{project.name}_database"
    before = address(database)
    with files.writing(project.container("client"), "database") as wait_for_progress:
        docker("kill", database)
        squatter = project.start_container(f"--network={network}", project.image, "sleep", "1d")
        docker("start", database)
        assert address(database) != before
        wait_for_progress()
    docker("rm", "--force", squatter)
    project.wait_healthy()


def test_only_the_client_is_privileged_and_nothing_is_published(project):
    for name in ["database", *SERVICES, "client"]:
        container = project.container(name)
        host = inspect(container)["HostConfig"]
        assert not host["Privileged"] and not host["PortBindings"]
        assert host["RestartPolicy"]["Name"] == "unless-stopped"
        assert host["LogConfig"]["Config"]["max-size"]
        if name != "client":
            assert not host["Devices"]
            users = docker("top", container, "-o", "pid,uid").split()[3::2]
            assert users and "0" not in users, name
            project.shell(container, r"grep -P '^CapBnd:\t0+$' /proc/1/status")


def test_no_secret_is_in_an_image_a_log_a_process_list_or_the_settings(project):
    script = "shopt -s nullglob; cat /run/emberfs/token/token /run/emberfs/engine/*pass"
    lines = project.shell(project.container("meta-1"), script).split()
    secrets = [line.rpartition(":")[2] for line in lines]
    assert [len(each) for each in secrets] == [64] * (2 if project.database == "postgresql" else 1)

    shown = project.logs() | {
        "inspect": docker("inspect", *project.containers(), project.image),
        "config": project.compose("config"),
        "history": docker("history", "--no-trunc", project.image),
        "status": str(project.status()),
    }
    for name in ["database", *SERVICES, "client"]:
        container = project.container(name)
        shown[f"{name}'s processes"] = docker("top", container, "-ww", "-o", "pid,args")
        shown[f"{name}'s mounts"] = project.shell(container, "cat /proc/mounts")
    assert [place for place, text in shown.items() for each in secrets if each in text] == []

    # The image, and what the only container that can write to it has added.
    search = "grep -rlF -D skip -f /run/emberfs/token/token /etc /opt /root /run /tmp /var"
    assert project.shell(project.container("client"), search) == "/run/emberfs/token/token\n"
    for name in [*STORAGE, "client"]:
        project.shell(project.container(name), "test ! -e /run/emberfs/engine")


def test_a_clean_stop_saves_open_files_and_a_new_start_has_every_byte(project, files):
    def identity():
        status = project.status()
        return status["cluster_id"], [each.get("disk") for each in status["services"]]

    before, client = identity(), project.container("client")
    hold = "f = open('/mnt/ember/held', 'wb', 0); f.write(b'unsynced'); open('/held', 'w'); "
    docker("exec", "--detach", client, "python3", "-c", f"{hold}import signal; signal.pause()")
    project.shell(client, "until [ -e /held ]; do sleep 0.1; done")
    project.compose("stop")
    exits = {name: inspect(project.container(name))["State"]["ExitCode"] for name in SERVICES}
    assert exits == dict.fromkeys(SERVICES, 0)
    assert inspect(client)["State"]["ExitCode"] == 0

    project.compose("down")
    assert project.containers() == []
    project.start()
    project.wait_healthy()
    assert identity() == before
    files.verify(project.container("client"))
    assert project.shell(project.container("client"), "cat /mnt/ember/held") == "unsynced"
    check_disks(project)


def test_the_token_and_a_disk_can_be_lost_with_their_volumes(project, files):
    project.env["EMBERFS_CLUSTER_ID"] = project.status()["cluster_id"]
    project.remove_containers()
    docker("volume", "rm", f"{project.name}_token", f"{project.name}_storage-3")
    project.start()
    check_disks(project)
    files.verify(project.container("client"))
