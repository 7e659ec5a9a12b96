"""A dump whose chain table names none of the disks that hold the data now."""

import json
import shutil

from tests.faults.services import Services
from tests.formats.contents import pattern
from tests.support.cluster import wait_until

OLD = ["storage-1", "storage-2"]
NEW = ["storage-3", "storage-4"]


def test_files_are_found_on_disks_that_joined_after_the_dump(tmp_path):
    files = {f"/{number}": pattern(str(number), 1 + 1000 * number) for number in range(24)}
    with Services(tmp_path, storage=2, lease_seconds=2, manager_flags=["--replicas=2"]) as services:

        def run(*arguments):
            done = services.run(*arguments)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        stores = {role: services.data_dir(role) for role in ("manager", "meta")}
        place = [f"--{role}-dir={path}" for role, path in stores.items()]
        with services.connect() as fs:
            fs.set_layout("/", chunk_bytes=4096, stripe=4)
            fs.write_files(files)
            run("dump", tmp_path / "dump", *place)
            services.start(*NEW)
            services.wait_healthy()
            # It goes with all of its replicas, and never hears where they went.
            services.kill(OLD[0])
            run("drain", *OLD)
            run("status", "--wait")
            with fs.open("/5", "r+b") as file:
                file.write(b"newer")
            files["/5"] = b"newer" + files["/5"][5:]
            fs.write_files({"/later": pattern("later", 20_000)})

        services.kill(*services.processes)
        for path in stores.values():
            shutil.rmtree(path)
        run("load", tmp_path / "dump", *place)
        # These two are all that the dump knows of. One has old bytes, and the other has none.
        services.start("manager-1", "meta-1", *OLD)
        wait_until(lambda: "recover" in services.status().hindrance, "it waits for the others")
        assert "disk-" in services.run("doctor", "--timeout=1").stdout
        assert "not known yet" in services.run("drain", OLD[1], "--detach").stderr
        services.start(*NEW)
        services.wait_healthy()
        with services.connect() as fs:
            assert fs.read_files(files) == list(files.values())
            repaired = json.loads(run("fsck", "--repair", "--json"))["findings"]
            assert {each["kind"] for each in repaired} == {"orphaned-chunks"}
            fs.write_files({"/new": pattern("new", 50_000)})
            assert fs.read_files([*files, "/new"]) == [*files.values(), pattern("new", 50_000)]
